"""Real Triton and its ptxas compile for the emulated SM, and the emulator runs the PTX."""

import ctypes
import os
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler.compiler import CompiledKernel

from jitcache.compiler import gpus
from jitcache.emulator import host, machine
from jitcache.runtime import devices

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_FLOATS = {"fp32": ctypes.c_float, "fp64": ctypes.c_double}


def activate():
    sm = machine.current().sms[0]
    properties = {"max_shared_mem": gpus.shared_memory_limit(sm), "multiprocessor_count": 4}
    CudaDriver.is_active = staticmethod(lambda: True)
    CompiledKernel._init_handles, CompiledKernel.__del__ = _load, lambda self: None
    triton.knobs.compilation.listener = _note_compile
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device=None: 0,
            get_current_target=lambda: GPUTarget("cuda", sm, 32),
            get_active_torch_device=lambda: torch.device("cpu"),
            utils=SimpleNamespace(get_device_properties=lambda device: properties),
        )
    )


def _note_compile(*, src, cache_hit, **others):
    with open(os.environ["RIG_TRITON_LOG"], "a") as log:
        print("hit" if cache_hit else "compiled", src.name, file=log)


def _values(kinds, arguments):
    """Little-endian, so that 64 bits stand for an integer of any width."""
    for kind, argument in zip(kinds, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _values(kind, argument)
        elif kind != "constexpr":
            number = argument.data_ptr() if hasattr(argument, "data_ptr") else argument
            yield _FLOATS.get(kind, ctypes.c_uint64)(number), argument


def _load(kernel):
    if kernel.module is not None:
        return
    emulated, device, shared = machine.current(), devices.host().device(), kernel.metadata.shared
    if shared > device.shared_limit:
        raise triton.OutOfResources(shared, device.shared_limit, "shared memory")
    driver, cubin = device.driver, kernel.asm["cubin"]
    emulated.ptx_by_cubin[cubin] = kernel.asm["ptx"]
    with device.entered():
        kernel.module = driver.query("cuModuleLoadData", cubin)
        kernel.function = driver.query("cuModuleGetFunction", kernel.module, kernel.name.encode())
        driver.call("cuFuncSetAttribute", kernel.function, _MAX_DYNAMIC_SHARED_BYTES, shared)

    def run(x, y, z, stream, function, metadata, launch_metadata, on_enter, on_exit, *arguments):
        if not x * y * z:
            return
        scratch = [(ctypes.c_uint64(0), None)] * 2
        values, given = zip(*_values(kernel.src.signature.values(), arguments), *scratch, strict=True)
        emulated.thread.register_extents(host.storage_of(each)[0] for each in given if torch.is_tensor(each))
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        with device.entered():
            block = 32 * kernel.metadata.num_warps, 1, 1
            if code := driver.functions["cuLaunchKernel"](function, x, y, z, *block, shared, None, pointers, None):
                raise RuntimeError(f"{kernel.name}: {driver.failure('cuLaunchKernel', code).fault or code}")

    kernel._run = run
