"""vLLM's quantised linear layers on `quantized_linear`: their parameters, as checkpoints store them, and the call."""

from typing import Any, NamedTuple

import torch
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method

from jitcache.errors import UnsupportedDeviceError
from jitcache.ops.gemm import SCALE_BLOCK
from jitcache.ops.linear import quantized_linear
from jitcache.ops.weights import PACK_FACTOR, quantized_weight


class FourBit(NamedTuple):
    format: str
    group_size: int | None  # None or -1 for all of K
    act_order: bool = False
    has_zeros: bool = True


class Fp8(NamedTuple):
    scale_name: str
    scaled_by: str  # "tensor", "channel" or "block"
    has_input_scale: bool


class _Shard(NamedTuple):
    """This rank's part of a layer. vLLM's loaders cut each parameter along the dimensions that it names as K and N."""

    k: int
    widths: list[int]  # of the projections that are fused along N
    full_k: int
    dtype: Any
    weight_loader: Any

    def parameter(self, dims: str, *shape: int, dtype: Any = torch.int32, packed: str = "") -> Any:
        """`dims` has a letter for each dimension: k, n, or - for one that is not cut."""
        options = {
            name: dims.index(letter) for name, letter in (("input_dim", "k"), ("output_dim", "n")) if letter in dims
        }
        if packed:
            kind = parameter.PackedvLLMParameter if "k" in dims else parameter.PackedColumnParameter
            options |= {"packed_dim": dims.index(packed), "packed_factor": PACK_FACTOR}
        elif "n" in dims:
            kind = parameter.ModelWeightParameter if "k" in dims else parameter.ChannelQuantScaleParameter
        else:
            kind = parameter.RowvLLMParameter if "k" in dims else parameter.BasevLLMParameter
        return self.of_kind(kind, shape, dtype, **options)

    def of_kind(self, kind: Any, shape: tuple[int, ...], dtype: Any, **options: int) -> Any:
        return kind(data=torch.empty(shape, dtype=dtype), weight_loader=self.weight_loader, **options)


def _four_bit(layout: FourBit, shard: _Shard) -> dict[str, Any]:
    k, n, new = shard.k, sum(shard.widths), shard.parameter
    size = layout.group_size if (layout.group_size or 0) > 0 else shard.full_k
    assert size
    is_replicated = layout.act_order or size == shard.full_k  # any rank may need any group
    if not is_replicated and k % size:
        raise UnsupportedDeviceError(f"groups of {size} do not divide a rank's K of {k}. Use fewer ranks.")
    g, groups = ("-", shard.full_k // size) if is_replicated else ("k", k // size)
    if layout.format == "compressed-tensors":
        found = {
            "weight_packed": new("nk", n, k // PACK_FACTOR, packed="k"),
            "weight_scale": new(f"n{g}", n, groups, dtype=shard.dtype),
            "weight_shape": new("-", 2, dtype=torch.int64),
        }
        if layout.has_zeros:
            found["weight_zero_point"] = new(f"n{g}", n // PACK_FACTOR, groups, packed="n")
        return found | ({"weight_g_idx": new("k", k)} if layout.act_order else {})
    is_awq = layout.format == "awq"
    found = {
        "qweight": new("kn", k, n // PACK_FACTOR, packed="n") if is_awq else new("kn", k // PACK_FACTOR, n, packed="k"),
        "qzeros": new(f"{g}n", groups, n // PACK_FACTOR, packed="n"),
        "scales": new(f"{g}n", groups, n, dtype=shard.dtype),
    }
    return found | ({"g_idx": new("k", k)} if layout.act_order else {})


def _fp8(layout: Fp8, shard: _Shard) -> dict[str, Any]:
    k, n = shard.k, sum(shard.widths)
    found = {"weight": shard.parameter("nk", n, k, dtype=torch.float8_e4m3fn)}
    for_each_projection = parameter.PerTensorScaleParameter, (len(shard.widths),), torch.float32
    if layout.scaled_by == "block":
        if any(size % SCALE_BLOCK for size in (*shard.widths[:-1], k * (k != shard.full_k))):
            raise UnsupportedDeviceError(f"FP8 blocks of {SCALE_BLOCK} do not divide a shard of {k} x {shard.widths}.")
        blocks = -(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK)
        scale = shard.of_kind(parameter.BlockQuantScaleParameter, blocks, torch.float32, output_dim=0, input_dim=1)
    elif layout.scaled_by == "channel":
        scale = shard.parameter("n-", n, 1, dtype=torch.float32)
    else:
        scale = shard.of_kind(*for_each_projection)
        scale.data.fill_(torch.nan)
    found[layout.scale_name] = scale
    return found | ({"input_scale": shard.of_kind(*for_each_projection)} if layout.has_input_scale else {})


@register_weight_loader_v2_supported_method
class JitcacheLinearMethod(LinearMethodBase):
    def __init__(self, layout: FourBit | Fp8) -> None:
        self.layout = layout

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: Any,
        **extra_weight_attrs: Any,
    ) -> None:
        loader, layout = extra_weight_attrs["weight_loader"], self.layout
        shard = _Shard(input_size_per_partition, output_partition_sizes, input_size, params_dtype, loader)
        parameters = _fp8(layout, shard) if isinstance(layout, Fp8) else _four_bit(layout, shard)
        for name, each in parameters.items():
            layer.register_parameter(name, each)
        layer.weight_block_size = [SCALE_BLOCK] * 2 if isinstance(layout, Fp8) and layout.scaled_by == "block" else None
        self.names, self.widths = list(parameters), output_partition_sizes

    def process_weights_after_loading(self, layer: Any) -> None:
        # weight_shape is that of whichever whole projection was loaded last.
        tensors = {name: getattr(layer, name).data for name in self.names if name != "weight_shape"}
        layout = self.layout
        if isinstance(layout, Fp8) and layout.scaled_by == "tensor":
            scales = tensors[layout.scale_name]
            scales = scales.where(~scales.isnan(), scales[0])  # a checkpoint that stores them fused has one scale
            tensors[layout.scale_name] = scales.repeat_interleave(torch.tensor(self.widths, device=scales.device))
        if isinstance(layout, Fp8):
            layer.jitcache_weight = quantized_weight("fp8", **tensors)
        else:
            layer.jitcache_weight = quantized_weight(layout.format, layout.group_size or -1, **tensors)
        for name in self.names:
            delattr(layer, name)

    def apply(self, layer: Any, x: Any, bias: Any = None) -> Any:
        return quantized_linear(x, layer.jitcache_weight, bias)
