"""`patch`: put a Transformers model's norms, activation and attention on the built-in operators."""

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

    transformers_attention.install(model)
    for module in model.modules():  # type: ignore[attr-defined]
        kind = type(module).__name__
        if forward := _normalise if kind.endswith("RMSNorm") else _feed_forward if kind.endswith("MLP") else None:
            # Accelerate's hooks wrap `forward`, and keep the real one under this name.
            setattr(
                module,
                "_old_forward" if hasattr(module, "_old_forward") else "forward",
                types.MethodType(forward, module),
            )
    return model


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


def _normalise(self: Any, hidden_states: Any) -> Any:
    return ops.rmsnorm(hidden_states, self.weight, self.variance_epsilon)


def _feed_forward(self: Any, x: Any) -> Any:
    import torch

    # The projections stay modules of their own, so that adapters and quantised weights keep working.
    both = torch.cat([self.gate_proj(x), self.up_proj(x)], dim=-1)
    return self.down_proj(getattr(ops, ACTIVATIONS[self.config.hidden_act])(both))
