"""Prints the milliseconds from after the imports through one launch. argv: a kernel's file, and the cache directory."""

import ctypes
import sys
import time

from cuda.core import Device, LaunchConfig, Program, ProgramOptions, launch
from cuda.core.utils import FileStreamProgramCache

started = time.perf_counter()
(device := Device()).set_current()
with open(sys.argv[1]) as file:
    program = Program(file.read(), "c++", ProgramOptions(arch=f"sm_{device.arch}"))
kernel = program.compile("cubin", cache=FileStreamProgramCache(sys.argv[2])).get_kernel("scale")
launch(device.default_stream, LaunchConfig(grid=1, block=32), kernel, 0x7000, ctypes.c_float(2))
print(1000 * (time.perf_counter() - started))
