"""From an operator's plan to the function that carries it out: at once, or as a torch op when traced."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jitcache.ops.call import Call, Launch
from jitcache.runtime import devices, fast, launcher
from jitcache.runtime.arrays import Array, Pointer
from jitcache.runtime.launcher import Launched
from jitcache.tracing import untraced

Plan = Callable[..., Sequence[Launch]]

_unregistered: dict[str, tuple[Plan, Collection[str], Callable[..., object]]] = {}


def launches(name: str, plan: Plan, mutates: Collection[str]) -> Callable[..., None]:
    """A function of the plan's arguments after the first, with real arrays, that does what the plan says."""

    def in_python(*given: object) -> list[Launched] | None:
        if sys.modules.get("torch"):
            from jitcache.ops import torch_bridge

            _register(name)
            if torch_bridge.needs_dispatcher(given):
                getattr(sys.modules["torch"].ops.jitcache, name)(*given)
                return None
        host = devices.host()
        values = launcher.describe_all(given, host)
        device = launcher.device_of(values, host)
        return [_launch(each, device) for each in plan(Call(name, device), *values)]

    eager = fast.memoised(in_python)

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


def _launch(planned: Launch, device: devices.Device) -> Launched:
    shape = launcher.shape_of(planned.grid, planned.block, planned.variant.shared_bytes)
    checked = [Pointer(each) if isinstance(each, Array) else each for each in planned.arguments]
    return launcher.launch(planned.variant.kernel._load, shape, checked, device)


@untraced
def _register(name: str) -> None:
    if pending := _unregistered.pop(name, None):
        from jitcache.ops import torch_bridge

        plan, mutates, eager = pending
        torch_bridge.define(f"jitcache::{name}", torch_bridge.schema_of_plan(plan, mutates), eager)
