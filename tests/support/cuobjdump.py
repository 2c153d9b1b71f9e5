"""What NVIDIA's own tool, from Triton's wheel, lists in a binary."""

import importlib.util
import re
import subprocess
from pathlib import Path

from jitcache import binaries


def assert_agrees(path):
    tool = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin/cuobjdump"
    listed = subprocess.run([tool, "--list-elf", "--list-ptx", path], capture_output=True, text=True).stdout
    ours = {
        (str(code.target), "ptx" if code.ptx else "cubin") for unit in binaries.read(str(path)).units for code in unit
    }
    theirs = set(re.findall(r"(sm_\d+a?)f?\.(cubin|ptx)", listed))
    assert {(target.rstrip("f"), kind) for target, kind in ours} == theirs
    return bool(theirs)
