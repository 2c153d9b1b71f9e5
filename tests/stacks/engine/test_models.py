"""The models that owners of Pascal and Volta run today, frozen after `warmup --model`, within the zoo's bound."""

import pytest
from stacks.engine.test_zoo import EXPERTS, GATED_DELTA, GEMMA_4, SHARED, WINDOW, Case, check

pytestmark = pytest.mark.timeout(3600)

NORMALISED = EXPERTS | {"norm_topk_prob": True}
HYBRID_FOR_TWO = (
    GATED_DELTA | SHARED | {"num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
)
MTP = '--speculative-config {"method":"mtp","num_speculative_tokens":2}'

MODELS = {
    "qwen3_moe in awq": Case("qwen3_moe", NORMALISED, "awq"),
    "qwen3_moe in gptq": Case("qwen3_moe", NORMALISED, "gptq"),
    "8-bit gptq": Case("llama", quantisation="gptq 8"),
    "gemma3 in bfloat16": Case("gemma3_text", WINDOW | {"tie_word_embeddings": True}),
    "gemma4": Case("gemma4_text", GEMMA_4),
    "fp8 cache": Case("qwen3", options="--kv-cache-dtype fp8"),
    "qwen3_5_moe with mtp": Case("qwen3_5_moe_text", HYBRID_FOR_TWO, "gptq but for mtp", f"-tp 2 {MTP}", "V100,V100"),
}
VARIATIONS = {
    "auto-round experts with overrides": Case("qwen3_moe", NORMALISED, "auto-round with overrides", gpus="P40"),
    "8-bit compressed-tensors experts": Case("qwen3_moe", NORMALISED, "compressed-tensors 8", gpus="P40"),
    "groups of 16": Case("qwen2_moe", SHARED, "gptq in groups of 16", gpus="P40"),
    "dynamic overrides": Case("qwen3_moe", NORMALISED, "gptq with overrides", gpus="P40"),
    "qwen3_next": Case("qwen3_next", GATED_DELTA | SHARED, "awq but for gates", gpus="P40"),
    "a group across two ranks": Case(
        "qwen3_moe",
        NORMALISED | {"num_key_value_heads": 2, "head_dim": 128},
        "awq in groups of 128",
        "-tp 2",
        "P40,P40",
    ),
}


@pytest.mark.parametrize("case", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("gpu", ["V100", "P40"])
def test_it_is_right_with_only_what_warmup_built(serving, tmp_path, gpu, case):
    check(serving, tmp_path, case._replace(gpus=case.gpus.replace("V100", gpu)), frozen=True)


@pytest.mark.parametrize("case", VARIATIONS.values(), ids=VARIATIONS)
def test_a_variation_is_right_too(serving, tmp_path, case):
    check(serving, tmp_path, case, frozen=True)


@pytest.mark.xfail(
    raises=AssertionError,
    reason="float16's rounding tips keys to their next FP8 value, which moves the reference itself by up to 0.15",
)
def test_a_checkpoints_cache_scales(serving, tmp_path):
    check(serving, tmp_path, Case("llama", quantisation="fp8 cache scales", gpus="P40"), frozen=True)
