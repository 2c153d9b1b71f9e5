import numpy as np
import pytest
from support.devices import Emulated, on
from support.kernels import per_thread

import jitcache


@on(61, 120)
def test_each_thread_takes_its_own_path_through_loops_and_switches(device):
    body = """
        for (int i = 0; i < t; ++i) {
          if (i == 40) break;
          switch (i % 4) { case 0: continue; case 1: out[t] += i; break; case 2: out[t] *= 2; break; default: --out[t]; }
        }"""
    expected = [0]
    for i in range(63):
        last = expected[-1]
        expected.append(last if i >= 40 else [last, last + i, last * 2, last - 1][i % 4])
    assert per_thread(device, body) == expected


@on(61, 120)
@pytest.mark.parametrize("options", [[], ["-G"], ["-lineinfo"]])
def test_functions_recurse_and_pass_structs(device, options):
    before = """
        struct Pair { int low; double high; };
        __device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
        __device__ __noinline__ Pair twice(Pair p) { return {2 * p.low, 2 * p.high}; }
    """
    body = "Pair p = twice({fibonacci(t), 50.0 * t}); out[t] = p.low + p.high;"
    expected = [2 * value + 100 * t for t, value in enumerate([0, 1, 1, 2, 3, 5, 8, 13])]
    assert per_thread(device, body, before, threads=8, options=options) == expected


@on(90)
def test_labels_and_registers_in_inline_ptx_have_their_own_scope(device):
    statement = 'asm("{ .reg .pred p; again: add.s32 %0, %0, 7; setp.lt.s32 p, %0, LIMIT; @p bra again; }" : "+r"(v));'
    body = f"int v = t; {statement.replace('LIMIT', '20')} {statement.replace('LIMIT', '40')} out[t] = v;"
    assert per_thread(device, body, threads=7) == [42, 43, 44, 45, 46, 40, 41]


JUMP = """
    int v = 0;
    asm("{ .reg .pred p; setp.lt.s32 p, %1, 6; table: .branchtargets one, ten, one, end; @p brx.idx %2, table;"
        "add.s32 %0, %0, 100; ten: add.s32 %0, %0, 10; one: add.s32 %0, %0, 1; end: }" : "+r"(v) : "r"(t), "r"(INDEX));
    out[t] = v;"""


@on(61, 90)
def test_each_thread_takes_its_own_entry_of_a_jump_table(device):
    assert per_thread(device, JUMP.replace("INDEX", "t % 4"), threads=8) == [1, 11, 1, 0, 1, 11, 111, 111]


def test_an_index_past_the_end_of_a_jump_table_is_a_fault():
    with pytest.raises(jitcache.JitCacheError, match="the index 4, and has 4 targets"):
        per_thread(Emulated(89), JUMP.replace("INDEX", "t"), threads=8)


def test_printf_writes_to_standard_output(emulator, capsys):
    text = r"""__global__ void k(float* x) {
        printf("%s %02d %5.2f %lld %x %c 100%%\n", "thread", threadIdx.x, x[threadIdx.x], -1ll << 40, 255u, 'z'); }"""
    jitcache.from_source(text)[1, 2](np.float32([1.5, -2]))
    assert capsys.readouterr().out.splitlines() == [
        "thread 00  1.50 -1099511627776 ff z 100%",
        "thread 01 -2.00 -1099511627776 ff z 100%",
    ]
