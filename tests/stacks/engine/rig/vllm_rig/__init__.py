"""With the folder above on PYTHONPATH, the unedited CUDA wheel of vLLM takes the emulator for its GPU.

Its tensors are CPU tensors, and torch's own kernels are the CPU's. Its capability gates, its choice of backends, its
scheduler and its Triton kernels are the real ones.
"""


def platform():
    from vllm_rig import triton_driver

    triton_driver.activate()
    return "vllm_rig.platform.EmulatedCuda"
