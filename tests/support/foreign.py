"""Run a kernel that Triton or nvcc compiled on the emulator: PTX that owes nothing to us."""

import ctypes

from jitcache.emulator import on_device
from jitcache.runtime import devices
from support.devices import emulate


def run(function, sm, tensors, constants, cache, monkeypatch):
    """One block. Returns the launch's profile."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    types = {name: triton.runtime.jit.mangle_type(tensor) for name, tensor in tensors.items()}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(tensors))}
    source = ASTSource(function, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", sm, 32), options={"num_stages": 3})

    shape = (1, 32 * compiled.metadata.num_warps, compiled.metadata.shared)
    addresses = [*tensors.values(), None, None]  # Triton adds two scratch pointers
    return launch(sm, compiled.asm["cubin"], compiled.asm["ptx"], compiled.name, shape, addresses)


def launch(sm, cubin, ptx, name, shape, tensors):
    """`shape` gives the blocks, their threads and their shared bytes. Each parameter is a pointer."""
    machine, driver = emulate(sm), devices.host().driver
    machine.ptx_by_cubin[cubin] = ptx
    values = [ctypes.c_uint64(0 if tensor is None else on_device(tensor).data_ptr()) for tensor in tensors]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    blocks, threads, shared = shape
    with devices.host().device().entered(), machine.profiling() as launches:
        handle = driver.query("cuModuleGetFunction", driver.query("cuModuleLoadData", cubin), name.encode())
        if code := driver.functions["cuLaunchKernel"](
            handle, blocks, 1, 1, threads, 1, 1, shared, None, pointers, None
        ):
            raise AssertionError(driver.failure("cuLaunchKernel", code).fault or code)
    return launches[0]
