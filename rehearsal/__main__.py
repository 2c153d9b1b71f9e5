"""Build the library that stands in for libcuda and libcudart, and run a command with it preloaded."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
WHEELS = Path(sysconfig.get_path("purelib"), "nvidia/cu13")  # a CUDA 13 build of torch installs them


def build(folder: Path) -> Path:
    """Each function that forward.c does not define becomes a call into Python."""
    headers = "".join((WHEELS / "include" / name).read_text() for name in ("cuda.h", "cuda_runtime_api.h"))
    names = re.findall(r"\bcu(?:da)?[A-Z]\w+", headers)  # the names of types too, which does no harm
    forwarded = folder / "forwarded.c"
    forwarded.write_text('#include "forward.h"\n' + "".join(f"FORWARD({name})\n" for name in sorted(set(names))))
    includes = [HERE, WHEELS / "include", Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")]
    library = folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", *(f"-I{each}" for each in includes)]
    subprocess.run(["cc", *flags, HERE / "forward.c", forwarded, "-o", library], check=True)
    return library


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit("usage: python -m rehearsal COMMAND...")
    if not (WHEELS / "lib/libcudart.so.13").exists():
        sys.exit(f"The rehearsal needs a CUDA 13 build of torch, and {sys.executable} has none. Run `make rehearsal`.")
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "REHEARSAL": "1",  # for the hardware run: take small sizes, and say that no GPU was used
            "LD_PRELOAD": str(build(Path(folder))),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE / "startup"), os.environ.get("PYTHONPATH")])),
            "TRITON_LIBCUDA_PATH": folder,
            "TRITON_CACHE_DIR": f"{folder}/triton",
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "CUPY_CACHE_DIR": f"{folder}/cupy",
            "CUPY_COMPILE_WITH_PTX": "1",
        }
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | variables).returncode)


if __name__ == "__main__":
    main()
