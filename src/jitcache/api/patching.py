"""`patch`: put a Transformers model's norms, activation and attention on the built-in operators."""

import functools
import importlib
import types
from typing import Any, TypeVar

from jitcache import ops
from jitcache.api.models import ACTIVATIONS
from jitcache.errors import ArgumentError

Model = TypeVar("Model")

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def patch(model: Model) -> Model:
    """Change a Llama, Mistral or Qwen model in place, for inference, and return it. Its weights are untouched."""
    _check(model)
    from jitcache.api import transformers_attention

    model.set_attn_implementation(transformers_attention.NAME)  # type: ignore[attr-defined]
    for module in model.modules():  # type: ignore[attr-defined]
        if type(module).__name__.endswith(("RMSNorm", "MLP")) and not isinstance(module, _Patched):
            module.__class__ = _patched_class(module.__class__)
            if hasattr(module, "_old_forward"):  # Accelerate's hooks wrap `forward`, and keep the real one here
                module._old_forward = types.MethodType(type(module).forward, module)
    return model


class _Patched:
    """The class is what changes, and not the instance, so that copies and replicas use their own weights."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _new_patched, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _patched_class(original: type) -> type:
    ours = _RMSNorm if original.__name__.endswith("RMSNorm") else _MLP
    return type(original.__name__, (ours, original), {})


def _new_patched(original: type) -> object:
    """Pickles name this function. It may be the first that a process hears of jitcache."""
    importlib.import_module("jitcache.api.transformers_attention")
    return object.__new__(_patched_class(original))


def _check(model: Any) -> None:
    family = getattr(getattr(model, "config", None), "model_type", None)
    if family not in FAMILIES:
        what = f"a {family!r} model" if family else f"a {type(model).__name__}"
        raise ArgumentError(f"patch takes a Transformers model of the type {', '.join(FAMILIES)}; not {what}.")
    if model.config.hidden_act not in ACTIVATIONS:
        raise ArgumentError(f"patch has no operator for the activation {model.config.hidden_act!r}.")
    if model.dtype.itemsize != 2:
        raise ArgumentError(
            f"attention needs 16 bits, and this model is {model.dtype}. Load it with dtype=torch.float16."
        )


class _RMSNorm(_Patched):
    def forward(self: Any, hidden_states: Any) -> Any:
        return ops.rmsnorm(hidden_states, self.weight, self.variance_epsilon)


class _MLP(_Patched):
    def forward(self: Any, x: Any) -> Any:
        import torch

        # The projections stay modules of their own, so that adapters and quantised weights keep working.
        both = torch.cat([self.gate_proj(x), self.up_proj(x)], dim=-1)
        return self.down_proj(getattr(ops, ACTIVATIONS[self.config.hidden_act])(both))
