"""What can be known of each built-in kernel without a GPU: its machine code, and its traffic on the emulator.

The arguments are SMs. Those below 75 need NVDISASM to name a CUDA 12 disassembler, as `make static` has it.
"""

import re
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import harness
import main_loops
import sass
import torch

import jitcache
from jitcache import ops
from jitcache.aot import warmup
from jitcache.artifacts.artifact import metadata_of
from jitcache.emulator import machine
from jitcache.process import default_workers

SMS = (60, 61, 70, 75, 80, 89, 90, 120)
MOST_COMPILE_SECONDS = 5
problems: list[str] = []


def expect(condition: object, what: str) -> None:
    if not condition:
        problems.append(what)


def variant(job: warmup.Job) -> list[object]:
    """Compile it, which must be for the first time, and read its machine code."""
    started = time.perf_counter()
    artifact = job.fetch()
    seconds = time.perf_counter() - started
    metadata, names = metadata_of(artifact), [each.name for each in sass.disassemble(artifact.cubin)]
    params, resources = metadata.params, metadata.resources
    vectors, products, fp8_products = (
        sum(bool(re.match(pattern, name)) for name in names) for pattern in (r"(LDG|STG).*\.128", ".MMA", "QMMA.*E4M3")
    )
    expect(seconds <= MOST_COMPILE_SECONDS, f"{job} takes {seconds:.1f} s to compile")
    expect(not resources["local_bytes"] or params.get("D", 0) > 128, f"{job} uses local memory")
    expect(vectors or not params.get("Vectorized"), f"{job} has no 16-byte access")
    expect(products or not params.get("TensorCores"), f"{job} has no tensor-core instruction")
    expect(fp8_products or not params.get("Native"), f"{job} has no FP8 instruction")
    name = metadata.entry.replace("jitcache::", "")
    return [
        metadata.wanted,
        name,
        f"{seconds:.1f}",
        resources["registers"],
        resources["local_bytes"],
        vectors,
        products,
    ]


def variants(sms: Sequence[int]) -> list[list[object]]:
    selections = warmup.selections([], {"float32_weight": [False, True], "float32_cache": [False, True]})
    with ThreadPoolExecutor(default_workers()) as pool:
        return list(pool.map(variant, warmup.plan(selections, warmup.destinations(list(sms)))))


def ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.bfloat16)


def profiled(function, *arguments, **keywords):
    with machine.current().profiling() as launches:
        function(*arguments, **keywords)
    return launches


def traffic(width: int) -> list[list[object]]:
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


def attention(sm: int) -> list[list[object]]:
    rows = []
    for head_size in (64, 128):
        for phase, queries in (("decode", 1), ("prefill", 32)):
            runs = []
            for keys in (64, 250):  # what the longer run adds is the main loop's
                q, k, v = ones(queries, 8, head_size), ones(keys, 2, head_size), ones(keys, 2, head_size)
                ends = [torch.tensor([0, each], dtype=torch.int32) for each in (queries, keys)]
                runs += profiled(ops.flash_attn_varlen_func, q, k, v, queries, ends[0], keys, ends[1])
            conflicts, reads = (
                runs[1].bank_conflicts - runs[0].bank_conflicts,
                runs[1].moved(k.data_ptr()) + runs[1].moved(v.data_ptr()),
            )
            expect(conflicts == 0, f"{phase} of head size {head_size} on sm_{sm} has bank conflicts in its loop")
            expect(phase != "decode" or reads == 2 * k.nbytes, f"decode on sm_{sm} reads KV bytes again")
            rows.append([f"sm_{sm}", phase, head_size, conflicts, f"{reads / 2 / k.nbytes:.2f}"])
    return rows


def experts(sm: int) -> list[list[object]]:
    """Sixteen tokens, all on the same two of four experts."""
    rows, ids = [], torch.tensor([[1, 3]] * 16)
    for dtype in (torch.float8_e4m3fn, torch.bfloat16):
        w1, w2 = ones(4, 384, 256).to(dtype), ones(4, 256, 192).to(dtype)
        scales = dict.fromkeys(("w1_scale", "w2_scale"), torch.ones(4)) if dtype.itemsize == 1 else {}
        launches = profiled(ops.fused_experts, ones(16, 256), w1, w2, torch.ones(16, 2), ids, **scales)
        reads = sum(launch.moved(each.data_ptr()) for launch in launches for each in (w1, w2)) / (
            w1[:2].nbytes + w2[:2].nbytes
        )
        expect(reads == 1, f"fused_experts on sm_{sm} reads its {dtype} weights {reads:.2f} times")
        rows.append([f"sm_{sm}", str(dtype).removeprefix("torch."), f"{reads:.2f}"])
    return rows


def main() -> None:
    sms = [int(each) for each in sys.argv[1:]] or SMS
    with tempfile.TemporaryDirectory() as folder:
        jitcache.configure(dir=folder)
        built = variants(sms)
        problems.extend(main_loops.report(sms))
        loops, weights = [], []
        for sm in sms:
            jitcache.configure(emulate=sm)
            loops += attention(sm)
            weights += experts(sm)
        harness.table(["SM", "fused_experts' weights", "Reads of each active byte"], weights)
        harness.table(["SM", "Attention", "Head size", "Bank conflicts in the loop", "Reads of each KV byte"], loops)
        harness.table(
            ["Operator", "Width", "Bytes moved over the least"],
            [r for w in (111, 4096, 8191, 8192) for r in traffic(w)],
        )
    header = ["Compile (s)", "Registers", "Local bytes", "16-byte global accesses", "Tensor-core instructions"]
    harness.table(["SM", "Variant", *header], built)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
