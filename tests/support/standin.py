"""Build the do-nothing driver and runtime of standin_*.c, and look at what they were given."""

import ctypes
import os
import re
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from jitcache.runtime import devices, platform
from support import static_runtime

HERE = Path(__file__).parent
# CUDA 13's, from this environment's wheels, or else from a toolkit.
INCLUDES = [
    Path(sysconfig.get_path("purelib"), "nvidia/cu13/include"),
    Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"),
]


class State(ctypes.Structure):
    _fields_ = (
        *((f"{call}_result", ctypes.c_int) for call in ("init", "load", "launch", "synchronize")),
        ("sizes", ctypes.c_int * 16),
        ("shape", ctypes.c_uint * 7),
        ("waits", ctypes.c_uint),
        ("launches", ctypes.c_long),
        ("stream", ctypes.c_size_t),
        ("arguments", ctypes.c_ubyte * 256 * 16),
    )

    def expect(self, *sizes: int) -> None:
        self.sizes[:] = [*sizes, *[0] * (16 - len(sizes))]

    def delivered(self) -> list[bytes]:
        return [bytes(data[:size]) for data, size in zip(self.arguments, self.sizes, strict=True) if size]


class HostMemory(platform.Platform):
    """The stand-in with a CPU build of torch: every array counts as memory of its one device."""

    uses_host_memory = True
    place = staticmethod(lambda function, arguments: (0, 0))

    def locate(self, array: Any, driver: Any) -> Any:
        return array._replace(device=0)

    def default_stream(self, ordinal: int) -> int:
        return 0

    def on_start(self) -> None:
        pass


def use_host_memory(library: str = platform.LIBRARY) -> None:
    devices.state.host = devices.Host(HostMemory(library))


def build(folder: Path, name: str = "libcuda.so.1") -> Path:
    """Preload it, or put `folder` on LD_LIBRARY_PATH. A driver function that it leaves out is "not supported"."""
    include = next(each for each in INCLUDES if (each / "cuda.h").exists())
    headers = "".join((include / each).read_text() for each in ("cuda.h", "cuda_runtime_api.h"))
    registration = [f"__cuda{each}" for each in ("RegisterFatBinary", "RegisterFatBinaryEnd", "UnregisterFatBinary")]
    kernels = [f"__cuda{each}" for each in ("RegisterFunction", "RegisterVar", "GetKernel", "LaunchKernel")]
    codes = {each: 0 if each.startswith("cuda") else 801 for each in re.findall(r"\bcu(?:da)?[A-Z]\w+", headers)}
    codes |= dict.fromkeys(registration + kernels, 0)
    rest = folder / "rest.c"
    rest.write_text("".join(f"__attribute__((weak)) long {each}() {{ return {codes[each]}; }}\n" for each in codes))
    flags = ["-shared", "-fPIC", "-O2", f"-Wl,-soname,{name},-Bsymbolic", *(f"-I{each}" for each in INCLUDES)]
    subprocess.run(["cc", *flags, *HERE.glob("standin_*.c"), rest, "-o", folder / name, "-ldl"], check=True)
    return folder


def state() -> State:
    return State.in_dll(ctypes.CDLL("libcuda.so.1"), "standin")


def import_cupy() -> Any:
    """Real CuPy with no GPU: its runtime is told of one device, and its arrays live in host memory."""
    from cupy_backends.cuda.api import runtime

    static_runtime.adapt(runtime)
    import cupy
    import numpy

    def allocate(size: int) -> Any:
        owner = numpy.zeros(size + 512, numpy.uint8)
        memory = cupy.cuda.UnownedMemory(owner.ctypes.data, owner.size, owner, device_id=0)
        return cupy.cuda.MemoryPointer(memory, -owner.ctypes.data % 256)

    cupy.cuda.set_allocator(allocate)
    return cupy
