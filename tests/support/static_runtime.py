"""CuPy links the CUDA runtime statically, out of a preload's reach. Make its functions jump to the stand-in's."""

import ctypes
import mmap
import struct
import subprocess
from types import ModuleType


def adapt(module: ModuleType) -> None:
    ours = ctypes.CDLL("libcuda.so.1")
    listing = subprocess.run(["nm", "--defined-only", module.__file__], capture_output=True, text=True, check=True)
    offsets = {name: int(offset, 16) for offset, _, name in map(str.split, listing.stdout.splitlines())}
    known = "PyInit_" + module.__name__.rpartition(".")[2]
    base = _address(ctypes.CDLL(module.__file__)[known]) - offsets[known]
    for name, offset in offsets.items():
        if name.startswith("cuda") and hasattr(ours, name):
            jump = b"\x48\xb8" + struct.pack("<Q", _address(ours[name])) + b"\xff\xe0"  # movabs rax; jmp rax
            _overwrite(base + offset, jump)


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value


def _overwrite(address: int, code: bytes) -> None:
    page = address - address % mmap.PAGESIZE
    writable = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(address + len(code) - page), writable)
    ctypes.memmove(address, code, len(code))
