import contextlib
import importlib.util
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from support import cuobjdump, numbered
from support.binaries import container, library, windows_library
from support.mutations import mutated

from jitcache import binaries
from jitcache.binaries import fatbin


def test_it_agrees_with_cuobjdump_on_cupys_binaries():
    paths = Path(importlib.util.find_spec("cupy").origin).parent.rglob("*.so")
    assert sum(map(cuobjdump.assert_agrees, paths)) >= 2


def test_a_bare_cubin_is_read(write):
    ((code,),) = binaries.read(str(write("k.cubin", numbered(1).compile("90a").cubin))).units
    assert (str(code.target), code.ptx) == ("sm_90a", None)


@settings(max_examples=400)
@given(st.data())
def test_no_mutation_gives_a_crash_or_a_hang(write, tmp_path, data):
    if not (whole := tmp_path / "whole.so").exists():
        library(whole, "80 ptx90", "90a")
    original = data.draw(st.sampled_from([whole.read_bytes(), container("80 ptx90") * 2, windows_library("80")]))
    with write("mutant", data.draw(mutated(original))).open("rb") as file, contextlib.suppress(ValueError):
        assert all(fatbin.read(file))
