"""From a `Source` and a `Target` to machine code, through NVRTC in a worker process."""
