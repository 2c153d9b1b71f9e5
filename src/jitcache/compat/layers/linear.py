"""A quantised linear layer: the parameters that a rank loads from a checkpoint, and the weight that they make."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from jitcache.aot.quantization import Fp8, Integer, Layout
from jitcache.errors import UnsupportedDeviceError
from jitcache.ops.framework.rows import ceil_div
from jitcache.ops.gemm import SCALE_BLOCK
from jitcache.ops.weights import QuantizedWeight, pack_factor, quantized_weight


class Parameter(NamedTuple):
    dims: str  # for each dimension: k or n if it is cut as that is, p for the fused projections, or - if it is whole
    shape: tuple[int, ...]
    dtype: Any = torch.int32
    packed: str = ""  # the dimension that has several values to a word
    is_blockwise: bool = False  # it has one value for each block of the weight

    def allocate(self) -> Any:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        return tensor.fill_(torch.nan) if self.dims == "p" else tensor  # which tells the scales that were not loaded


class Shard(NamedTuple):
    """One rank's part of a layer."""

    layout: Layout
    k: int
    widths: list[int]  # of the projections that are fused along N
    full_k: int
    dtype: Any

    def parameters(self) -> dict[str, Parameter]:
        """Describe the tensors to load, by their names in the checkpoint."""
        return self._fp8(self.layout) if isinstance(self.layout, Fp8) else self._integer(self.layout)

    def unused(self) -> list[str]:
        """Name the other tensors that a checkpoint may hold. Most models insist on a place for each."""
        if not isinstance(self.layout, Integer) or self.layout.format == "awq":
            return []
        if self.layout.format == "compressed-tensors":
            return ["weight_shape"]
        return [] if self.layout.act_order else ["g_idx"]

    def weight(self, loaded: Mapping[str, Any]) -> QuantizedWeight:
        """Repack the loaded parameters for `quantized_linear`."""
        layout, tensors = self.layout, dict(loaded)
        if isinstance(layout, Integer):
            return quantized_weight(layout.format, layout.group_size, layout.bits, **tensors)
        if layout.scaled_by == "tensor":
            scales = tensors[layout.scale_name]
            scales = scales.where(~scales.isnan(), scales[0])  # a checkpoint that stores them fused has one scale
            tensors[layout.scale_name] = scales.repeat_interleave(torch.tensor(self.widths, device=scales.device))
        return quantized_weight("fp8", **tensors)

    def _integer(self, layout: Integer) -> dict[str, Parameter]:
        k, n, per_word = self.k, sum(self.widths), pack_factor(layout.bits)
        size = layout.group_size if layout.group_size > 0 else self.full_k
        is_replicated = layout.act_order or size >= self.full_k  # any rank may need any group
        if not is_replicated and k % size and k != self.full_k:
            raise UnsupportedDeviceError(f"groups of {size} do not divide a rank's K of {k}. Use fewer ranks.")
        g, groups = ("-", ceil_div(self.full_k, size)) if is_replicated else ("k", ceil_div(k, size))
        if layout.format == "compressed-tensors":
            found = {
                "weight_packed": Parameter("nk", (n, k // per_word), packed="k"),
                "weight_scale": Parameter(f"n{g}", (n, groups), self.dtype),
            }
            if layout.has_zeros:
                found["weight_zero_point"] = Parameter(f"n{g}", (n // per_word, groups), packed="n")
            return found | ({"weight_g_idx": Parameter("k", (k,))} if layout.act_order else {})
        shape, packed = ((k, n // per_word), "n") if layout.format == "awq" else ((k // per_word, n), "k")
        found = {
            "qweight": Parameter("kn", shape, packed=packed),
            "qzeros": Parameter(f"{g}n", (groups, n // per_word), packed="n"),
            "scales": Parameter(f"{g}n", (groups, n), self.dtype),
        }
        return found | ({"g_idx": Parameter("k", (k,))} if layout.act_order else {})

    def _fp8(self, layout: Fp8) -> dict[str, Parameter]:
        k, n = self.k, sum(self.widths)
        cuts = (*self.widths[:-1], k * (k != self.full_k))
        if layout.scaled_by == "block" and any(size % SCALE_BLOCK for size in cuts):
            raise UnsupportedDeviceError(f"FP8 blocks of {SCALE_BLOCK} do not divide a shard of {k} x {self.widths}.")
        scales = {
            "tensor": Parameter("p", (len(self.widths),), torch.float32),
            "channel": Parameter("n-", (n, 1), torch.float32),
            "block": Parameter(
                "nk", (ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)), torch.float32, is_blockwise=True
            ),
        }
        found = {"weight": Parameter("nk", (n, k), torch.float8_e4m3fn), layout.scale_name: scales[layout.scaled_by]}
        return found | ({"input_scale": scales["tensor"]} if layout.has_input_scale else {})
