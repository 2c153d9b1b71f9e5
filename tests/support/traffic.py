"""The memory traffic of the built-in kernels on the emulator, as rows of a table, checked against the least possible."""

from collections.abc import Callable

import torch

import jitcache
from jitcache import ops
from jitcache.emulator import machine

Expect = Callable[[bool, str], None]  # is given whether a limit holds, and what to say if it does not


def ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.bfloat16)


def profiled(function, *arguments, **keywords):
    with machine.current().profiling() as launches:
        function(*arguments, **keywords)
    return launches


def elementwise(width: int, expect: Expect) -> list[list[object]]:
    """Activation bytes moved, over the least: each input read once, and each output written once."""
    x, y, weight, pair = ones(8, width), ones(8, width), ones(width), ones(8, 2 * width)
    heads, others, caches = ones(8, 4, 128), ones(8, 4, 128), [ones(1, 16, 4, 128) for _ in range(2)]
    cases = {
        "rmsnorm": ((x, weight, 1e-6, y), [x, y], 2 * x.nbytes),
        "fused_add_rmsnorm": ((x, y, weight), [x, y], 4 * x.nbytes),
        "layernorm": ((x, weight, weight, 1e-6, y), [x, y], 2 * x.nbytes),
        "silu_and_mul": ((pair, y), [pair, y], 3 * y.nbytes),
        "rotary_embedding": (
            (torch.arange(8), heads, others, 128, ones(8, 128), True),
            [heads, others],
            4 * heads.nbytes,
        ),
        "reshape_and_cache_flash": (
            (heads, others, *caches, torch.arange(8)),
            [heads, others, *caches],
            4 * heads.nbytes,
        ),
    }
    rows = []
    for name, (arguments, activations, least) in cases.items():
        (launch,) = profiled(jitcache.get(name), *arguments)
        ratio = sum(launch.moved(each.data_ptr()) for each in activations) / least
        expect(ratio <= 1.05, f"{name} moves {ratio:.2f}x the least at width {width}")
        rows.append([name, width, f"{ratio:.2f}"])
    return rows


def delta_rule(tokens: int) -> float:
    """The state's bytes that a call moves, over those of one read and one write."""
    vectors, gates, state = ones(tokens, 1, 128), ones(tokens, 1), torch.zeros(1, 1, 128, 128)
    ends = torch.tensor([0, tokens], dtype=torch.int32)
    (launch,) = profiled(ops.gated_delta_rule, vectors, vectors, vectors, -gates, gates, state, ends, None, 1.0, True)
    return launch.moved(state.data_ptr()) / (2 * state.nbytes)


def attention(sm: int, expect: Expect) -> list[list[object]]:
    rows = []
    for head_size in (64, 128):
        for phase, queries in (("decode", 1), ("prefill", 32)):
            runs, q = [], ones(queries, 8, head_size)
            for keys in (130, 250):  # both runs have one plan, so what the longer adds is the main loop's
                k, v = ones(keys, 2, head_size), ones(keys, 2, head_size)
                ends = [torch.tensor([0, each], dtype=torch.int32) for each in (queries, keys)]
                runs += profiled(ops.flash_attn_varlen_func, q, k, v, queries, ends[0], 1, ends[1])[:1]
            conflicts, reads = (
                runs[1].bank_conflicts - runs[0].bank_conflicts,
                runs[1].moved(k.data_ptr()) + runs[1].moved(v.data_ptr()),
            )
            expect(conflicts == 0, f"{phase} of head size {head_size} on sm_{sm} has bank conflicts in its loop")
            expect(phase != "decode" or reads == 2 * k.nbytes, f"decode on sm_{sm} reads KV bytes again")
            rows.append([f"sm_{sm}", phase, head_size, conflicts, f"{reads / 2 / k.nbytes:.2f}"])
    return rows


def experts(sm: int, expect: Expect) -> list[list[object]]:
    """Sixteen tokens, all on the same two of four experts."""
    rows, ids = [], torch.tensor([[1, 3]] * 16)
    for dtype in (torch.float8_e4m3fn, torch.bfloat16):
        w1, w2 = ones(4, 384, 256).to(dtype), ones(4, 256, 192).to(dtype)
        scales = dict.fromkeys(("w1_scale", "w2_scale"), torch.ones(4)) if dtype.itemsize == 1 else {}
        launches = profiled(ops.fused_experts, ones(16, 256), w1, w2, torch.ones(16, 2), ids, **scales)
        reads = sum(launch.moved(each.data_ptr()) for launch in launches for each in (w1, w2)) / (
            w1[:2].nbytes + w2[:2].nbytes
        )
        # Weights are read once for each tile of rows. Without tensor cores, FP8's has four rows, to spare padding.
        tiles = 4 if sm < 80 and dtype.itemsize == 1 else 1
        expect(reads == tiles, f"fused_experts on sm_{sm} reads its {dtype} weights {reads:.2f} times")
        rows.append([f"sm_{sm}", str(dtype).removeprefix("torch."), f"{reads:.2f}"])
    return rows
