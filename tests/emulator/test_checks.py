"""Each planted bug is reported with its thread and its instruction, and its mended form runs."""

import numpy as np
import pytest
from support.devices import emulate

import jitcache
from jitcache import LaunchError


def run(body, grid=1, block=64, size=64, shared_bytes=0):
    data = np.arange(size, dtype=np.int32)
    text = f"__global__ void k(int* x) {{ const int t = threadIdx.x, b = blockIdx.x; {body} }}"
    jitcache.from_source(text)[grid, block, None, shared_bytes](data)
    return data.tolist()


pytestmark = pytest.mark.usefixtures("emulator")
REVERSE = "__shared__ int s[64]; s[t] = x[t]; BARRIER; x[t] = s[63 - t];"


def test_with_its_barrier_the_kernel_runs():
    assert run(REVERSE.replace("BARRIER", "__syncthreads()")) == list(range(64))[::-1]


@pytest.mark.parametrize(
    ("body", "what", "thread", "instruction"),
    [
        (REVERSE.replace("BARRIER", ""), r"race in a shared read.*thread \(63, 0, 0\) makes a write", 0, "ld.shared"),
        (
            REVERSE.replace("BARRIER", "__syncthreads()") + "s[t] = 0; __syncthreads(); x[t] += s[0];",
            r"race in a shared write.*makes a read",
            0,
            "st.shared",
        ),
        (
            "__shared__ int s; s = t; __syncthreads(); x[t] = s;",
            "race in a shared write.*makes a write",
            0,
            "st.shared",
        ),
        ("x[t] = x[t + 1];", r"out-of-bounds global read.*offset 256 in argument 1 \(int\* x\)", 63, "ld.global"),
        ("x[t - 1] = 0;", "out-of-bounds global write.*offset -4", 0, "st.global"),
        ("*(int*)(long long)x[0] = 1;", "out-of-bounds.*near no memory", 0, "st"),
        (
            "if (t == 5) x[0] = ((int4*)(x + x[1]))->x + ((int4*)x)[x[2]].y; else if (t == 6) *(int4*)(x + 8) = *(int4*)(x + t);",
            "misaligned global read of 16 bytes.*8 bytes past",
            6,
            "ld.global.v4",
        ),
        (
            "__shared__ int s[63], u[64]; u[t] = s[t] = t; __syncthreads(); x[t] = s[x[3]] + u[x[4]];",
            "out-of-bounds shared write",
            63,
            "st.shared",
        ),
        ("extern __shared__ int d[]; d[t] = 1;", "out-of-bounds shared.*dynamic shared memory", 0, "st.shared"),
        (
            "__shared__ int s[64]; if (t != 9) s[t] = t; __syncthreads(); x[t] = s[x[t]];",
            "uninitialised shared",
            9,
            "st.global",
        ),
        ("int a[4]; for (int i = 0; i < 4; ++i) a[x[i]] = i; x[t] = a[x[t]];", "out-of-bounds local", 4, "ld.local"),
        ("x[t] = __shfl_sync(0xffff, t, 0);", "mask leaves it out", 16, "shfl.sync"),
        ("if (t < 16) x[t] = __shfl_sync(~0u, t, 0); else __syncthreads();", "deadlock", "(0|16)", "(shfl|bar).sync"),
        ("assert(t != 40);", r"<source>:1: the assertion `t != 40` failed", 40, "call"),
        ("if (t == 3) __trap();", "trapped", 3, "trap"),
        ('asm volatile("pmevent 1;");', "does not support the instruction pmevent", 0, "pmevent"),
        ('asm volatile("prmt.b32.f4e %0, %0, 1, 2;" : "+r"(x[t]));', r"does not support \.f4e", 0, "prmt"),
    ],
)
def test_a_planted_bug_is_reported(body, what, thread, instruction):
    place = rf"in thread \({thread}, 0, 0\) of block \(0, 0, 0\), at PTX line \d+: {instruction}"
    with pytest.raises(LaunchError, match=rf"(?s)k on cuda:0.*{what}.*{place}"):
        run(body)


def test_the_line_that_is_reported_holds_the_instruction():
    kernel = jitcache.from_source("__global__ void k(int* x) { x[1] = 1; }")
    with pytest.raises(LaunchError) as caught:
        kernel[1, 1](np.zeros(1, np.int32))
    number = int(str(caught.value).split("PTX line ")[1].split(":")[0])
    assert "st.global" in kernel.compile().ptx.splitlines()[number - 1]


