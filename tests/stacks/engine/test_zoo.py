"""Tiny random models of many families, through `vllm serve` at its defaults: each is right, or is refused by name."""

import json
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import pytest
import torch
from stacks.engine import small_models
from stacks.launching import StartError

pytestmark = pytest.mark.timeout(1800)

# For the log-probabilities of the five likeliest tokens, against Transformers in float32. They spread over about 5.
BOUND = 0.05
PROMPTS = [[5, 9, 200, 31, 77], [7, 8, 9] * 6]
SIZES = {"head_dim": 64, "initializer_range": 0.1, "max_position_embeddings": 256, "pad_token_id": None}


class Case(NamedTuple):
    family: str
    sizes: Mapping = MappingProxyType({})
    quantisation: str | None = None
    options: str = ""
    gpus: str = "V100"
    refusal: str | None = None
    lora: tuple[str, ...] = ()  # the layers that an adapter changes


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 128}
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GATED_DELTA = {
    "hidden_size": 512,  # below that, vLLM's fused norm races with itself
    "initializer_range": 0.05,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
LATENT = {"head_dim": ..., "num_key_value_heads": 2, "q_lora_rank": 64, "first_k_dense_replace": 2}
GEMMA_4 = WINDOW | {
    "tie_word_embeddings": True,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 256,
}
FOR_TWO = {"num_key_value_heads": 2, "intermediate_size": 256}
WITHOUT_GROUPS = {"head_dim": ..., "num_key_value_heads": ...}
# vLLM reads some fields of these two that their checkpoints have, and that Transformers does not add.
MINIMAX = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "rotary_dim": 64,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
}
SHORT_CONVOLUTION = {
    "layer_types": ["conv", "full_attention"],
    "tie_word_embeddings": True,
    "conv_dim": 128,
    "block_dim": 128,
    "block_ff_dim": 128,
}
WITH_IMAGES = {
    "text_config": small_models.SIZES | SIZES | WINDOW | {"tie_word_embeddings": True},
    "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1},
    "tie_word_embeddings": True,
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2, "prompt_lookup_min": 1}

CASES = {
    "llama": Case("llama"),
    "qwen2": Case("qwen2"),
    "mistral with a window": Case("mistral", {"sliding_window": 8}),
    "phi3": Case("phi3"),
    "granite": Case("granite"),
    "glm4": Case("glm4"),
    "the text of gemma3": Case("gemma3", WITH_IMAGES, options="--language-model-only"),
    "qwen2_moe": Case("qwen2_moe", SHARED),
    "qwen3_moe": Case("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": Case("qwen3_5_text", GATED_DELTA),
    "granite with sinks": Case("granite_swa", WINDOW | {"attention_multiplier": 0.125}),
    "auto-round": Case("qwen3", quantisation="auto-round"),
    "lora on awq": Case("llama", quantisation="awq", lora=("q_proj", "down_proj")),
    "ngram speculation": Case("llama", options=f"--speculative-config {json.dumps(NGRAM, separators=(',', ':'))}"),
    "mla": Case("deepseek_v3", LATENT, refusal="jitcache has no multi-head latent attention"),
    "gpt_oss": Case("gpt_oss", WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}, refusal="no experts with"),
    "lora on experts": Case("mixtral", lora=("q_proj",), refusal="no experts with LoRA"),
    "3-bit gptq": Case("llama", quantisation="gptq 3", refusal="cannot serve 3-bit GPTQ"),
    "awq for gemv": Case("llama", quantisation="awq gemv", refusal="cannot serve AWQ's gemv layout"),
    "nvfp4": Case("llama", quantisation="nvfp4", refusal="cannot serve .*NVFP4"),
    "mxfp4": Case("llama", quantisation="mxfp4", refusal="cannot serve .*MXFP4"),
    "e5m2 cache": Case("llama", options="--kv-cache-dtype fp8_e5m2", refusal="no fp8_e5m2 KV cache"),
    "online fp8": Case("llama", options="--quantization fp8", refusal="fp8"),
    "gpt_neox": Case("gpt_neox", WITHOUT_GROUPS),
    "bloom": Case("bloom", WITHOUT_GROUPS | {"tie_word_embeddings": True}),
    "cohere": Case("cohere", {"tie_word_embeddings": True, "logit_scale": 0.5}),
    "olmo2": Case("olmo2"),
    "gemma": Case("gemma", {"tie_word_embeddings": True}),
    "granitemoe": Case("granitemoe", {"num_local_experts": 4}),
    "minimax_m2": Case("minimax_m2", MINIMAX),
    "lfm2": Case("lfm2", SHORT_CONVOLUTION),
    "awq offloaded to the host": Case("llama", quantisation="awq", options="--cpu-offload-gb 1"),
    "expert parallelism": Case("mixtral", FOR_TWO, None, "-tp 2 --enable-expert-parallel", "V100,V100"),
    "two ranks of gptq": Case("llama", FOR_TWO, "gptq", "--tensor-parallel-size 2", "V100,V100"),
    "two ranks of experts": Case("mixtral", FOR_TWO, None, "--tensor-parallel-size 2", "V100,V100"),
    "two stages": Case("llama", options="--pipeline-parallel-size 2", gpus="V100,V100"),
    "lora on experts on turing": Case("mixtral", gpus="T4", lora=("q_proj",)),
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """One cache for all, since the models share most of their kernels."""
    return str(tmp_path_factory.mktemp("cache"))


@torch.no_grad()
def largest_error(twin, prompt, choice):
    own = choice["token_ids"]
    exact = twin(torch.tensor([prompt + own]), use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    errors = (exact.amax(-1) - exact[range(len(own)), own]).tolist()  # a near tie may go either way
    for row, likeliest in zip(exact, choice["logprobs"]["top_logprobs"], strict=True):
        errors += [abs(value - row[int(token.partition(":")[2])].item()) for token, value in likeliest.items()]
    return torch.tensor(errors).max().item()  # which keeps a NaN


def save(model, case):
    """Save a case's checkpoint, and return the model in float32 that it must agree with."""
    twin = small_models.save(model, case.family, case.quantisation, 0.2, **SIZES | dict(case.sizes))
    if '"mtp"' in case.options:
        small_models.add_mtp(model)
    if "--kv-cache-dtype fp8" in case.options:
        small_models.round_cache(twin)
    return twin


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_is_right_or_refused_by_name(serving, tmp_path, case):
    check(serving, tmp_path, case)


def check(serving, tmp_path, case, frozen=False):
    twin = save(model := tmp_path / "model", case)
    options, request = ["--skip-tokenizer-init", *case.options.split()], {}
    if case.lora:
        small_models.save_lora(tmp_path / "lora", twin, case.lora)
        options += ["--enable-lora", "--max-lora-rank", "8", "--lora-modules", f"tuned={tmp_path / 'lora'}"]
        request = {"model": "tuned"}
    if case.refusal:
        with pytest.raises(StartError) as raised, serving(model, case.gpus, *options):
            pass
        assert re.search(f"(Error: |error, ).*{case.refusal}", str(raised.value))
        return
    with serving(model, case.gpus, *options, frozen=frozen) as server:
        choices = server.complete(PROMPTS, max_tokens=4, logprobs=5, return_tokens_as_token_ids=True, **request)
    errors = [largest_error(twin, prompt, choice) for prompt, choice in zip(PROMPTS, choices, strict=True)]
    print(f"largest errors: {errors}")
    assert all(each < BOUND for each in errors)
