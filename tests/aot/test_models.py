"""`warmup --model`, against what Transformers makes of the same config.json."""

import json

import pytest
import torch
from safetensors.torch import save
from support import cli_json

import jitcache
from jitcache.aot import models, shapes
from jitcache.aot.decoders import DECODERS, WRAPPED
from jitcache.aot.quantization import Fp8, Integer, read_checkpoint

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
    assert {each["params"].get("Float32Cache") for each in built} == {None, False, True}  # vLLM's and SGLang's
    computing = [each for each in built if each["name"] != "reshape_and_cache"]  # which copies either dtype alike
    assert {each["params"]["T"] for each in computing} == {"jitcache::bf16"}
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
        models.Model(str(write("config.json", content).parent))


def test_warmup_builds_the_expert_layer_of_an_fp8_mixtral(write, lasting_cache):
    config = QWEN3_4B | {"model_type": "mixtral", "quantization_config": {"quant_method": "fp8"}}
    built = cli_json("warmup", "--model", write("config.json", json.dumps(config)), "--arch", "L4")["artifacts"]
    assert {each["params"]["Fp8"] for each in built if each["name"] == "grouped_gemm"} == {True}
    assert {each["name"] for each in built} >= {"quantize", "experts_group", "experts_sum", "attention"}


def groups(*weights, **others):
    """Settings of compressed-tensors. A group is its weights' type and bits, and any other fields."""
    schemes = [{"weights": {"type": kind, "num_bits": bits} | dict(*rest)} for kind, bits, *rest in weights]
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(schemes)), **others}


GPTQ, AWQ = ({"quant_method": method, "bits": 4, "group_size": 128} for method in ("gptq", "awq"))
FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor"}
W4A8 = {"config_groups": {"a": {"weights": {"num_bits": 4}, "input_activations": FP8}}}


@pytest.mark.parametrize(
    ("settings", "layouts", "refusal"),
    [
        (GPTQ | {"desc_act": True}, [Integer("gptq", 128, act_order=True)], None),
        (GPTQ | {"desc_act": True, "group_size": -1, "checkpoint_format": "gptq_v2"}, [Integer("gptq_v2", -1)], None),
        (
            GPTQ | {"dynamic": {"-:a": {}, "+:b": {"bits": 8, "group_size": 16}, "c": {"bits": 2}}},
            [Integer("gptq", 128), Integer("gptq", 16, 8)],
            "2-bit GPTQ",
        ),
        ({"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, [Integer("awq", 64)], None),
        (
            GPTQ | {"quant_method": "auto-round", "extra_config": {"a": {"bits": 8}, "b": {"bits": 16}}},
            [Integer("gptq", 128), Integer("gptq", 128, 8)],
            None,
        ),
        (
            groups(("int", 4, {"group_size": 32, "actorder": "group"}), ("float", 8, {"strategy": "channel"})),
            [Integer("compressed-tensors", 32, 4, True, False), Fp8("weight_scale", "channel", False)],
            None,
        ),
        ({"quant_method": "fp8", "activation_scheme": "static"}, [Fp8("weight_scale", "tensor", True)], None),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, [Fp8("weight_scale_inv", "block", False)], None),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, [], "FP8 blocks of [64, 64]"),
        (GPTQ | {"checkpoint_format": "marlin"}, [], "format 'marlin'"),
        (GPTQ | {"group_size": 24}, [], "groups of 24"),
        (AWQ | {"version": "gemv"}, [], "AWQ's gemv layout"),
        (AWQ | {"bits": 8}, [], "8-bit AWQ"),
        (GPTQ | {"quant_method": "auto-round", "data_type": "mx_fp"}, [], "4-bit mx_fp"),
        (W4A8, [], "W4A8"),
        (groups(("int", 4), format="marlin-24"), [], "format 'marlin-24'"),
        (groups(("float", 4, {"strategy": "tensor_group"})), [], "NVFP4"),
        (groups(("float", 4, {"strategy": "group"})), [], "MXFP4"),
        (groups(transform_config={"a": 1}), [], "transforms"),
        (groups(kv_cache_scheme=FP8 | {"strategy": "attn_head"}), [], "its KV cache's scheme"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, [], "NVFP4"),
        (GPTQ | {"quant_method": "qqq"}, [], "the quantisation qqq"),
    ],
)
def test_each_layout_is_read_or_refused_by_name(settings, layouts, refusal):
    found = read_checkpoint(settings)
    assert found.layouts == layouts
    assert [refusal in each for each in found.refusals] == [True] * bool(refusal)


def model(write, config, *arguments):
    return models.Model(str(write("config.json", json.dumps(config))), *arguments)


def needs(write, config, sm=89):
    return dict(model(write, config).needs(sm))


def bits(write, config, operator):
    return [own.get("bits", "fp8") for name, own in model(write, config).needs(70) if name == operator]


