"""From a name, a path or a string to a `Source`: everything that the compiler will see."""
