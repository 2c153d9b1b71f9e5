"""The methods through which vLLM and SGLang load and call a quantised layer. SGLang's loaders are a fork of vLLM's."""

from types import ModuleType
from typing import Any

import torch

from jitcache.compat.layers import linear
from jitcache.compat.layers.experts import Experts
from jitcache.compat.layers.quantization import FourBit, Fp8
from jitcache.ops.framework.operator import FIRST_SM
from jitcache.ops.gemm import SCALE_BLOCK
from jitcache.ops.linear_layers import quantized_linear
from jitcache.ops.weights import PACK_FACTOR


class FromPascal:
    """What a server asks of a quantisation's configuration before it accepts the GPU and the dtype."""

    @classmethod
    def get_min_capability(cls) -> int:
        return FIRST_SM

    def get_supported_act_dtypes(self) -> list[Any]:
        return [torch.float16, torch.bfloat16]


class LinearMethod:
    classes: ModuleType  # the server's module of parameter classes

    def __init__(self, layout: FourBit | Fp8) -> None:
        self.layout = layout

    def parameter(self, spec: linear.Parameter, weight_loader: Any) -> Any:
        """Wrap a tensor in the class that makes the server's loaders cut it along the right dimensions."""
        dims, classes = spec.dims, self.classes
        options = {name: dims.index(cut) for name, cut in (("input_dim", "k"), ("output_dim", "n")) if cut in dims}
        if spec.packed:
            kind = classes.PackedvLLMParameter if "k" in dims else classes.PackedColumnParameter
            options |= {"packed_dim": dims.index(spec.packed), "packed_factor": PACK_FACTOR}
        elif spec.is_blockwise:
            kind = classes.BlockQuantScaleParameter
        elif "n" in dims:
            kind = classes.ModelWeightParameter if "k" in dims else classes.ChannelQuantScaleParameter
        else:
            by_dims = {"k": classes.RowvLLMParameter, "p": classes.PerTensorScaleParameter}
            kind = by_dims.get(dims, classes.BasevLLMParameter)
        return kind(data=spec.allocate(), weight_loader=weight_loader, **options)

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
        self.shard = linear.Shard(
            self.layout, input_size_per_partition, output_partition_sizes, input_size, params_dtype
        )
        specs = self.shard.parameters()
        for name, spec in specs.items():
            layer.register_parameter(name, self.parameter(spec, extra_weight_attrs["weight_loader"]))
        layer.weight_block_size = [SCALE_BLOCK] * 2 if any(each.is_blockwise for each in specs.values()) else None

    def process_weights_after_loading(self, layer: Any) -> None:
        names = self.shard.parameters()
        layer.jitcache_weight = self.shard.weight({name: getattr(layer, name).data for name in names})
        device = getattr(layer, next(iter(names))).device
        for name in names:
            delattr(layer, name)
        layer.qweight = torch.nn.Parameter(torch.empty(0, device=device), False)  # LoRA learns the device from this

    def apply(self, layer: Any, x: Any, bias: Any = None) -> Any:
        return quantized_linear(x, layer.jitcache_weight, bias)


class ExpertsMethod:
    ours: Experts

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: Any,
        **extra_weight_attrs: Any,
    ) -> None:
        tensors = self.ours.allocate(num_experts, hidden_size, intermediate_size_per_partition, params_dtype)
        attributes = extra_weight_attrs | {"quant_method": self.ours.fp8 and self.ours.fp8.scaled_by}
        for name, tensor in tensors.items():
            layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
            vars(getattr(layer, name)).update(attributes)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.ours.prepare({name: each.data for name, each in layer.named_parameters(recurse=False)})
