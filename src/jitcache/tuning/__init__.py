"""`autotune`: time a function's candidates on the GPU that is here, once for all ranks."""
