import pytest
import static_report
from support import ROOT, finish, start
from support.devices import emulate


@pytest.mark.parametrize(("part", "rows"), [("elementwise", 6), ("attention", 2), ("experts", 1)])
def test_the_hardware_benchmark_runs_on_the_emulator_and_says_that_it_did(lasting_cache, part, rows):
    printed = finish(start(ROOT / "bench/operators.py", part, JITCACHE_EMULATE="sm_90")).stdout
    assert "these times mean nothing" in printed
    assert printed.count("x |") == rows


def test_it_does_not_time_a_wrong_result():
    code = "import operators as o; o.measure(o.Case('broken', lambda: o.normal(8), o.normal(8).double(), None))"
    assert "broken is wrong" in finish(start("-c", code, PYTHONPATH=ROOT / "bench", JITCACHE_EMULATE="90"), 1).stderr


@pytest.mark.parametrize("sm", [61, 90])
def test_no_byte_moves_twice_and_attentions_loop_has_no_bank_conflict(lasting_cache, sm):
    emulate(sm)
    assert (
        len(
            static_report.attention(sm)
            + static_report.traffic(8191)
            + static_report.traffic(8192)
            + static_report.experts(sm)
        )
        == 18
    )
    assert static_report.problems == []
