import numpy as np
import pytest
from support import FILL, as_a_new_process, cli, entry_files, files_under, python, together
from support.devices import emulate

import jitcache

NORMALISE = """
    import numpy as np
    y = jitcache.get("rmsnorm")(np.full((2, 64), 3, np.float16), np.full(64, 2, np.float16))
    assert (y == 2).all()
    print(jitcache.stats()["compiles"])
"""


def test_a_cache_warmed_for_one_gpu_compiles_anew_on_another_and_then_no_more():
    cli("warmup", "rmsnorm", "--arch", "sm_80")
    assert python(NORMALISE, JITCACHE_EMULATE="sm_80") == 0
    assert python(NORMALISE, JITCACHE_EMULATE="sm_90") == 1
    assert python(NORMALISE, JITCACHE_EMULATE="sm_90") == 0


def test_eight_cold_processes_make_one_compile(cache):
    assert sum(together(8, NORMALISE, JITCACHE_EMULATE="sm_89")) == 1
    assert len(entry_files(cache)) == 1
    assert not [path for path in files_under(cache) if path.suffix in (".lock", ".tmp")]


def test_an_artifact_tells_where_it_came_from():
    kernel = jitcache.from_source(FILL)
    first, second = kernel.compile("sm_90"), kernel.compile("H100")
    as_a_new_process()
    third = kernel.compile(9.0)
    assert [each.origin for each in (first, second, third)] == ["compiled", "memory", "shared"]
    assert (third.key, third.cubin, third.ptx, third.signature) == (first.key, first.cubin, first.ptx, first.signature)
    assert str(third.target) == "sm_90"
    assert ".target sm_90" in third.ptx


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:999] + b"?" + data[1000:], lambda data: data + b"\0"],
    ids=["empty", "truncated", "changed", "extended"],
)
def test_a_damaged_entry_is_rebuilt_and_replaced(cache, caplog, damage):
    kernel = jitcache.from_source(FILL)
    kernel.compile(80)
    (path,) = entry_files(cache)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    as_a_new_process()
    assert kernel.compile(80).origin == "compiled"
    assert path.read_bytes() == whole
    assert jitcache.stats()["damaged"] == len(caplog.messages) == 1


def test_an_entry_under_another_keys_name_is_not_served(cache):
    kernel = jitcache.from_source(FILL)
    for sm in (80, 90):
        kernel.compile(sm)
    first, second = entry_files(cache)
    first.write_bytes(second.read_bytes())
    as_a_new_process()
    assert [kernel.compile(sm).target.sm for sm in (80, 90)] == [80, 90]
    assert jitcache.stats()["compiles"] == 1


def test_a_cache_warmed_for_sm_90a_serves_that_gpu():
    jitcache.from_source(FILL).compile("9.0a")
    as_a_new_process()
    emulate("sm_90")
    out = np.zeros(2, np.int32)
    jitcache.from_source(FILL)[1, 2](out, 5)
    assert out.tolist() == [5, 5]
    assert jitcache.stats()["compiles"] == 0
