"""Build the do-nothing driver of standin_driver.c, and look at what it was given."""

import ctypes
import re
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

import static_runtime

from jitcache.driver_api import PROTOTYPES

SOURCE = Path(__file__).with_name("standin_driver.c")
HEADERS = Path(sysconfig.get_path("purelib"), "nvidia/cuda_runtime/include")


class State(ctypes.Structure):
    _fields_ = (
        *((f"{call}_result", ctypes.c_int) for call in ("init", "load", "launch", "synchronize")),
        ("sizes", ctypes.c_int * 16),
        ("shape", ctypes.c_uint * 7),
        ("waits", ctypes.c_uint),
        ("launches", ctypes.c_long),
        ("stream", ctypes.c_size_t),
        ("arguments", ctypes.c_ubyte * 128 * 16),
    )

    def expect(self, *sizes: int) -> None:
        self.sizes[:] = [*sizes, *[0] * (16 - len(sizes))]

    def delivered(self) -> list[bytes]:
        return [bytes(data[:size]) for data, size in zip(self.arguments, self.sizes, strict=True) if size]


def build(folder: Path, name: str = "libcuda.so.1") -> Path:
    """Put `folder` on LD_LIBRARY_PATH to use it. What the source leaves out returns "not supported"."""
    wanted = {*PROTOTYPES, *re.findall(r"CUDAAPI (cu\w+)\(", (HEADERS / "cuda.h").read_text())}
    rest = folder / "rest.c"
    rest.write_text("".join(f"__attribute__((weak)) int {each}() {{ return 801; }}\n" for each in sorted(wanted)))
    library = folder / name
    flags = ["-shared", "-fPIC", "-O2", f"-Wl,-soname,{name}", f"-I{HEADERS}"]
    subprocess.run(["cc", *flags, SOURCE, rest, "-o", library, "-ldl"], check=True)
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
