"""The hardware run, and the kit that takes it to a machine with a GPU and no network."""
