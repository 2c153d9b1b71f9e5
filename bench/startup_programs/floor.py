"""NVRTC and one plain file, with no safety at all. argv: the source, the cache directory, and the library."""

import hashlib
import os
import sys

with open(sys.argv[1], "rb") as file:
    source = file.read()
path = os.path.join(sys.argv[2], hashlib.sha256(source).hexdigest())
if not os.path.exists(path):
    import ctypes

    nvrtc, program, size = ctypes.CDLL(sys.argv[3]), ctypes.c_void_p(), ctypes.c_size_t()
    options = [b"-arch=sm_89", b"-default-device", b"--no-cache"]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"rmsnorm.cu", 0, None, None)
    nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    cubin = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetCUBIN(program, cubin)
    with open(path, "wb") as file:
        file.write(cubin.raw)
with open(path, "rb") as file:
    print(len(file.read()))
