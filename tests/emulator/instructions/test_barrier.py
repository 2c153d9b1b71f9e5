import pytest
from support.devices import on
from support.kernels import per_thread


@on(61, 90)
@pytest.mark.parametrize(
    ("expression", "expected"),
    [("__syncthreads_count(t % 3 == 0)", 24), ("__syncthreads_and(t < 69)", 0), ("__syncthreads_or(t == 69)", 1)],
)
def test_a_barrier_reduces_over_a_block_with_a_partial_warp(device, expression, expected):
    assert per_thread(device, f"out[t] = {expression};", threads=70) == [expected] * 70


@on(90)
def test_threads_that_have_exited_do_not_hold_a_barrier(device):
    body = "__shared__ int s; if (t >= 64) return; if (t == 63) s = 7; __syncthreads(); out[t] = s;"
    assert per_thread(device, body, threads=96) == [7] * 64 + [0] * 32


@on(90)
def test_a_named_barrier_joins_only_its_own_warps(device):
    body = """
        __shared__ int s[128];
        s[t] = t;
        asm volatile("bar.sync %0, 64;" :: "r"(1 + t / 64) : "memory");
        out[t] = s[t ^ 32];
    """
    assert per_thread(device, body, threads=128) == [t ^ 32 for t in range(128)]


@on(90)
def test_a_warp_barrier_joins_lanes_on_different_branches(device):
    body = """
        __shared__ volatile int s[32];
        if (t < 16) { __syncwarp(); out[t] = s[t + 16]; } else { s[t] = t; __syncwarp(); out[t] = -1; }
    """
    assert per_thread(device, body, threads=32) == [*range(16, 32)] + [-1] * 16
