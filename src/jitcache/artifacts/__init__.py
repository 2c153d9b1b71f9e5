"""Where the compiler meets the cache: from a `Source` and a `Target` to an `Artifact`."""
