"""Read a checkpoint's quantisation settings into the layouts of its weights, or refuse them.

The servers read them for one layer at a time, and `warmup --model` for all the layers at once.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from jitcache.errors import UnsupportedDeviceError
from jitcache.ops.gemm import SCALE_BLOCK

Fields = Mapping[str, Any]

FP8_CACHES = ("fp8", "fp8_e4m3")  # as the servers' --kv-cache-dtype spells it
GROUP_MULTIPLE = 16

_KNOWN_AS = {"modelopt_fp4": "NVFP4", "mxfp4": "MXFP4", "gpt_oss_mxfp4": "MXFP4", "gguf": "GGUF"}
_AUTO_ROUND = ("auto-round", "auto_round", "inc")
_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "dynamic", "extra_config")


class Integer(NamedTuple):
    format: str
    group_size: int  # -1 for all of K
    bits: int = 4
    act_order: bool = False
    has_zeros: bool = True


class Fp8(NamedTuple):
    scale_name: str
    scaled_by: str  # "tensor", "channel" or "block"
    has_input_scale: bool


Layout = Integer | Fp8


class Checkpoint(NamedTuple):
    """The quantisation of a whole model."""

    layouts: Sequence[Layout] = ()
    refusals: Sequence[str] = ()
    has_exclusions: bool = False  # it may leave some layers in 16 bits
    has_fp8_cache: bool = False


def refuse(what: str) -> NoReturn:
    raise UnsupportedDeviceError(
        f"jitcache cannot serve {what}. It has 4-bit and 8-bit integer weights, in GPTQ, AWQ, AutoRound and "
        "compressed-tensors checkpoints, and FP8 weights."
    )


def refuse_method(method: str) -> NoReturn:
    refuse(f"the quantisation {method}" + (f" ({_KNOWN_AS[method]})" if method in _KNOWN_AS else ""))


def read_checkpoint(config: Fields) -> Checkpoint:
    """Read every layout that a `quantization_config` can give to a layer."""
    layouts, refusals = [], []
    for read in _readers(config):
        try:
            layouts.append(read())
        except UnsupportedDeviceError as refusal:
            refusals.append(str(refusal))
    cache = config.get("kv_cache_scheme") or {}
    has_fp8_cache = (cache.get("type"), cache.get("num_bits"), cache.get("strategy")) == ("float", 8, "tensor")
    if cache and not has_fp8_cache:
        refusals.append("jitcache cannot serve its KV cache's scheme. It has FP8, with one scale for each tensor.")
    return Checkpoint(
        list(dict.fromkeys(layouts)), list(dict.fromkeys(refusals)), any(map(config.get, _EXCLUSIONS)), has_fp8_cache
    )


def _readers(config: Fields) -> Iterator[Callable[[], Layout]]:
    method = _method(config)
    if method == "gptq":
        for overrides in ({}, *dynamic_rules(config).values()):
            yield functools.partial(read_gptq, {**config, **overrides})
    elif method == "awq":
        yield functools.partial(read_awq, config)
    elif method in _AUTO_ROUND:
        for overrides in ({}, *(config.get("extra_config") or {}).values()):
            if (fields := {**config, **overrides}).get("bits") not in (16, 32):
                yield functools.partial(read_auto_round, fields)
    elif method == "fp8":
        yield functools.partial(read_fp8, config.get("weight_block_size"), config.get("activation_scheme"))
    elif method == "compressed-tensors":
        yield from (functools.partial(refuse, each) for each in compressed_tensors_extras(config))
        for group in (config.get("config_groups") or {}).values():
            if group.get("weights"):
                yield functools.partial(
                    read_compressed_tensors, {**group, "format": group.get("format") or config.get("format")}
                )
    else:
        yield functools.partial(refuse_method, method)


def _method(config: Fields) -> str:
    """A file beside config.json need not name its method, and ModelOpt's names an algorithm as well."""
    if algorithm := (config.get("quantization") or config).get("quant_algo"):
        return f"modelopt ({algorithm})"
    if method := config.get("quant_method"):
        return str(method).lower().replace("compressed_tensors", "compressed-tensors").removesuffix("_marlin")
    by_field = {"config_groups": "compressed-tensors", "zero_point": "awq", "w_bit": "awq", "bits": "gptq"}
    return next((name for field, name in by_field.items() if field in config), "of no name")


