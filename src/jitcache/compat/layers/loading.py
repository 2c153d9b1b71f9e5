"""The methods through which vLLM and SGLang load and call a quantised layer. SGLang's loaders are a fork of vLLM's."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from jitcache.aot.quantization import Integer, Layout, refuse
from jitcache.compat.layers import linear
from jitcache.compat.layers.experts import Experts, IntegerExperts
from jitcache.ops import quantized_linear
from jitcache.ops.framework.operator import FIRST_SM
from jitcache.ops.gemm import SCALE_BLOCK
from jitcache.ops.weights import pack_factor

Reader = Callable[[str], Layout | None]  # from a projection's name in the checkpoint


def fused_layout(read: Reader, prefix: str, fused: Mapping[str, Sequence[str]]) -> Layout | None:
    """Read the layout of a linear layer, which may be several of the checkpoint's projections side by side."""
    parent, dot, name = prefix.rpartition(".")
    return _common(read, [f"{parent}{dot}{each}" for each in fused.get(name, [name])])


def expert_layouts(read: Reader, prefix: str) -> tuple[Layout | None, Layout | None]:
    """Read the layouts of the first expert's gate and up projections, and of its down projection."""
    return _common(read, [f"{prefix}.0.gate_proj", f"{prefix}.0.up_proj"]), read(f"{prefix}.0.down_proj")


def _common(read: Reader, names: Sequence[str]) -> Layout | None:
    layout, *others = map(read, names)
    if any(each != layout for each in others):
        refuse(f"{' and '.join(names)} with different quantisations, since the server multiplies by them as one")
    return layout


def _discard(layer: Any, names: Iterable[str]) -> None:
    """Give a layer empty parameters, into which nothing is loaded."""
    for name in names:
        layer.register_parameter(name, torch.nn.Parameter(torch.empty(0), requires_grad=False))
        getattr(layer, name).weight_loader = lambda *arguments, **keywords: True


class FromPascal:
    """What a server asks of a quantisation's configuration before it accepts the GPU and the dtype."""

    @classmethod
    def get_min_capability(cls) -> int:
        return FIRST_SM

    def get_supported_act_dtypes(self) -> list[Any]:
        return [torch.float16, torch.bfloat16]


class LinearMethod:
    classes: ModuleType  # the server's module of parameter classes

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def parameter(self, spec: linear.Parameter, weight_loader: Any) -> Any:
        """Wrap a tensor in the class that makes the server's loaders cut it along the right dimensions."""
        dims, classes = spec.dims, self.classes
        options = {name: dims.index(cut) for name, cut in (("input_dim", "k"), ("output_dim", "n")) if cut in dims}
        if spec.packed and isinstance(self.layout, Integer):
            kind = classes.PackedvLLMParameter if "k" in dims else classes.PackedColumnParameter
            options |= {"packed_dim": dims.index(spec.packed), "packed_factor": pack_factor(self.layout.bits)}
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
        _discard(layer, self.shard.unused())
        layer.weight_block_size = [SCALE_BLOCK] * 2 if any(each.is_blockwise for each in specs.values()) else None

    def process_weights_after_loading(self, layer: Any) -> None:
        names = self.shard.parameters()
        layer.jitcache_weight = self.shard.weight({name: getattr(layer, name).data for name in names})
        device = getattr(layer, next(iter(names))).device
        for name in (*names, *self.shard.unused()):
            delattr(layer, name)
        layer.qweight = torch.nn.Parameter(torch.empty(0, device=device), False)  # LoRA learns the device from this

    def apply(self, layer: Any, x: Any, bias: Any = None) -> Any:
        return quantized_linear(x, layer.jitcache_weight, bias)


class ExpertsMethod:
    ours: Experts | IntegerExperts

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: Any,
        **extra_weight_attrs: Any,
    ) -> None:
        ours = self.ours
        tensors = ours.allocate(num_experts, hidden_size, intermediate_size_per_partition, params_dtype)
        for name, tensor in tensors.items():
            if isinstance(ours, IntegerExperts):
                loader = _loader(ours, name, extra_weight_attrs["weight_loader"])
                own = {"weight_loader": loader, "is_transposed": ours.is_transposed(name)}
            else:
                own = {"quant_method": ours.fp8 and ours.fp8.scaled_by}
            layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
            vars(getattr(layer, name)).update(extra_weight_attrs | own)
        self._loaded = list(tensors)
        if isinstance(ours, IntegerExperts):
            _discard(layer, ours.unused())

    def process_weights_after_loading(self, layer: Any) -> None:
        self.ours.prepare({name: getattr(layer, name).data for name in self._loaded})
        if isinstance(self.ours, IntegerExperts):
            for name in (*self._loaded, *self.ours.unused()):
                delattr(layer, name)


def _loader(experts: IntegerExperts, name: str, theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Have the server cut a tensor as it cuts a plain weight. It would treat the others by their names."""

    @functools.wraps(theirs)
    def load(param: Any, loaded_weight: Any, weight_name: str, *rest: Any, **keywords: Any) -> Any:
        return theirs(param, experts.for_loader(name, loaded_weight), "weight", *rest, **keywords)

    return load
