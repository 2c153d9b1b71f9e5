import re

import pytest
from support import SCALE, as_a_new_process, numbered, pinned_nvrtc, python
from support.devices import emulate

import jitcache
from jitcache import NotWarmedError


@pytest.fixture
def scale(write):
    def scale(text=SCALE, header="", **keywords):
        write("inc/a.h", header)
        return jitcache.get(write("scale.cu", f'{text}#include "inc/a.h"'), **keywords)

    return scale


@pytest.mark.parametrize(
    ("change", "target", "why"),
    [
        ({"text": SCALE + "\n"}, 89, r"the source \(\S+/scale.cu has changed\)"),
        ({"header": "// new"}, 89, r"the header \S+/inc/a.h"),
        ({"options": "--use_fast_math"}, 89, r"the options \(it has none, not --use_fast_math\)"),
        ({"T": "int"}, 89, r"the template parameters \(it has scale<float, 1>, not scale<int, 1>\)"),
        ({}, 120, r"the target \(it has sm_89, not sm_120\)"),
    ],
)
def test_a_frozen_miss_names_the_one_thing_that_differs(scale, change, target, why):
    scale().compile(89)
    scale(T="double", options="-G").compile(75)
    as_a_new_process()
    jitcache.freeze("error")
    assert scale().compile(89).origin == "shared"
    with pytest.raises(NotWarmedError) as caught:
        scale(**change).compile(target)
    assert re.search(rf"differs in {why}\.\n", str(caught.value))
    assert jitcache.stats()["compiles"] == 0


@pytest.mark.parametrize("dtype", ["float", "double", "int"])
def test_of_entries_with_other_parameters_the_most_alike_is_named(scale, dtype):
    for each in ("float", "double", "int"):
        scale(T=each).compile(89)
    jitcache.freeze("error")
    with pytest.raises(NotWarmedError, match=f"it has scale<{dtype}, 1>, not scale<{dtype}, 2>"):
        scale(T=dtype, Unroll=2).compile(89)


def test_a_miss_names_a_compiler_that_is_too_new_for_the_driver():
    jitcache.configure(nvrtc=pinned_nvrtc("13.0"))
    numbered(1).compile(89)
    jitcache.configure(nvrtc=None, on_miss="error")
    emulate(89).driver_version = (12, 8)
    with pytest.raises(NotWarmedError, match=r"differs in the compiler \(it is from NVRTC 13.0"):
        numbered(1).compile()


def test_warn_compiles_and_says_why(cache, caplog):
    jitcache.freeze("warn")
    assert [numbered(1).compile(89).origin for _ in range(2)] == ["compiled", "memory"]
    (message,) = caplog.messages
    assert f"There is no entry for k in {cache}" in message


def test_the_variable_freezes_too_even_with_no_compiler(tmp_path):
    code = """
        try: jitcache.warmup("rmsnorm", arch=89)
        except jitcache.NotWarmedError: print(1)
    """
    assert (
        python(code, JITCACHE_ON_MISS="error") == python(code, JITCACHE_ON_MISS="ERROR", JITCACHE_NVRTC=tmp_path) == 1
    )


def test_a_wrong_mode_is_refused():
    with pytest.raises(jitcache.ArgumentError, match="one of compile, warn, error"):
        jitcache.freeze("raise")
