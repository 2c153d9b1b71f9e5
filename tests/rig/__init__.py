"""Run programs that need a GPU on a machine with none: `python tests/rig COMMAND...`.

A CUDA build of torch, CuPy, Triton and jitcache all see a driver, a runtime and two GPUs. Device memory is host
memory, the emulator runs the kernels, and torch's own operators run their CPU kernels. docs/hardware.md says what
that proves. Linux on x86-64 only.
"""
