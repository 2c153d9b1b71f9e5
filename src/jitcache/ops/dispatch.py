"""From an operator's plan to the function that carries it out: at once, or as a torch op when traced."""

import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jitcache.ops.call import Call, Launch
from jitcache.runtime import devices, fast, launcher, streams
from jitcache.runtime.arrays import Array, Pointer
from jitcache.runtime.launcher import Launched
from jitcache.tracing import outside_graphs, untraced

Plan = Callable[..., Sequence[Launch]]

_unregistered: dict[str, tuple[Plan, Collection[str], Callable[..., object]]] = {}


def launches(
    name: str, plan: Plan, mutates: Collection[str], in_place: tuple[str, str] | None = None
) -> Callable[..., None]:
    """A function of the plan's arguments after the first, with real arrays, that does what the plan says.

    What it `mutates` may overlap no other argument, but the two that `in_place` names may be the same view.
    """
    _, *names = inspect.signature(plan).parameters
    written = [names.index(each) for each in mutates]

    @outside_graphs
    def in_python(*given: object) -> list[Launched] | None:
        if torch := sys.modules.get("torch"):
            from jitcache.ops import torch_bridge

            _register(name)
            if torch_bridge.needs_dispatcher(given):
                torch_bridge.dispatch(name, given)
                return None
        host = devices.host()
        values = launcher.describe_all(given, host)
        call = Call(name, launcher.device_of(values, host))
        planned = plan(call, *values)
        call.refuse_overlaps(dict(zip(names, values, strict=True)), mutates, in_place)
        queue = streams.queue_for(launcher.arrays_in(values), call.device)
        launched = [_launch(each, call.device, queue) for each in planned]
        if torch:
            torch_bridge.mark_written(given[position] for position in written)
        return launched

    eager = fast.memoised(in_python, written)

    def run(*given: Any) -> None:
        torch = sys.modules.get("torch")
        if torch and torch.compiler.is_dynamo_compiling():
            _register(name)
            getattr(torch.ops.jitcache, name)(*given)
        else:
            eager(*given)

    _unregistered[name] = plan, mutates, eager
    if sys.modules.get("torch"):
        _register(name)
    return run


def _launch(planned: Launch, device: devices.Device, queue: streams.Queue) -> Launched:
    shape = launcher.shape_of(planned.grid, planned.block, planned.variant.shared_bytes)
    checked = [Pointer(each) if isinstance(each, Array) else each for each in planned.arguments]
    return launcher.launch(planned.variant.kernel._load, shape, checked, device, queue)


@untraced
def _register(name: str) -> None:
    if pending := _unregistered.pop(name, None):
        from jitcache.ops import torch_bridge

        plan, mutates, eager = pending
        torch_bridge.define(f"jitcache::{name}", torch_bridge.schema_of_plan(plan, mutates), eager)
