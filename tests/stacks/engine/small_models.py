"""Small random models, saved as checkpoints are, each with the float32 model that it stands for."""

import json
import sys

import torch
import transformers
from safetensors.torch import load_file, save_file
from support import checkpoints

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "eos_token_id": None,
    "bos_token_id": None,
}
_OWN_SIZES = {
    "mixtral": {"num_local_experts": 4},
    "glm4_moe": {
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 0,
    },
    "hrm_text": {"H_cycles": 1, "L_cycles": 1, "num_hidden_layers": 1, "num_key_value_heads": 2, "pad_token_id": None},
}
_GROUP = 64
_INPUT_SCALE = torch.tensor(0.1)
_CACHE_SCALES = {"k_scale": 0.037, "v_scale": 0.021}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": _GROUP}
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}


def _compressed(format, **scheme):
    groups = {"group_0": {"targets": ["Linear"], **scheme}}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
        "ignore": ["lm_head", "re:.*gate$"],
    }


def _act_order(weights):
    g_idx = torch.randperm(len(weights), generator=torch.Generator().manual_seed(0)) // _GROUP
    return checkpoints.integer("gptq", weights, _GROUP, g_idx.int())


def _symmetric(weights, bits=4):
    """Each zero point is the middle level, which GPTQ stores less one."""
    most = 2 ** (bits - 1) - 1
    scales = (weights.unflatten(0, (-1, _GROUP)).abs().amax(1) / most).half()
    spread = scales.double().repeat_interleave(_GROUP, 0)
    levels, zeros = (weights / spread).round(), torch.full(scales.shape, most)
    tensors = {
        "qweight": checkpoints.pack(levels + most + 1, 0, bits=bits),
        "qzeros": checkpoints.pack(zeros, 1, bits=bits),
        "scales": scales,
        "g_idx": torch.arange(len(weights), dtype=torch.int32) // _GROUP,
    }
    return tensors, levels * spread


def _packed(weights, group_size=_GROUP, bits=4):
    tensors, matrix = checkpoints.integer("compressed-tensors", weights, group_size, bits=bits)
    return tensors | {"weight_shape": torch.tensor(weights.T.shape)}, matrix


def _rounding(format, group_size=_GROUP, bits=4):
    return lambda weights: checkpoints.integer(format, weights, group_size, bits=bits)


def _static_fp8(weights):
    tensors, matrix = checkpoints.fp8(weights, "tensor")
    return tensors | {"input_scale": _INPUT_SCALE.clone()}, matrix


_SYMMETRIC = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "desc_act": False, "sym": True}
_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": _GROUP, "sym": False}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "zero_point": True, "version": "gemm"}

QUANTISATIONS = {
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "desc_act": True, "sym": False}, _act_order),
    "symmetric gptq": (_SYMMETRIC, _symmetric),
    "gptq but for mtp": (_SYMMETRIC | {"dynamic": {"-:.*mtp.*": {}}}, _symmetric),
    "gptq 8": (_SYMMETRIC | {"bits": 8}, lambda weights: _symmetric(weights, 8)),
    "awq": (_AWQ, _rounding("awq")),
    "compressed-tensors": (_compressed("pack-quantized", weights=_INT4), _packed),
    "auto-round": (_AUTO_ROUND, _rounding("gptq")),
    "gptq in groups of 16": (_SYMMETRIC | {"group_size": 16, "sym": False}, _rounding("gptq", 16)),
    "awq but for gates": (
        _AWQ | {"modules_to_not_convert": ["in_proj_ba", "mlp.gate", "shared_expert_gate"]},
        _rounding("awq"),
    ),
    "awq in groups of 128": (_AWQ | {"group_size": 128}, _rounding("awq", 128)),
    "compressed-tensors 8": (
        _compressed("pack-quantized", weights=_INT4 | {"num_bits": 8, "group_size": 32}),
        lambda weights: _packed(weights, 32, 8),
    ),
    # In these, a layer is quantised in the way of the first pattern that its name contains.
    "gptq with overrides": (
        _SYMMETRIC
        | {"dynamic": {r"-:.*\.o_proj": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": 32, "sym": False}}},
        {"o_proj": None, "down_proj": _rounding("gptq", 32, 8), "": _symmetric},
    ),
    "auto-round with overrides": (
        _AUTO_ROUND | {"extra_config": {r".*self_attn.*": {"bits": 8}, r".*mlp\.gate$": {"bits": 16}}},
        {"self_attn": _rounding("gptq", bits=8), "": _rounding("gptq")},
    ),
    "fp8 cache scales": (
        _compressed("pack-quantized", weights=_INT4) | {"kv_cache_scheme": _FLOAT8 | {"strategy": "tensor"}},
        _packed,
    ),
    # These have only their settings, which is enough to be refused.
    "gptq 3": (_SYMMETRIC | {"bits": 3}, None),
    "awq gemv": (_AWQ | {"version": "gemv"}, None),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}, None),
    "mxfp4": ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}, None),
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, _static_fp8),
    "fp8 blocks": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        lambda weights: checkpoints.fp8(weights, "block"),
    ),
    "fp8 channels": (
        _compressed(
            "float-quantized",
            weights=_FLOAT8 | {"strategy": "channel"},
            input_activations=_FLOAT8 | {"strategy": "token", "dynamic": True},
        ),
        lambda weights: checkpoints.fp8(weights, "channel"),
    ),
}


