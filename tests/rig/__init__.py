"""The rig runs programs that need a GPU on a machine with none: `python tests/rig COMMAND...`.

A CUDA build of torch, CuPy, Triton, vLLM and jitcache all see a driver, a runtime, NVML and the GPUs of gpus.py. Device
memory is host memory, the emulator runs the kernels, and torch's own operators run their CPU kernels. docs/hardware.md
says what that proves. Linux on x86-64 only.
"""
