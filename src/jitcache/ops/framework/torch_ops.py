"""Define torch ops for the operators and for `custom_op`. This imports torch, so it is itself imported late."""

import numbers
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.infer_schema import infer_schema  # public only from torch 2.5

from jitcache import tracing
from jitcache.errors import ArgumentError, JitCacheError
from jitcache.runtime.arrays import mark_written

_ACCEPTED: dict[str, tuple[str, Any]] = {
    "Tensor": ("a torch tensor", Tensor),
    "Optional[Tensor]": ("a torch tensor", Tensor | None),
    "float": ("a number", (numbers.Real, torch.SymFloat, torch.SymInt)),
    "int": ("an integer", (numbers.Integral, torch.SymInt)),
    "bool": ("a bool", (numbers.Integral, torch.SymBool)),
}
_libraries: dict[str, Any] = {}  # an op lasts as long as its library


def define(name: str, schema: str, function: Callable[..., object]) -> Any:
    """Define a torch op for a function that writes into some of its arguments and returns nothing."""
    namespace, _, short = name.partition("::")
    if name in _libraries:  # as when a notebook's cell is run again
        _libraries.pop(name)._destroy()
    library = _libraries[name] = torch.library.Library(namespace, "FRAGMENT")
    library.define(short + schema)
    op = getattr(getattr(torch.ops, namespace), short).default
    names = [each.name for each in op._schema.arguments]
    mutated = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]

    def launch(*arguments: Any, **keywords: Any) -> None:
        with torch.no_grad():
            function(*arguments, **keywords)

    def track(*arguments: Any, **keywords: Any) -> None:
        given = dict(zip(names, arguments, strict=False)) | keywords
        with torch._C._AutoDispatchBelowAutograd():
            op(*arguments, **keywords)
        sources = [each for each in _tensors(given.values()) if each.requires_grad and torch.is_grad_enabled()]
        for written in _tensors(given.get(each) for each in mutated):
            if sources and written.is_floating_point():
                _Undifferentiable.apply(written, name, *(each for each in sources if each is not written))
            else:
                mark_written([written])

    def fake(*arguments: Any, **keywords: Any) -> None:
        """One meta tensor is enough for the dispatcher to come here, which would leave real outputs unwritten."""
        given = dict(zip(names, arguments, strict=False)) | keywords
        on_meta = {key: tensor.is_meta for key, value in given.items() for tensor in _tensors([value])}
        if any(on_meta.values()) and not all(on_meta.values()):
            meta, real = max(on_meta, key=on_meta.__getitem__), min(on_meta, key=on_meta.__getitem__)
            raise ArgumentError(f"{short}: {meta} is a meta tensor, which has no memory, but {real} is a real one.")

    library.impl(short, launch, "CompositeExplicitAutograd")
    library.impl(short, track, "Autograd")
    torch.library.register_fake(name, fake, lib=library)
    return op


def _tensors(values: Iterable[object]) -> list[Any]:
    """The tensors among the values, and in any lists among them."""
    found = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += _tensors(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def from_function(name: str, function: Callable[..., Any], mutates: Collection[str]) -> Any:
    function.__annotations__.setdefault("return", None)
    try:
        schema = infer_schema(function, mutates_args=mutates)
    except ValueError as error:
        raise ArgumentError(f"{name} cannot be a custom op: {error}") from None
    if not schema.endswith("-> ()"):
        return torch.library.custom_op(name, function, mutates_args=mutates)
    if not mutates:
        raise ArgumentError(f"{name} returns nothing, so torch.compile would drop it. Name its outputs in mutates=.")
    return define(name, schema, function)


def needs_dispatcher(arguments: Iterable[object]) -> bool:
    """Whether only torch can handle these: they have no memory of their own, or autograd or a tracer is watching."""
    if tracing.active_tracer():
        return True
    for value in arguments:
        if isinstance(value, Tensor):
            kind = type(value)
            is_wrapper = kind is not Tensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
            if is_wrapper or value.is_meta or (value.requires_grad and torch.is_grad_enabled()):
                return True
    return False


def dispatch(name: str, given: Sequence[object]) -> None:
    """Call a built-in operator's op. torch refuses a wrong type with a dump of the schema, so say it plainly."""
    op = getattr(torch.ops.jitcache, name).default
    try:
        op(*given)
    except RuntimeError:
        for parameter, value in zip(op._schema.arguments, given, strict=True):
            wanted, kinds = _ACCEPTED[str(parameter.type)]
            if not isinstance(value, kinds):
                got = "None" if value is None else f"a {type(value).__name__}"
                raise ArgumentError(f"{name}: {parameter.name} must be {wanted}, not {got}.") from None
        raise


class _Undifferentiable(torch.autograd.Function):  # type: ignore[misc]
    """Forward works outside no_grad, as it must for a model's parameters. Backward says why it cannot."""

    @staticmethod
    def forward(context: Any, written: Any, name: str, *sources: Any) -> Any:
        context.mark_dirty(written)
        context.op_name, context.shapes = name, [each.shape for each in (written, *sources)]
        return written

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        first, *others = (torch.ops.jitcache.no_gradient(gradient, shape, context.op_name) for shape in context.shapes)
        return first, None, *others


def _refuse(gradient: Any, shape: list[int], name: str) -> None:
    raise JitCacheError(f"{name} is for inference, and has no gradient. Detach its inputs, or train without it.")


# An op, so that torch.compile can trace a backward pass that fails only if it is ever run.
_own = torch.library.Library("jitcache", "FRAGMENT")
_own.define("no_gradient(Tensor gradient, SymInt[] shape, str name) -> Tensor")
_own.impl("no_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("jitcache::no_gradient", lambda gradient, shape, name: gradient.new_empty(shape), lib=_own)
