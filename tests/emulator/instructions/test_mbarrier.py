import pytest
import torch
from support.devices import Emulated, on
from support.kernels import per_thread

import jitcache

# Each reverses four rows of 64 numbers in each block, through shared memory.
PRELUDE = """
#include <cooperative_groups.h>
#include <cuda/barrier>
#include <cuda/pipeline>
#pragma nv_diag_suppress static_var_with_dynamic_init
__global__ void reverse(int* out, const int* in) {
  __shared__ alignas(16) int rows[2][64];
  const auto block = cooperative_groups::this_thread_block();
  const auto size = cuda::aligned_size_t<16>(sizeof rows[0]);
  const int t = threadIdx.x;
  in += 256 * blockIdx.x, out += 256 * blockIdx.x;
"""
BARRIER = """
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  if (t == 0) init(&barrier, 64);
  block.sync();
  for (int i = 0; i < 4; ++i) {
    cuda::memcpy_async(block, rows[0], in + 64 * i, size, barrier);
    barrier.arrive_and_wait();
    out[64 * i + t] = rows[0][63 - t];
    barrier.wait(barrier.arrive());
  }
}"""
PIPELINE = """
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  auto pipeline = cuda::make_pipeline(block, &state, t < 32 ? cuda::pipeline_role::consumer : cuda::pipeline_role::producer);
  for (int i = 0; i < 4; ++i) {
    if (t >= 32) {
      pipeline.producer_acquire();
      cuda::memcpy_async(rows[i % 2] + t % 32 * 2, in + 64 * i + t % 32 * 2, cuda::aligned_size_t<8>(8), pipeline);
      pipeline.producer_commit();
    } else {
      pipeline.consumer_wait();
      for (int j = t; j < 64; j += 32) out[64 * i + j] = rows[i % 2][63 - j];
      pipeline.consumer_release();
    }
  }
}"""


def reverse(device, body):
    rows = torch.arange(12 * 64, dtype=torch.int32).reshape(12, 64)
    out = device.put(torch.zeros_like(rows))
    jitcache.from_source(PRELUDE + body, entry="reverse")[3, 64](out, device.put(rows))
    assert torch.equal(out.cpu(), rows.flip(1))


@on(75, 80, 90)
@pytest.mark.parametrize("body", [BARRIER, PIPELINE], ids=["barrier", "pipeline"])
def test_libcudacxx_hands_copies_over(device, body):
    reverse(device, body)


@pytest.mark.parametrize(
    ("sm", "right", "wrong", "message"),
    [
        (80, "barrier.arrive_and_wait();", "(void)barrier.arrive(); block.sync();", "has not been waited for"),
        (90, "barrier.arrive_and_wait();", "(void)barrier.arrive(); block.sync();", "has not been waited for"),
        (90, "barrier.wait(barrier.arrive());", "", "race in a shared write"),
        (90, "block.sync();", "", "race in a shared atomic"),
        (90, "&barrier, 64", "&barrier, 65", r"(?s)deadlock.*mbarrier.try_wait"),
    ],
)
def test_a_misused_barrier_is_reported(sm, right, wrong, message):
    with pytest.raises(jitcache.LaunchError, match=message):
        reverse(Emulated(sm), BARRIER.replace(right, wrong))


STEPS = """
#define DO(text) asm volatile(text :: "r"((unsigned)__cvta_generic_to_shared(&barrier)) : "memory");
#define NOTE(parity) { unsigned done; \\
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], " #parity "; selp.u32 %0, 1, 0, p; }" \\
               : "=r"(done) : "r"((unsigned)__cvta_generic_to_shared(&barrier)) : "memory"); \\
  out[0] = 10 * out[0] + 1 + done; }
__shared__ long long barrier;
"""
INIT, ARRIVE = 'DO("mbarrier.init.shared.b64 [%0], 2;")', 'DO("mbarrier.arrive.shared.b64 _, [%0];")'


@on(90)
@pytest.mark.parametrize(
    ("steps", "answers"),
    [
        (f"NOTE(1) NOTE(0) {ARRIVE} NOTE(0) {ARRIVE} NOTE(0) NOTE(1)", "21121"),
        (
            f'{ARRIVE} DO("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 32;") NOTE(0)'
            + 2 * 'DO("mbarrier.complete_tx.shared.b64 [%0], 16;") NOTE(0)',
            "112",
        ),
        (f'{ARRIVE} DO("mbarrier.arrive_drop.shared.b64 _, [%0];") NOTE(1) {ARRIVE} NOTE(1)', "12"),
    ],
    ids=["arrivals", "transactions", "drop"],
)
def test_a_phase_completes_when_nothing_is_pending(device, steps, answers):
    """A digit for each test: 2 if the phase of that parity is complete, else 1."""
    assert per_thread(device, f"{INIT} {steps}", STEPS, threads=1) == [int(answers)]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (f'{INIT} DO("mbarrier.inval.shared.b64 [%0];") {ARRIVE}', "no mbarrier is initialised there"),
        (f'{INIT} DO("mbarrier.arrive.shared.b64 _, [%0], 3;")', "an arrival of 3 .* awaits 2 more"),
    ],
)
def test_an_invalid_arrival_is_reported(steps, message):
    with pytest.raises(jitcache.LaunchError, match=message):
        per_thread(Emulated(90), steps, STEPS, threads=1)