def save(folder, family, quantisation=None, noise=0.0, **sizes):
    """A size of `...` is left at the family's default. `noise` is added to norms and biases, which start uniform."""
    torch.manual_seed(0)
    sizes = {name: each for name, each in (SIZES | _OWN_SIZES.get(family, {}) | sizes).items() if each is not ...}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # zeros would hide a router that ignores it
            buffer.normal_(std=0.2)
    for weight in (each for each in model.parameters() if noise and each.ndim == 1):
        weight.data += noise * torch.randn_like(weight)
    model.save_pretrained(folder)
    if not quantisation:
        return _load(folder)
    settings, ways = QUANTISATIONS[quantisation]
    plain, stored = load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        quantise = next(way for part, way in ways.items() if part in name) if isinstance(ways, dict) else ways
        if quantise and ".layers." in name and weight.ndim == 2 and len(weight) >= _GROUP:
            tensors, matrix = quantise(weight.T.half())
            stored |= {name.removesuffix("weight") + part: each.contiguous() for part, each in tensors.items()}
            plain[name] = matrix.T.float().contiguous()
        else:
            stored[name] = weight
    save_file(plain, folder / "model.safetensors")
    twin = _load(folder)
    if "kv_cache_scheme" in settings:
        round_cache(twin, *_CACHE_SCALES.values())
        for layer in range(config.num_hidden_layers):
            stored |= {
                f"model.layers.{layer}.self_attn.{name}": torch.tensor([each]) for name, each in _CACHE_SCALES.items()
            }
    (folder / "model.safetensors").unlink()  # the twin may have mapped it
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings, "dtype": "float16"}))
    return twin


def add_mtp(folder):
    """Give a Qwen3.5 a random head for multi-token prediction, in 16 bits as its quantised checkpoints have it."""
    config = json.loads((folder / "config.json").read_text())
    plain = transformers.AutoConfig.for_model(
        **{name: config[name] for name in config.keys() - {"quantization_config"}}
    )
    transformers.AutoModelForCausalLM.from_config(plain, dtype=torch.float16).save_pretrained(folder / "draft")
    draft, width = load_file(folder / "draft/model.safetensors"), config["hidden_size"]
    head = {f"layers.0.{name.partition('layers.1.')[2]}": each for name, each in draft.items() if "layers.1." in name}
    head |= {f"{name}.weight": torch.zeros(width) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head["fc.weight"] = 0.05 * torch.randn(width, 2 * width)
    tensors = load_file(folder / "model.safetensors") | {f"mtp.{name}": each.half() for name, each in head.items()}
    save_file(tensors, folder / "draft/whole")
    (folder / "draft/whole").rename(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))


def round_cache(twin, key_scale=1.0, value_scale=1.0):
    """Have a model attend to keys and values that are rounded to FP8."""
    eager = sys.modules[type(twin).__module__].eager_attention_forward

    def attend(module, query, key, value, *rest, **keywords):
        key, value = (
            (each / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for each, scale in ((key, key_scale), (value, value_scale))
        )
        return eager(module, query, key, value, *rest, **keywords)

    transformers.AttentionInterface.register("fp8_cache", attend)
    transformers.AttentionMaskInterface.register("fp8_cache", transformers.masking_utils.eager_mask)
    twin.set_attn_implementation("fp8_cache")


def save_lora(folder, twin, targets=("q_proj", "down_proj"), rank=8):
    """Save a random adapter, and merge it into `twin`."""
    folder.mkdir()
    tensors = {}
    for name, layer in twin.named_modules():
        if name.endswith(targets):
            a, b = (
                0.1 * torch.randn(shape).half() for shape in ((rank, layer.in_features), (layer.out_features, rank))
            )
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            layer.weight.data = layer.weight.data + b.float() @ a.float()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"r": rank, "lora_alpha": rank, "target_modules": list(targets), "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def _load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", attn_implementation="eager"
    ).eval()
