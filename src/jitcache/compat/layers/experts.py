"""A layer of experts: the parameters that a rank loads, and the call.

The experts are gated SiLUs. Parameters named `w13` hold the gate and then the up projection, and `w2` the down one.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from jitcache.aot.quantization import GROUP_MULTIPLE, Fp8, Integer, Layout, refuse
from jitcache.compat.layers.linear import Parameter, Shard
from jitcache.errors import UnsupportedDeviceError
from jitcache.ops.experts import fused_experts
from jitcache.ops.framework.rows import ceil_div
from jitcache.ops.gemm import SCALE_BLOCK
from jitcache.ops.weights import QuantizedWeight


def experts_for(first: Layout | None, second: Layout | None, ranks: int) -> "Experts | IntegerExperts":
    """Choose by the layouts of `w13` and `w2`. Each expert is cut among some tensor-parallel `ranks`."""
    if isinstance(first, Integer) and isinstance(second, Integer):
        return IntegerExperts(first, second, ranks)
    if isinstance(first, Integer) or first != second:
        refuse("experts whose projections mix integer, FP8 or 16-bit weights")
    return Experts(first)


class Experts:
    """Experts in 16 bits or in FP8, which are used as they were loaded."""

    def __init__(self, fp8: Fp8 | None) -> None:
        self.fp8 = fp8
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

    def apply(self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, expert_map: Any = None) -> Any:
        w13, w2 = layer.w13_weight.data, layer.w2_weight.data
        return fused_experts(x, w13, w2, topk_weights, topk_ids, expert_map=expert_map, **self._scales)


class IntegerExperts:
    """Experts in 4 or 8 bits. Each has the parameters of a linear layer, and they are repacked once loaded.

    A server's loader can only cut a matrix into equal parts for the ranks, so `for_loader` gives each tensor a form
    that it is right to cut so.
    """

    def __init__(self, first: Integer, second: Integer, ranks: int) -> None:
        self._layouts, self._ranks = {"w13": first, "w2": second}, ranks
        self._weights: list[QuantizedWeight] = []

    def allocate(self, count: int, hidden: int, middle: int, dtype: Any) -> dict[str, Any]:
        """Make the empty tensors of one rank's experts."""
        first, second = self._layouts.values()
        if self._ranks > 1 and middle % GROUP_MULTIPLE:
            raise UnsupportedDeviceError(f"a rank's experts of {middle} are no multiple of {GROUP_MULTIPLE}.")
        whole = middle * self._ranks
        self._group_size = min(second.group_size, whole) if second.group_size > 0 else whole
        # A group that straddles two ranks becomes several smaller ones with the same scale.
        is_cut = self._ranks > 1 and not second.act_order
        own = second._replace(group_size=math.gcd(self._group_size, middle)) if is_cut else second
        self._shards = {
            "w13": Shard(first, hidden, [middle, middle], hidden, dtype),
            "w2": Shard(own, middle, [hidden], whole, dtype),
        }
        self._stored = _by_name(
            {"w13": Shard(first, hidden, [whole], hidden, dtype), "w2": Shard(second, whole, [hidden], whole, dtype)}
        )
        self._specs = _by_name(self._shards)
        for name in self._specs.keys() & {"w13_g_idx", "w13_weight_g_idx", "w2_g_idx", "w2_weight_g_idx"}:
            self._specs[name] = Parameter("nk", (2 if name.startswith("w13") else 1, *self._specs[name].shape))
        return {name: torch.empty(count, *spec.shape, dtype=spec.dtype) for name, spec in self._specs.items()}

    def unused(self) -> list[str]:
        return [f"{prefix}_{name}" for prefix, shard in self._shards.items() for name in shard.unused()]

    def is_transposed(self, name: str) -> bool:
        """Whether a parameter has its output channels last."""
        return self._specs[name].dims.endswith("n")

    def for_loader(self, name: str, tensor: Any) -> Any:
        """Check one projection's tensor from the checkpoint, and put it in the form that the server's loader cuts."""
        own, shape = self._specs[name], self._stored[name].shape
        if tensor.shape[-len(shape) :] != shape:  # the loaders would pad a smaller one
            found = f"the checkpoint's tensor for an expert's {name} is {tuple(tensor.shape)}"
            raise UnsupportedDeviceError(f"{found}, where its quantisation settings make it {shape}.")
        if len(shape) == 1:  # each rank needs all of a gate's g_idx, and its own part of a down projection's
            rows = self._ranks if name.startswith("w13") else 1
            return tensor.unsqueeze(-2).expand(*tensor.shape[:-1], rows, -1)
        if name.startswith("w13") or name.endswith(("qweight", "packed")) or self._ranks == 1:
            return tensor
        along_k = -2 if self.is_transposed(name) else -1
        if self._layouts["w2"].act_order:  # any rank may need any group
            return torch.cat([tensor] * self._ranks, along_k)
        groups = own.shape[along_k] * self._ranks
        size = self._shards["w2"].full_k // groups
        return tensor.repeat_interleave(self._group_size // size, along_k).narrow(along_k, 0, groups)

    def prepare(self, loaded: Mapping[str, Any]) -> None:
        """Repack the loaded parameters, which are not needed afterwards."""
        self._weights = []
        for prefix, shard in self._shards.items():
            tensors = {name: loaded[f"{prefix}_{name}"] for name in shard.parameters()}
            for name in tensors.keys() & {"g_idx", "weight_g_idx"}:
                if not torch.equal(tensors[name][:, 0], tensors[name][:, -1]):
                    refuse("an expert whose gate and up projections have different act-orders")
                tensors[name] = tensors[name][:, 0].contiguous()
            self._weights.append(shard.weight(tensors))

    def apply(self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, expert_map: Any = None) -> Any:
        w13, w2 = self._weights
        return fused_experts(x, w13, w2, topk_weights, topk_ids, expert_map=expert_map)


def _by_name(shards: Mapping[str, Shard]) -> dict[str, Parameter]:
    return {f"{prefix}_{name}": spec for prefix, each in shards.items() for name, spec in each.parameters().items()}
