"""`warmup --model`, against what Transformers makes of the same config.json."""

import json

import pytest
from support import cli_json

import jitcache
from jitcache.aot import models
from jitcache.aot.decoders import DECODERS, WRAPPED

QWEN3_4B = {
    "model_type": "qwen3",
    "hidden_act": "silu",
    "hidden_size": 2560,
    "num_attention_heads": 32,
    "head_dim": 128,
    "torch_dtype": "bfloat16",
}


def test_warmup_builds_just_what_a_config_needs(write, lasting_cache):
    path = write("config.json", json.dumps(QWEN3_4B).encode("utf-8-sig"))
    built = cli_json("warmup", "--model", path, "--arch", "sm_120")["artifacts"]
    assert {each["name"] for each in built} == {
        "rmsnorm",
        "fused_add_rmsnorm",
        "act_and_mul",
        "rotary_embedding",
        "reshape_and_cache",
        "attention",
        "attention_merge",
    }
    assert {each["params"].get("T") for each in built} == {"jitcache::bf16", None}
    assert {each["params"].get("D") for each in built} == {128, None}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "not a model's"),
        ('{"hidden_size": 64}', "has no model_type"),
        (json.dumps(QWEN3_4B | {"head_dim": -8}), "head_dim must be"),
        (json.dumps(QWEN3_4B | {"head_dim": "x"}), "head_dim must be"),
    ],
)
def test_a_config_that_cannot_be_used_says_why(write, content, message):
    with pytest.raises(jitcache.ArgumentError, match=message):
        models.needs(str(write("config.json", content).parent))


def test_warmup_builds_the_expert_layer_of_an_fp8_mixtral(write, lasting_cache):
    config = QWEN3_4B | {"model_type": "mixtral", "quantization_config": {"quant_method": "fp8"}}
    built = cli_json("warmup", "--model", write("config.json", json.dumps(config)), "--arch", "L4")["artifacts"]
    assert {each["params"]["Fp8"] for each in built if each["name"] == "grouped_gemm"} == {True}
    assert {each["name"] for each in built} >= {"quantize", "experts_group", "experts_sum", "attention"}


def groups(*weights, **others):
    return {"config_groups": {kind: {"weights": {"type": kind, "num_bits": bits}} for kind, bits in weights}, **others}


@pytest.mark.parametrize(
    ("quantization", "fp8", "left"),
    [
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, [False], None),
        ({"quant_method": "awq", "w_bit": 4}, [False], None),
        (groups(("int", 4)), [False], None),
        (groups(("int", 4), kv_cache_scheme={"type": "float", "num_bits": 8}), [False], None),
        (groups(("float", 8)), [True], None),
        (groups(("int", 4), ("float", 8)), [False, True], None),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, [True], None),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, [True], None),
        ({"quant_method": "gptq", "bits": 8}, None, "int8"),
        (groups(("float", 4)), None, "float4"),
        (groups(("int", 8), ("float", 8)), [True], "int8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, None, "nvfp4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, None, "bitsandbytes"),
        ({"config_groups": {"W4A16": ["Linear"]}}, None, "unknown"),
        ("fp8", None, "unknown"),
    ],
)
def test_quantised_layers_are_built_or_named(write, caplog, quantization, fp8, left):
    found = needs(write, QWEN3_4B | {"quantization_config": quantization})
    assert found.get("quantized_linear", {}).get("fp8") == fp8
    assert f"nothing is built for its {left} weights." in caplog.text if left else not caplog.text


def needs(write, config, **keywords):
    return models.needs(str(write("config.json", json.dumps(config))), **keywords)


@pytest.mark.parametrize("given", [{}, {"hidden_size": 3072, "num_attention_heads": 12}])
def test_what_a_config_leaves_out_gets_transformers_defaults(write, given):
    from transformers import AutoConfig

    configs = [{"model_type": name, **given} for name in DECODERS]
    configs += [{"model_type": name, "text_config": {"vocab_size": 300_000, **given}} for name in WRAPPED]
    for config in configs:
        found, theirs = needs(write, config), AutoConfig.for_model(**config).get_text_config()
        head_size = getattr(theirs, "head_dim", None) or theirs.hidden_size // theirs.num_attention_heads
        assert theirs.model_type == WRAPPED.get(config["model_type"], config["model_type"])
        assert found.get("flash_attn_varlen_func", {}).get("head_size") == (None if head_size % 8 else head_size), (
            config
        )
        assert models.ACTIVATIONS[getattr(theirs, "hidden_activation", None) or theirs.hidden_act] in found, config
        assert ("fused_experts" in found) == any("experts" in name for name in theirs.to_dict()), config


def test_for_another_model_it_builds_what_it_can_and_names_the_rest(write, caplog):
    config = QWEN3_4B | {"model_type": "new", "rms_norm_eps": 1e-6, "kv_lora_rank": 512, "n_routed_experts": 64}
    found = needs(write, config)
    assert {"rmsnorm", "silu_and_mul", "fused_experts"} < found.keys()
    assert "flash_attn_varlen_func" not in found
    assert "nothing is built for multi-head latent attention; whatever else a 'new' has" in caplog.text


def test_a_gpu_without_bfloat16_also_gets_float16(write):
    assert needs(write, QWEN3_4B, lacks_bfloat16=True)["rmsnorm"]["dtype"] == ["float16", "bfloat16"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_means_the_same(write, encoding):
    saved = json.dumps(QWEN3_4B | {"_name_or_path": "モデル"}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert models.needs(str(write("saved.json", saved.encode(encoding)))) == needs(write, QWEN3_4B)
