import pytest
from support.devices import on
from support.kernels import per_thread

CASES = [
    ("int", 0, "atomicAdd(p, t)", 2016),
    ("unsigned long long", 0, "atomicAdd(p, 1ull << 33)", 64 << 33),
    ("float", 0, "atomicAdd(p, 0.5f)", 32),
    ("double", 0, "atomicAdd(p, 0.25)", 16),
    ("int", 0, "atomicSub(p, 2)", -128),
    ("int", 0, "atomicMin(p, 5 - t)", -58),
    ("unsigned", 0, "atomicMax(p, -t)", 2**32 - 1),
    ("unsigned", 255, "atomicAnd(p, ~(1 << t % 4))", 240),
    ("unsigned", 0, "atomicOr(p, 1 << t % 4)", 15),
    ("unsigned", 0, "atomicXor(p, t + 1)", 64),
    ("unsigned", 0, "atomicInc(p, 9)", 4),
    ("unsigned", 0, "atomicDec(p, 9)", 6),
    ("int", 0, "atomicExch(p, 3)", 3),
    ("int", 0, "for (int old = 0, seen; (seen = atomicCAS(p, old, old + 2)) != old;) old = seen", 128),
]


@on(90)
@pytest.mark.parametrize("space", ["__shared__", "__device__"])
@pytest.mark.parametrize(("kind", "start", "operation", "expected"), CASES, ids=[case[2] for case in CASES])
def test_every_threads_update_lands(device, space, kind, start, operation, expected):
    body = f"auto p = &cell; if (t == 0) *p = {start}; __syncthreads(); {operation}; __syncthreads(); out[t] = *p;"
    assert per_thread(device, body, before=f"{space} {kind} cell;") == [expected] * 64


@on(90)
def test_each_thread_sees_a_different_old_value(device):
    body = "__shared__ int n[2]; if (t < 2) n[t] = 0; __syncthreads(); out[t] = atomicAdd(n + t % 2, 1);"
    assert sorted(per_thread(device, body)) == sorted([*range(32)] * 2)
