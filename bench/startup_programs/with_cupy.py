"""argv: the source, and the cache directory. The two steps that need a GPU are replaced."""

import os
import sys

os.environ["CUPY_CACHE_DIR"] = sys.argv[2]

from cupy.cuda import compiler


class Unloaded:
    def load(self, cubin: bytes) -> None:
        self.cubin = cubin

    def _set_mapping(self, mapping: object) -> None:
        pass


compiler._get_arch_for_options_for_nvrtc = lambda arch=None: ("-arch=sm_89", "cubin")
compiler.function.Module = Unloaded
with open(sys.argv[1]) as file:
    print(len(compiler._compile_module_with_cache(file.read(), ("-std=c++17",), arch="89").cubin))
