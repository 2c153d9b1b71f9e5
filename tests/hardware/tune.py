"""Run `warmup --tune` on a model as a user would, print its times, and serve its shapes frozen."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jitcache
from jitcache.aot.models import Model
from jitcache.aot.tune import cases, workloads
from jitcache.artifacts.tunings import COPY, describe_candidate
from jitcache.runtime import devices

CONFIG = {  # Qwen3-30B-A3B's in GPTQ, which has every operator that is tuned
    "model_type": "qwen3_moe",
    "dtype": "float16",
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 151936,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128},
}
SMALL = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "vocab_size": 64,
}


def tune(folder: str, limits: workloads.Limits) -> tuple[dict, float]:
    """The current GPU's part of the report, and the seconds that the command took."""
    options = ["--model", folder, f"--max-tokens={limits.tokens}", f"--max-context={limits.context}"]
    command, started = [sys.executable, "-m", "jitcache", "warmup", "--tune", "--json", *options], time.monotonic()
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        sys.exit(f"FAILED warmup --tune\n{finished.stdout}")
    return json.loads(finished.stdout)["gpus"][0], time.monotonic() - started


def print_rows(gpu: dict) -> None:
    print("| Operator | Sizes | Counts | Winner | µs | Untuned | Copy | torch |\n|" + " --- |" * 8)
    for shape in gpu["shapes"]:
        for bucket in shape["buckets"]:
            baselines = dict(bucket["baselines"])
            cells = [
                shape["operator"],
                *(" x ".join(map(str, each.values())) for each in (shape["sizes"], bucket["counts"])),
                describe_candidate(bucket["winner"], bucket["splits"]),
                bucket["winner_microseconds"],
                bucket["guess_microseconds"],
                baselines.pop(COPY, ""),
                min(baselines.values(), default=""),
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


def serve_frozen(folder: str, limits: workloads.Limits) -> None:
    """Check each tuned layer at counts that were not timed, with compiling switched off."""
    jitcache.freeze()
    device = devices.host().device()
    with cases.opened(device) as bench:
        for shape in Model(folder).shapes(device.sm):
            workload = workloads.of(shape, device.sm, workloads.Limits(limits.tokens * 3 // 4, limits.context - 7))
            for sizes in workload.calls:
                case = cases.Case(bench, workload.operator, workload.dtype, sizes)
                assert not (fault := case.fault_of(case.call)), f"{case.name} has {fault}."
    assert not jitcache.stats()["frozen_misses"]
    print("PASSED a frozen process serves every tuned shape")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, for the rig")
    small = parser.parse_args().small
    limits = workloads.Limits(4, 40) if small else workloads.Limits(2048, 8192)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG | SMALL if small else CONFIG))
        os.environ["JITCACHE_DIR"] = f"{folder}/cache"  # its own, so that it is cold, and steers no other part
        (first, seconds), (second, seconds_again) = tune(folder, limits), tune(folder, limits)
        print_rows(first)
        print(f"PASSED warmup --tune, in {seconds:.0f} s")
        assert [each | {"timed": 0} for each in first["shapes"]] == second["shapes"], "a second run timed again"
        print(f"PASSED a second run times nothing, in {seconds_again:.0f} s")
        serve_frozen(folder, limits)


if __name__ == "__main__":
    main()
