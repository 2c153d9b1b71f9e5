"""Keep torch.compile out of a function, without importing torch."""

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])


def untraced(function: F) -> F:
    """As `torch.compiler.assume_constant_result`: Dynamo runs it once while tracing, and keeps its result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