def test_with_line_information_a_fault_names_the_source(write):
    write("put.cuh", "\n__device__ inline void put(int* x, int i) {\n  x[i] = 1;\n}\n")
    path = write("k.cu", '#include "put.cuh"\n__global__ void k(int* x) {\n  x[0] = 2;\n  put(x, 1);\n}\n')
    with pytest.raises(LaunchError, match=r"st\.global.*\n *from \S*put\.cuh:3, inlined at \S*k\.cu:4"):
        jitcache.get(path, options="-lineinfo")[1, 1](np.zeros(1, np.int32))


@pytest.mark.parametrize("grid", [2, 600])
@pytest.mark.parametrize("body", ["if (t == 0) x[0] += 1;", "if (t == 0) x[b] = x[(b + 1) % gridDim.x];", "x[0] = b;"])
def test_a_race_between_blocks_is_reported(body, grid):
    with pytest.raises(LaunchError, match="race between blocks"):
        run(body, grid, size=600)


def test_a_race_is_seen_across_access_widths():
    with pytest.raises(LaunchError, match="race between blocks"):
        run("if (t) return; if (b == 0) *(int4*)x = {1, 2, 3, 4}; __syncwarp(); if (b) x[9] = ((char*)x)[13];", 2)


@pytest.mark.parametrize(
    ("body", "first"),
    [
        ("x[0] = 7;", 7),
        ("__shared__ int s; s = 7; __syncthreads(); if (b == 0) x[t] = s;", 7),
        ("__shared__ short s[64]; s[t / 32 + t % 32 * 2] = 7; __syncthreads(); if (b == 0) x[t] = s[t];", 7),
        ("atomicAdd(x, 1);", 192),
        (
            "if (t) return; x[8 + b] = b + 1; __threadfence();"
            "if (atomicAdd(x + 1, 1) == 3) x[0] = x[8] + x[9] + x[10];",
            6,
        ),
        ("if (b + t == 0) { while (atomicAdd(x + 1, 0) != 9); x[0] = 5; } else if (b == 2) atomicExch(x + 1, 9);", 5),
    ],
    ids=["same value", "same shared value", "neighbouring halves", "atomics", "fenced hand-over", "spin"],
)
def test_sound_sharing_is_not_reported(body, first):
    assert run(body, grid=3)[0] == first


def test_the_order_of_blocks_follows_the_seed(emulator):
    orders = []
    for emulator.seed in (1, 1, 2):
        orders.append(run("x[1 + atomicAdd(x, 1)] = b;", grid=20, block=1, size=21))
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize(("stride", "conflicts"), [(1, 0), (0, 0), (2, 1), (32, 31), (33, 0)])
def test_bank_conflicts_are_counted(emulator, stride, conflicts):
    with emulator.profiling() as launches:
        run(f"extern __shared__ int s[]; s[t * {stride}] = 1;", block=32, shared_bytes=8192)
    assert launches[0].bank_conflicts == conflicts


def test_each_sm_runs_its_own_branch():
    for sm in (61, 120):
        emulate(sm)
        assert run("x[t] = __CUDA_ARCH__;")[0] == 10 * sm


COPY = """
    __shared__ int4 s[64];
    const auto copy = [&](int to) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.commit_group;"
                   :: "r"((unsigned)__cvta_generic_to_shared(s + to)), "l"(x + 64) : "memory");
    };
"""
WAIT = 'asm volatile("cp.async.wait_group N;" ::: "memory");'


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("copy(t); __syncthreads(); x[t] = s[t].y;", "has not been waited for"),
        (f"copy(t); {WAIT.replace('N', '1')} __syncthreads(); x[t] = s[t].y;", "has not been waited for"),
        (f"copy(t); __syncthreads(); {WAIT.replace('N', '0')} x[t] = s[63 - t].y;", "race in a shared read"),
        ("s[t].y = 1; __syncthreads(); x[t] = s[63 - t].y; copy(t);", "race in a shared write"),
    ],
)
def test_a_misused_asynchronous_copy_is_reported(body, message):
    with pytest.raises(LaunchError, match=message):
        run(COPY + body, size=68)


def test_waiting_for_all_but_the_last_group_lands_the_others():
    assert (
        run(COPY + f"copy(t); copy(t + 32); {WAIT.replace('N', '1')} x[t] = s[t].y;", block=32, size=68)[:32]
        == [65] * 32
    )
