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
from roofline import report as roofline
from support import sass, traffic
from support.variants import every_setting

import jitcache
from jitcache import ops
from jitcache.aot import warmup
from jitcache.artifacts.artifact import metadata_of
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
    is_wide = params.get("Vectorized") and not params.get("Fp8Cache")  # eight FP8 keys are widened from 8 bytes
    expect(vectors or not is_wide, f"{job} has no 16-byte access")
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
    selections = [each for name in ops.__all__ for each in warmup.selections([name], every_setting(name))]
    with ThreadPoolExecutor(default_workers()) as pool:
        return list(pool.map(variant, warmup.plan(selections, warmup.destinations(list(sms)))))


def main() -> None:
    sms = [int(each) for each in sys.argv[1:]] or SMS
    with tempfile.TemporaryDirectory() as folder:
        jitcache.configure(dir=folder)
        built = variants(sms)
        problems.extend(main_loops.report(sms))
        problems.extend(roofline.report(sms))
        loops, weights = [], []
        for sm in sms:
            jitcache.configure(emulate=sm)
            loops += traffic.attention(sm, expect)
            weights += traffic.experts(sm, expect)
        harness.table(["SM", "fused_experts' weights", "Reads of each active byte"], weights)
        harness.table(["SM", "Attention", "Head size", "Bank conflicts in the loop", "Reads of each KV byte"], loops)
        harness.table(
            ["Operator", "Width", "Bytes moved over the least"],
            [r for w in (111, 4096, 8191, 8192) for r in traffic.elementwise(w, expect)],
        )
    header = ["Compile (s)", "Registers", "Local bytes", "16-byte global accesses", "Tensor-core instructions"]
    harness.table(["SM", "Variant", *header], built)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
