"""Families and options from vLLM's zoo, through SGLang on a V100: each is right, or is refused by name."""

import json
import re

import pytest
import torch
from stacks.engine import small_models
from stacks.engine.test_models import MODELS, VARIATIONS
from stacks.engine.test_zoo import BOUND, CASES, GATED_DELTA, LATENT, PROMPTS, WINDOW, Case, save
from stacks.launching import StartError

pytestmark = pytest.mark.timeout(1800)

ROPE = {"rope_type": "default", "rope_theta": 10_000.0}  # which SGLang takes for OLMo 3, whatever is in this field
OWN_CASES = {
    **{name: CASES[name] for name in ("qwen2", "granite", "qwen3_moe", "qwen2_moe")},
    "lora on awq": CASES["lora on awq"]._replace(lora=("q_proj", "v_proj", "down_proj")),  # SGLang insists on v_proj
    "qwen3_5": Case(
        "qwen3_5_text",
        GATED_DELTA | {"hidden_size": 128, "full_attention_interval": 2},
        options="--cuda-graph-max-bs-decode 1",  # SGLang's dummy requests share a state, and the rig reports that race
    ),
    "olmo3 with a window": Case("olmo3", WINDOW | {"rope_parameters": dict.fromkeys(WINDOW["layer_types"], ROPE)}),
    "mla": Case("deepseek_v3", LATENT | {"moe_layer_freq": 1}, refusal="no attention with latent keys"),
    "gpt_oss": CASES["gpt_oss"]._replace(refusal="(no experts with|GptOss.* requires one of)"),
    **{name: CASES[name] for name in ("3-bit gptq", "granite with sinks")},
    **{name: MODELS[name] for name in ("8-bit gptq", "gemma3 in bfloat16")},
    **{
        name: VARIATIONS[name]._replace(gpus="V100")
        for name in ("auto-round experts with overrides", "8-bit compressed-tensors experts", "dynamic overrides")
    },
    "fp8 cache": Case("qwen3", options="--kv-cache-dtype fp8_e4m3"),
}


@torch.no_grad()
def largest_error(twin, prompt, answer):
    own = answer["output_ids"]
    exact = twin(torch.tensor([prompt + own]), use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    errors = (exact.amax(-1) - exact[range(len(own)), own]).tolist()  # a near tie may go either way
    for row, likeliest in zip(exact, answer["meta_info"]["output_top_logprobs"], strict=True):
        errors += [abs(value - row[token].item()) for value, token, _ in likeliest]
    return torch.tensor(errors).max().item()


@pytest.mark.parametrize("case", OWN_CASES.values(), ids=OWN_CASES)
def test_it_is_right_or_refused_by_name(serving, model, tmp_path, case):
    check(serving, model, tmp_path, case)


@pytest.mark.parametrize("name", ["qwen3_moe in awq", "qwen3_moe in gptq"])
@pytest.mark.parametrize("gpu", ["V100", "P40"])
def test_4_bit_experts_are_right_with_only_what_warmup_built(serving, model, tmp_path, gpu, name):
    check(serving, model, tmp_path, MODELS[name]._replace(gpus=gpu), frozen=True)


def check(serving, model, tmp_path, case, frozen=False):
    twin = save(model, case)
    config = json.loads((model / "config.json").read_text())  # Transformers drops some fields that SGLang reads
    (model / "config.json").write_text(json.dumps({k: v for k, v in case.sizes.items() if v is not ...} | config))
    options, request = case.options.split(), {"top_logprobs_num": 5}
    if case.lora:
        small_models.save_lora(tmp_path / "lora", twin, case.lora)
        options, request["lora_path"] = ["--lora-paths", f"tuned={tmp_path / 'lora'}"], "tuned"
    if case.refusal:
        with pytest.raises(StartError) as raised, serving(case.gpus, *options):
            pass
        assert re.search(f"Error: .*{case.refusal}", str(raised.value))
        return
    with serving(case.gpus, *options, frozen=frozen) as server:
        answers = server.generate(PROMPTS, request, max_new_tokens=4)
    errors = [largest_error(twin, prompt, answer) for prompt, answer in zip(PROMPTS, answers, strict=True)]
    print(f"largest errors: {errors}")
    assert all(each < BOUND for each in errors)
