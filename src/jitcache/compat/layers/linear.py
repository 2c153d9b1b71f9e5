"""A quantised linear layer: the parameters that a rank loads from a checkpoint, and the weight that they make."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from jitcache.compat.layers.quantization import FourBit, Fp8
from jitcache.errors import UnsupportedDeviceError
from jitcache.ops.framework.rows import ceil_div
from jitcache.ops.gemm import SCALE_BLOCK
from jitcache.ops.weights import PACK_FACTOR, QuantizedWeight, quantized_weight


class Parameter(NamedTuple):
    dims: str  # for each dimension: k or n if it is cut as that is, p for the fused projections, or - if it is whole
    shape: tuple[int, ...]
    dtype: Any = torch.int32
    packed: str = ""  # the dimension that has eight values to a word
    is_blockwise: bool = False  # it has one value for each block of the weight

    def allocate(self) -> Any:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        return tensor.fill_(torch.nan) if self.dims == "p" else tensor  # which tells the scales that were not loaded


class Shard(NamedTuple):
    """One rank's part of a layer."""

    layout: FourBit | Fp8
    k: int
    widths: list[int]  # of the projections that are fused along N
    full_k: int
    dtype: Any

    def parameters(self) -> dict[str, Parameter]:
        """Describe the tensors to load, by their names in the checkpoint."""
        return self._fp8(self.layout) if isinstance(self.layout, Fp8) else self._four_bit(self.layout)

    def weight(self, loaded: Mapping[str, Any]) -> QuantizedWeight:
        """Repack the loaded parameters for `quantized_linear`."""
        # weight_shape is that of whichever whole projection was loaded last.
        layout, tensors = self.layout, {name: each for name, each in loaded.items() if name != "weight_shape"}
        if isinstance(layout, FourBit):
            return quantized_weight(layout.format, layout.group_size or -1, **tensors)
        if layout.scaled_by == "tensor":
            scales = tensors[layout.scale_name]
            scales = scales.where(~scales.isnan(), scales[0])  # a checkpoint that stores them fused has one scale
            tensors[layout.scale_name] = scales.repeat_interleave(torch.tensor(self.widths, device=scales.device))
        return quantized_weight("fp8", **tensors)

    def _four_bit(self, layout: FourBit) -> dict[str, Parameter]:
        k, n = self.k, sum(self.widths)
        size = layout.group_size if layout.group_size and layout.group_size > 0 else self.full_k
        is_replicated = layout.act_order or size == self.full_k  # any rank may need any group
        if not is_replicated and k % size:
            raise UnsupportedDeviceError(f"groups of {size} do not divide a rank's K of {k}. Use fewer ranks.")
        g, groups = ("-", self.full_k // size) if is_replicated else ("k", k // size)
        if layout.format == "compressed-tensors":
            found = {
                "weight_packed": Parameter("nk", (n, k // PACK_FACTOR), packed="k"),
                "weight_scale": Parameter(f"n{g}", (n, groups), self.dtype),
                "weight_shape": Parameter("-", (2,), torch.int64),
            }
            if layout.has_zeros:
                found["weight_zero_point"] = Parameter(f"n{g}", (n // PACK_FACTOR, groups), packed="n")
            return found | ({"weight_g_idx": Parameter("k", (k,))} if layout.act_order else {})
        shape, packed = ((k, n // PACK_FACTOR), "n") if layout.format == "awq" else ((k // PACK_FACTOR, n), "k")
        found = {
            "qweight": Parameter("kn", shape, packed=packed),
            "qzeros": Parameter(f"{g}n", (groups, n // PACK_FACTOR), packed="n"),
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
