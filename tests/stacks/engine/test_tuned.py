"""`warmup --tune` finds the shapes that vLLM really runs, and leaves a frozen server nothing to compile."""

import json
import os
import subprocess
import sys
import tomllib

import pytest
from stacks.engine.test_models import MODELS
from stacks.engine.test_zoo import BOUND, PROMPTS, largest_error, save

pytestmark = pytest.mark.timeout(3600)


def test_a_frozen_server_follows_every_shapes_winners(serving, tmp_path):
    twin = save(model := tmp_path / "model", MODELS["qwen3_moe in awq"])
    command = ["-m", "jitcache", "warmup", "--tune", "--json", "--model", model, "--max-tokens=2", "--max-context=32"]
    printed = subprocess.check_output([sys.executable, *command], env=os.environ | {"RIG_GPUS": "P40"})
    (tmp_path / "report.json").write_bytes(printed)
    shapes = json.loads(printed)["gpus"][0]["shapes"]
    assert any(bucket["winner"] != bucket["guess"] for each in shapes for bucket in each["buckets"])

    variables = {"JITCACHE_ON_MISS": "error", "JITCACHE_RECORD": str(manifest := tmp_path / "run.toml")}
    with serving(model, "P40", "--skip-tokenizer-init", **variables) as server:
        choices = server.complete(PROMPTS, max_tokens=4, logprobs=5, return_tokens_as_token_ids=True)
    assert all(largest_error(twin, *each) < BOUND for each in zip(PROMPTS, choices, strict=True))
    found = [each["name"] for each in tomllib.loads(manifest.read_text())["kernel"] if each.get("stored") == "tuning"]
    assert sorted(found) == sorted(each["operator"] for each in shapes)