@pytest.mark.parametrize(
    ("fields", "beside"),
    [
        ({"quantization_config": GPTQ}, None),
        ({"compression_config": groups(("int", 4))}, None),
        ({"text_config": QWEN3_4B | {"quantization_config": AWQ}}, None),
        ({}, ("quantize_config.json", {"bits": 4, "group_size": 128})),
        ({}, ("quant_config.json", {"w_bit": 4, "q_group_size": 128})),
        ({"quantization_config": GPTQ}, ("quantize_config.json", {"bits": 8})),
    ],
)
def test_quantisation_is_found_wherever_vllm_finds_it(write, caplog, fields, beside):
    if beside:
        write(beside[0], json.dumps(beside[1]))
    assert (bits(write, QWEN3_4B | fields, "quantized_linear"), caplog.text) == ([4], "")


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"quantization": {"quant_algo": "NVFP4"}}, "cannot serve the quantisation modelopt (NVFP4)"),
        ({"config_groups": {"W4A16": ["Linear"]}}, "cannot make sense of the quantisation settings"),
    ],
)
def test_what_cannot_be_served_is_named(write, caplog, settings, warning):
    write("hf_quant_config.json", json.dumps(settings))
    assert "quantized_linear" not in needs(write, QWEN3_4B)
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("tensors", "layers", "experts"),
    [
        ([], [4], [4, 16]),
        (["q_proj.qweight", "mlp.experts.0.up_proj.qweight", "mlp.experts.0.up_proj.scales"], [4], [4]),
        (["q_proj.weight", "mlp.experts.0.up_proj.qweight", "mtp.mlp.experts.gate_up_proj"], [], [4, 16]),
        (["q_proj.qweight", "mlp.experts.0.up_proj.weight"], [4], [16]),
    ],
)
def test_only_the_layers_that_a_checkpoint_quantises_are_built_so(write, tensors, layers, experts):
    config = QWEN3_4B | {"model_type": "qwen3_moe", "quantization_config": GPTQ | {"dynamic": {"-:.*mtp.*": {}}}}
    write("model.safetensors", save({name: torch.zeros(1) for name in tensors}) if tensors else b"a pointer")
    assert (bits(write, config, "quantized_linear"), bits(write, config, "fused_experts")) == (layers, experts)


def test_an_fp8_cache_is_built_if_the_checkpoint_or_the_user_asks_for_one(write):
    def caches(config, *given):
        return dict(model(write, config, None, given).needs(70))["flash_attn_varlen_func"]["fp8_cache"]

    with_scheme = QWEN3_4B | {"quantization_config": groups(kv_cache_scheme=FP8)}
    assert [caches(QWEN3_4B), caches(with_scheme), caches(QWEN3_4B, "auto", "fp8")] == [[False], [True], [False, True]]
    with pytest.raises(jitcache.ArgumentError, match="no fp8_e5m2 KV cache"):
        caches(QWEN3_4B, "fp8_e5m2")


def test_the_shapes_are_those_of_one_rank_of_a_hybrid(write):
    from transformers import AutoConfig

    config = AutoConfig.for_model("qwen3_5_moe_text").to_dict() | {"quantization_config": GPTQ}
    products = [(2048, 4608), (2048, 2048), (2048, 6144), (2048, 512), (256, 2048)]
    assert set(model(write, config).shapes(70, tensor_parallel=2)) == {
        shapes.Attention("float16", 8, 1, 256),
        shapes.Experts("float16", 256, 8, 2048, 256, "4-bit", 128),
        *(shapes.Linear("float16", k, n, "4-bit", 128) for k, n in products),
        shapes.Linear("float16", 2048, 124160, "16-bit"),
    }


@pytest.mark.parametrize("given", [{}, {"hidden_size": 3072, "num_attention_heads": 12}])
def test_what_a_config_leaves_out_gets_transformers_defaults(write, given):
    from transformers import AutoConfig

    configs = [{"model_type": name, **given} for name in DECODERS]
    configs += [{"model_type": name, "text_config": {"vocab_size": 300_000, **given}} for name in WRAPPED]
    for config in configs:
        found, theirs = needs(write, config), AutoConfig.for_model(**config).get_text_config()
        fields = theirs.to_dict()
        head_size = fields.get("head_dim") or theirs.hidden_size // theirs.num_attention_heads
        sizes = [head_size, *{each["head_dim"] for each in fields.get("per_layer_config", {}).values()}]
        assert theirs.model_type == WRAPPED.get(config["model_type"], config["model_type"])
        assert found.get("flash_attn_varlen_func", {}).get("head_size") == (None if head_size % 8 else sizes), config
        assert models.ACTIVATIONS[getattr(theirs, "hidden_activation", None) or theirs.hidden_act] in found, config
        has_experts = any("experts" in name for name in fields)
        assert ("fused_experts" in found) == (has_experts and fields.get("enable_moe_block", True)), config
        assert found.get("gated_delta_rule", {}).get("key_size") == fields.get("linear_key_head_dim"), config


def test_for_another_model_it_builds_what_it_can_and_names_the_rest(write, caplog):
    config = QWEN3_4B | {"model_type": "new", "rms_norm_eps": 1e-6, "kv_lora_rank": 512, "n_routed_experts": 64}
    found = needs(write, config)
    assert {"rmsnorm", "silu_and_mul", "fused_experts"} < found.keys()
    assert "flash_attn_varlen_func" not in found
    assert "nothing is built for multi-head latent attention; whatever else a 'new' has" in caplog.text


def test_a_gpu_without_bfloat16_also_gets_float16(write):
    assert needs(write, QWEN3_4B, 70)["rmsnorm"]["dtype"] == ["float16", "bfloat16"]
    assert needs(write, QWEN3_4B | {"model_type": "glm4"}, 70)["rmsnorm"]["dtype"] == ["bfloat16"]


@pytest.mark.parametrize(("sm", "few_tokens"), [(61, False), (70, True), (75, None)])
def test_linear_is_built_only_where_the_servers_call_it(write, sm, few_tokens):
    assert needs(write, QWEN3_4B | {"torch_dtype": "float16"}, sm).get("linear", {}).get("few_tokens") == few_tokens


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_means_the_same(write, encoding):
    saved = json.dumps(QWEN3_4B | {"_name_or_path": "モデル"}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert dict(models.Model(str(write("saved.json", saved.encode(encoding)))).needs(89)) == needs(write, QWEN3_4B)
