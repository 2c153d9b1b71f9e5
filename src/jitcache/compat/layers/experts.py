"""A layer of experts, in 16 bits or in FP8: the parameters that a rank loads, and the call."""

from collections.abc import Mapping
from typing import Any

import torch

from jitcache.compat.layers.quantization import FourBit, Fp8, refuse
from jitcache.errors import UnsupportedDeviceError
from jitcache.ops.experts import fused_experts
from jitcache.ops.framework.rows import ceil_div
from jitcache.ops.gemm import SCALE_BLOCK


class Experts:
    """Gated SiLU experts. Parameters named `w13` hold the gate and then the up projection, and `w2` the down one."""

    def __init__(self, layout: FourBit | Fp8 | None) -> None:
        if isinstance(layout, FourBit):
            refuse("4-bit experts")
        self.fp8 = layout
        self._scales: dict[str, Any] = {}

    def allocate(self, count: int, hidden: int, middle: int, dtype: Any) -> dict[str, Any]:
        """Make the empty tensors of one rank's experts."""
        fp8, tensors = self.fp8, {}
        if fp8 and fp8.scaled_by == "block" and middle % SCALE_BLOCK:
            raise UnsupportedDeviceError(f"FP8 blocks of {SCALE_BLOCK} do not divide a rank's experts of {middle}.")
        for name, n, k in (("w13", 2 * middle, hidden), ("w2", hidden, middle)):
            tensors[f"{name}_weight"] = torch.empty(count, n, k, dtype=torch.float8_e4m3fn if fp8 else dtype)
            if fp8:
                blocks = ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)
                shape = {"tensor": (2,) if name == "w13" else (), "channel": (n, 1), "block": blocks}[fp8.scaled_by]
                tensors[f"{name}_{fp8.scale_name}"] = torch.empty(count, *shape, dtype=torch.float32)
            if fp8 and fp8.has_input_scale:
                tensors[f"{name}_input_scale"] = torch.empty(count, dtype=torch.float32)
        return tensors

    def prepare(self, loaded: Mapping[str, Any]) -> None:
        """Bring the loaded scales into the form that `fused_experts` takes."""
        if not (fp8 := self.fp8):
            return
        first, second = (loaded[f"{name}_{fp8.scale_name}"] for name in ("w13", "w2"))
        if fp8.scaled_by == "tensor":  # the gate and the up projection each keep their own
            first = first.repeat_interleave(loaded["w2_weight"].shape[2], 1)
        self._scales = {"w1_scale": first, "w2_scale": second}
        if fp8.scaled_by == "block":
            self._scales["block_shape"] = [SCALE_BLOCK] * 2
        if fp8.has_input_scale:
            self._scales |= {"a1_scale": loaded["w13_input_scale"].max(), "a2_scale": loaded["w2_input_scale"].max()}

    def apply(self, x: Any, w13: Any, w2: Any, topk_weights: Any, topk_ids: Any, expert_map: Any = None) -> Any:
        return fused_experts(x, w13, w2, topk_weights, topk_ids, expert_map=expert_map, **self._scales)
