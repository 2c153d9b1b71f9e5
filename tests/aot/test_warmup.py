from unittest.mock import ANY

import numpy as np
import pytest
import torch
from support import SCALE, cli_json

import jitcache
from jitcache import lookup


def test_warmup_builds_each_variant_for_each_target():
    artifacts = jitcache.warmup("rmsnorm", arch=["sm_61", "sm_120"], dtype=torch.bfloat16)
    assert [str(each.target) for each in artifacts] == ["sm_61", "sm_61", "sm_120", "sm_120"]
    assert len({each.key for each in artifacts}) == jitcache.stats()["compiles"] == 4


def test_without_a_target_it_loads_too_so_that_calls_do_neither(emulator):
    jitcache.warmup("rmsnorm", dtype="fp16")
    before = jitcache.stats() | {"python_launches": ANY}
    for width in (64, 65):
        jitcache.ops.rmsnorm(np.ones((2, width), np.float16), np.ones(width, np.float16))
    assert before["loads"] == 2
    assert jitcache.stats() == before


def test_a_template_is_built_for_all_that_the_caller_leaves_open(write):
    path = write("scale.cu", SCALE)
    assert [each.signature[0].type for each in jitcache.warmup(path, arch=80)] == ["float*", "double*", "int*"]
    assert len(jitcache.warmup(path, arch=80, dtype="int32", Unroll=[2, 4])) == 2
    assert jitcache.get(path, T="int", Unroll=4).compile(80).origin == "memory"


def test_with_several_names_a_setting_goes_to_those_that_have_it(write):
    assert len(jitcache.warmup("rmsnorm", write("scale.cu", SCALE), arch=80, dtype="float32", Unroll=2)) == 3


@pytest.mark.parametrize(
    ("settings", "message"), [({"dtyp": "float16"}, "Did you mean 'dtype'"), ({"dtype": "int8"}, "takes float16")]
)
def test_a_wrong_setting_is_refused_before_any_compile(settings, message):
    with pytest.raises(jitcache.ArgumentError, match=message):
        jitcache.warmup("rmsnorm", arch=80, **settings)
    assert jitcache.stats()["compiles"] == 0


def test_operators_start_at_sm_60():
    with pytest.raises(jitcache.UnsupportedDeviceError, match="sm_60 or later"):
        jitcache.warmup("rmsnorm", arch="M40")


def test_an_upgrade_adds_nothing_to_todays_tiled_kernels_or_to_a_users_of_the_same_name(write):
    operator = jitcache.ops.flash_attn_varlen_func
    operator.candidates(dtype="float16", head_size=64)[0][-1].kernel.compile(61)
    block = '// /// kernel\n// entry = "jitcache::k<T>"\n// [params]\n// T = ["int"]\n// ///\n'
    path = write("attention.cu", block + "namespace jitcache { template <class T> __global__ void k() {} }")
    jitcache.get(path).compile(61)
    report = cli_json("warmup", "--upgrade")
    assert (report["compiled"], report["cached"]) == (0, 1)


def test_the_limit_on_variants_counts_all_entries_before_any_is_made(write, monkeypatch):
    monkeypatch.setattr(lookup, "instantiate", lambda *arguments: pytest.fail("a variant was made"))
    entries = ["scale<float, Unroll>", "scale<int, Unroll>"]
    with pytest.raises(jitcache.TemplateError, match="over 10,000 variants"):
        jitcache.warmup(write("scale.cu", SCALE), arch=89, entry=entries, Unroll=list(range(6000)))
