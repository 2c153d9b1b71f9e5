import pytest
from support.devices import on
from support.kernels import per_thread

ALL = "0xffffffff"


def warp(t):
    return range(t - t % 32, t - t % 32 + 32)


CASES = [
    (f"__shfl_sync({ALL}, t, 35)", lambda t: warp(t)[3]),
    (f"__shfl_sync({ALL}, t, t + 1, 8)", lambda t: t - t % 8 + (t + 1) % 8),
    (f"__shfl_up_sync({ALL}, t, 3, 16)", lambda t: t - 3 if t % 16 >= 3 else t),
    (f"__shfl_down_sync({ALL}, t, 5)", lambda t: t + 5 if t % 32 < 27 else t),
    (f"__shfl_xor_sync({ALL}, t, 9)", lambda t: t ^ 9),
    (f"__shfl_xor_sync({ALL}, 1.0 * t, 1)", lambda t: t ^ 1),
    ("t % 2 ? __shfl_xor_sync(0xaaaaaaaa, t, 2) : -1", lambda t: t ^ 2 if t % 2 else -1),
    (f"__ballot_sync({ALL}, t % 3 == 0)", lambda t: sum(1 << u % 32 for u in warp(t) if u % 3 == 0)),
    (f"__all_sync({ALL}, t != 40)", lambda t: t < 32),
    (f"__any_sync({ALL}, t == 40)", lambda t: t >= 32),
    (f"__uni_sync({ALL}, t < 40)", lambda t: t < 32),
    ("__activemask()", lambda t: 2**32 - 1),
    (f"__match_any_sync({ALL}, t / 4)", lambda t: 15 << t % 32 // 4 * 4),
    (f"[&] {{ int same; return __match_all_sync({ALL}, t / 40, &same) - same; }}()", lambda t: (2**32 - 2) * (t < 32)),
    (f"__reduce_add_sync({ALL}, t)", lambda t: sum(warp(t))),
    (f"__reduce_min_sync({ALL}, 5 - t)", lambda t: 5 - warp(t)[-1]),
    ("__reduce_or_sync(0xffff << (t & 16), 1u << t % 32)", lambda t: 0xFFFF << (t & 16)),
]


@on(90)
@pytest.mark.parametrize(("expression", "reference"), CASES, ids=[case[0] for case in CASES])
def test_a_warp_operation_gives_each_lane_its_value(device, expression, reference):
    assert per_thread(device, f"out[t] = {expression};") == [reference(t) for t in range(64)]


@on(90)
def test_lanes_that_left_a_loop_at_different_times_meet_at_a_shuffle(device):
    body = f"int n = 0; for (int v = t + 1; v != 1; ++n) v = v % 2 ? 3 * v + 1 : v / 2; out[t] = __shfl_sync({ALL}, n, 26);"
    assert per_thread(device, body, threads=32) == [111] * 32


@on(90)
def test_one_lane_of_each_warp_is_elected(device):
    elect = "{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }"
    elected = per_thread(device, f'unsigned one; asm volatile("{elect}" : "=r"(one)); out[t] = one;')
    assert sum(elected[:32]) == sum(elected[32:]) == 1