def dynamic_rules(config: Fields) -> dict[str, Fields]:
    """GPTQ's overrides, by the pattern of the layers that get them. The servers apply the rules that exclude layers."""
    rules = (config.get("dynamic") or {}).items()
    return {pattern.removeprefix("+:"): overrides for pattern, overrides in rules if not pattern.startswith("-:")}


def read_gptq(config: Fields, *names: str) -> Integer:
    """Read the settings of the layer that goes by any of these names."""
    for pattern, overrides in dynamic_rules(config).items():
        if any(re.match(pattern, name) for name in names):
            config = {**config, **overrides}
            break
    if (format := config.get("checkpoint_format") or config.get("format") or "gptq") not in ("gptq", "gptq_v2"):
        refuse(f"the GPTQ checkpoint format {format!r}")
    layout = _integer("GPTQ", format, config.get("bits"), config.get("group_size"))
    return layout._replace(act_order=bool(config.get("desc_act")) and layout.group_size > 0)


def read_awq(config: Fields) -> Integer:
    if (version := str(config.get("version") or config.get("format") or "gemm").lower()) != "gemm":
        refuse(f"AWQ's {version} layout")
    bits, group_size = config.get("w_bit", config.get("bits")), config.get("q_group_size", config.get("group_size"))
    return _integer("AWQ", "awq", bits, group_size)


def read_auto_round(fields: Fields) -> Layout:
    """Read one layer's settings. AutoRound packs its weights as GPTQ, AWQ or FP8 checkpoints do."""
    kind, bits, group_size = fields.get("data_type", "int"), fields.get("bits"), fields.get("group_size")
    if bits == 8 and isinstance(group_size, list | tuple):
        return read_fp8(group_size, "dynamic")
    packing = fields.get("packing_format") or "auto_round:auto_gptq"
    if kind != "int" or packing not in ("auto_round:auto_gptq", "auto_round:auto_awq"):
        refuse(f"AutoRound's {bits}-bit {kind} weights, packed as {packing}")
    format = packing.rpartition("_")[2]
    return _integer(f"AutoRound {format.upper()}", format, bits, group_size)


def read_fp8(block_size: Sequence[int] | None, activation_scheme: str | None) -> Fp8:
    _check_blocks(block_size)
    if block_size:
        return Fp8("weight_scale_inv", "block", False)
    return Fp8("weight_scale", "tensor", activation_scheme == "static")


def compressed_tensors_extras(config: Fields) -> list[str]:
    """Name what a checkpoint does to its weights besides quantising them."""
    is_sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    extras = {"transforms": config.get("transform_config"), "sparsity": is_sparse}
    return [f"compressed-tensors' {name}" for name, is_used in extras.items() if is_used]


def read_compressed_tensors(scheme: Fields) -> Layout:
    """Read a group of `config_groups`. The servers have parsed its `QuantizationArgs`, which `dict` undoes."""
    weights, inputs = dict(scheme["weights"]), dict(scheme.get("input_activations") or {})
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy") or "tensor"
    if (kind, bits) == ("float", 8) and strategy in ("tensor", "channel", "block"):
        _check_blocks(weights.get("block_structure"))
        return Fp8("weight_scale", strategy, bool(inputs and not inputs.get("dynamic")))
    if kind == "float":
        name = "NV" if strategy == "tensor_group" else "MX"
        refuse(f"compressed-tensors' {name}FP{bits} weights")
    if inputs:
        refuse(f"compressed-tensors' W{bits}A{inputs.get('num_bits', 8)} scheme, whose activations are quantised")
    if (format := scheme.get("format") or "pack-quantized") != "pack-quantized":
        refuse(f"compressed-tensors' format {format!r}")
    layout = _integer("compressed-tensors", "compressed-tensors", bits, weights.get("group_size"))
    act_order = weights.get("actorder") in ("group", "dynamic", True)
    return layout._replace(act_order=act_order, has_zeros=not weights.get("symmetric", True))


def _integer(title: str, format: str, bits: Any, group_size: Any) -> Integer:
    if bits not in ((4,) if format == "awq" else (4, 8)):
        refuse(f"{bits}-bit {title}")
    if group_size in (None, -1):
        return Integer(format, -1, bits)
    if not isinstance(group_size, int) or group_size <= 0 or group_size % GROUP_MULTIPLE:
        refuse(f"groups of {group_size!r}, which is not a multiple of {GROUP_MULTIPLE}")
    return Integer(format, group_size, bits)


def _check_blocks(size: Sequence[int] | None) -> None:
    if size and list(size) != [SCALE_BLOCK] * 2:
        refuse(f"FP8 blocks of {size}")
