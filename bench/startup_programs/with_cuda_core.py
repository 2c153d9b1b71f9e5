"""argv: the source, and the cache directory."""

import sys

from cuda.core import Program, ProgramOptions
from cuda.core.utils import FileStreamProgramCache

with open(sys.argv[1]) as file:
    options = ProgramOptions(arch="sm_89", std="c++17", device_as_default_execution_space=True)
    program = Program(file.read(), "c++", options)
print(len(program.compile("cubin", cache=FileStreamProgramCache(sys.argv[2])).code))
