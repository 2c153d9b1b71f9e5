import functools

import pytest
from support import ROOT, finish, spy, start, traffic, variants
from support.devices import Emulated, emulate
from support.samples import SAMPLES

import jitcache


@pytest.mark.parametrize(
    ("part", "without", "rows"),
    [("elementwise", "", 7), ("attention", "FP8", 2), ("experts", "4-bit", 1), ("delta_rule", "", 2)],
)
def test_each_variant_that_a_gpu_would_time_is_right(lasting_cache, part, without, rows):
    arguments = part, "--small", "--check", f"--without={without}"
    printed = finish(start(ROOT / "bench/operators.py", *arguments, JITCACHE_EMULATE="sm_90")).stdout
    assert printed.count("PASSED") == rows


def test_a_wrong_result_is_not_timed_and_does_not_stop_the_next_case(lasting_cache):
    code = "import operators, jitcache; jitcache.ops.rotary_embedding.run = lambda *given: None; operators.main()"
    arguments = ("-c", code, "elementwise", "--small", "--check")
    finished = finish(start(*arguments, PYTHONPATH=ROOT / "bench", JITCACHE_EMULATE="90"), 1)
    assert "rotary_embedding 4 x 1 x 1 x 64 x True is wrong" in finished.stderr
    assert "PASSED reshape_and_cache_flash" in finished.stdout


def test_every_other_variant_is_offered_and_really_runs(lasting_cache):
    arguments, keywords = SAMPLES["flash_attn_varlen_func"](Emulated(90))
    work = functools.partial(jitcache.ops.flash_attn_varlen_func, *arguments, **keywords)
    others = variants.alternatives(work)
    with spy.launches(run=False) as launched:
        work()
        for variant in others:
            with variants.forcing(variant):
                work()
    per_kernel = jitcache.ops.flash_attn_varlen_func.candidates(dtype="float16", head_size=64, fp8_cache=False)
    assert len({each.kernel for each in launched}) == len({each.kernel for listed in per_kernel for each in listed})


@pytest.mark.parametrize("sm", [61, 90])
def test_no_byte_moves_twice_and_attentions_loop_has_no_bank_conflict(lasting_cache, sm):
    def expect(holds, problem):
        assert holds, problem

    emulate(sm)
    rows = traffic.attention(sm, expect) + traffic.experts(sm, expect)
    rows += traffic.elementwise(8191, expect) + traffic.elementwise(8192, expect)
    assert len(rows) == 18
