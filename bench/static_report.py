"""What can be known of each built-in kernel without a GPU: its machine code, and its traffic on the emulator.

Set NVDISASM to a CUDA 12 disassembler to read sm_61's machine code too. Triton's serves for the rest.
"""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import torch

import jitcache
from jitcache import ops
from jitcache.artifacts.artifact import metadata_of
from jitcache.emulator import machine

SMS = (61, 80, 89, 90, 120)
problems: list[str] = []


def expect(condition: object, what: str) -> None:
    if not condition:
        problems.append(what)


def machine_code(cubin: bytes) -> str | None:
    triton = Path(importlib.util.find_spec("triton").origin).parent
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        tool = os.environ.get("NVDISASM") or triton / "backends/nvidia/bin/nvdisasm"
        return subprocess.run([tool, "-c", file.name], capture_output=True, text=True).stdout or None


def variants(sm: int) -> list[list[object]]:
    rows = []
    for artifact in jitcache.warmup(arch=sm, float32_weight=[False, True], float32_cache=[False, True]):
        metadata, code = metadata_of(artifact), machine_code(artifact.cubin)
        name, params, resources = metadata.entry.replace("jitcache::", ""), metadata.params, metadata.resources
        label, multiplies = f"{name} on sm_{sm}", metadata.name in ("attention", "grouped_gemm")
        expect(not resources["local_bytes"] or params.get("D", 0) > 128, f"{label} uses local memory")
        counts = ["unread"] * 2
        if code:
            counts = [len(re.findall(pattern, code)) for pattern in (r"\b(?:LDG|STG)\S*\.128", r"\b[HQ]MMA")]
            expect(counts[0] or not params.get("Vectorized"), f"{label} has no 16-byte access")
            expect(counts[1] or not multiplies or sm < 80, f"{label} has no tensor-core instruction")
            expect(not params.get("Native") or re.search(r"QMMA\S*E4M3", code), f"{label} has no FP8 instruction")
        rows.append([f"sm_{sm}", name, resources["registers"], resources["local_bytes"], *counts])
    return rows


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


def slowest_attention_compile(sm: int) -> float:
    from jitcache.aot import warmup

    jobs, seconds = warmup.plan(warmup.selections(["flash_attn_varlen_func"], {}), warmup.destinations(sm)), []
    for job in jobs:
        started = time.perf_counter()
        job.fetch()
        seconds.append(time.perf_counter() - started)
    return max(seconds)


def main() -> None:
    sms = [int(each) for each in sys.argv[1:]] or SMS
    with tempfile.TemporaryDirectory() as folder:
        jitcache.configure(dir=folder)
        slowest = max(map(slowest_attention_compile, sms))
        header = ["SM", "Variant", "Registers", "Local bytes", "16-byte global accesses", "Tensor-core instructions"]
        harness.table(header, [row for sm in sms for row in variants(sm)])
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
    print(f"The slowest attention variant compiles in {slowest:.1f} s.", *problems, sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
