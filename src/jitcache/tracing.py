"""Keep torch.compile out of a function, and notice torch's other tracers, without importing torch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])


def active_tracer() -> str | None:
    """The tracer that is recording this thread's torch ops. Unlike Dynamo, these two run a function on real tensors."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    internals = torch._C
    if internals._is_tracing():
        return "torch.jit.trace"
    if internals._len_torch_dispatch_stack() or internals._len_torch_function_stack():
        proxy = internals._TorchDispatchModeKey.PROXY
        if internals._get_dispatch_mode(proxy) or torch._ops._get_dispatch_mode_pre_dispatch(proxy):
            return "make_fx"
    return None


def untraced(function: F) -> F:
    """As `torch.compiler.assume_constant_result`: Dynamo runs it once while tracing, and keeps its result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def outside_graphs(function: F) -> F:
    """As `torch.compiler.disable`: a call from compiled code is a graph break, and nothing beneath it is traced."""
    disabled = None

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> object:
        nonlocal disabled
        disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
        if disable is None:
            return function(*arguments, **keywords)
        if disabled is None:
            disabled = disable(function)
        return disabled(*arguments, **keywords)

    return cast(F, call)
