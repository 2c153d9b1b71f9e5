"""jitcache inside other libraries. Each module imports its library, so the public functions here import it late."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jitcache.errors import ArgumentError, JitCacheError

Model = TypeVar("Model")

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def custom_op(name: str, *, mutates: Iterable[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that launches kernels a torch custom op, so that torch.compile can trace its callers.

    Args:
        name: with a namespace of your own, as in "mylib::scale".
        mutates: the parameters that the function writes. All its parameters need type annotations.
    """
    if not (isinstance(name, str) and re.fullmatch(r"\w+::\w+", name, re.ASCII)):
        raise ArgumentError(f'a custom op is named as in "mylib::scale", not {name!r}.')
    try:
        from jitcache.ops.framework import torch_ops
    except ModuleNotFoundError as error:
        raise JitCacheError(f"custom_op needs {error.name}: pip install torch") from None
    written = [mutates] if isinstance(mutates, str) else list(mutates)
    return lambda function: torch_ops.from_function(name, function, written)


def patch(model: Model) -> Model:
    """Put a model's norms, activation and attention on the built-in operators, for inference, and return it.

    Args:
        model: a 16-bit Llama, Mistral or Qwen of Transformers. It is changed in place, and its weights are untouched.
    """
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in _MODEL_TYPES:
        what = f"a {model_type!r} model" if model_type else f"a {type(model).__name__}"
        raise ArgumentError(f"patch takes a Transformers model of the type {', '.join(_MODEL_TYPES)}; not {what}.")
    from jitcache.integrations import transformers

    transformers.patch(model)
    return model
