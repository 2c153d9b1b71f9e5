"""`Operator`: a function that users call, its plan, and every kernel that it can need."""

import functools
import inspect
import itertools
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from jitcache import dtypes
from jitcache.errors import ArgumentError, UnsupportedDeviceError
from jitcache.ops.framework import winners
from jitcache.ops.framework.plan import Gpu, Operand, Plan, Planner
from jitcache.ops.framework.variants import Candidates
from jitcache.runtime import arguments, arrays, devices, launcher, streams
from jitcache.runtime.arrays import Array
from jitcache.runtime.buffers import empty, workspaces
from jitcache.runtime.config import Launch
from jitcache.runtime.devices import Device
from jitcache.runtime.fastpath import PlanCache
from jitcache.templates.block import Value
from jitcache.tracing import outside_graphs, untraced
from jitcache.wording import suggest

FIRST_SM = 60
HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32")

P = ParamSpec("P")
R = TypeVar("R")

_SCHEMA_TYPES = {Operand: "Tensor", Operand | None: "Tensor?", float: "float", int: "SymInt", bool: "bool"}
_not_yet_in_torch: dict[str, "Operator[..., Any]"] = {}


class Axis(NamedTuple):
    """Something that an operator's kernels depend on, and that warmup can fix or leave open."""

    values: Sequence[Value]
    usual: Sequence[Value] = ()  # what warmup builds when it is left open; by default, all


class Spec(NamedTuple):
    """All that defines an operator, apart from the function that users call."""

    plan: Callable[..., Sequence[Launch]]  # takes a Planner, then `run`'s arguments with Operands for arrays
    mutates: Sequence[str]  # the parameters of `plan` that are written
    candidates: Callable[..., Sequence[Candidates]]  # takes a value for each axis; gives those of each kernel
    axes: Mapping[str, Axis]
    in_place: tuple[str, str] | None = None  # an output and an input that may be the same view


class Operator(Generic[P, R]):
    """A built-in operator, from `get` or `jitcache.ops`. Call it as a function."""

    def __init__(self, function: Callable[P, R], spec: Spec) -> None:
        """`function` allocates the results and passes everything to `run`. torch.compile traces it."""
        functools.update_wrapper(self, function)
        self.name = function.__name__
        self.axes, self.mutates = spec.axes, spec.mutates
        self.candidates = functools.cache(spec.candidates)
        self._function = function
        self._spec = spec
        _, *self._parameters = inspect.signature(spec.plan).parameters.values()
        self._names = [parameter.name for parameter in self._parameters]
        self._first_label = f"{self.name}: {self._names[0]}"
        self._written = [self._names.index(name) for name in spec.mutates]
        self._plans = PlanCache(self._written)
        _not_yet_in_torch[self.name] = self
        if sys.modules.get("torch"):
            _define_in_torch(self.name)

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        return self._function(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"<Operator {self.name}>"

    def __reduce__(self) -> str:
        """Copy and pickle an operator by name, as a function is."""
        return self.name

    def plan(self, gpu: Gpu, *operands: object, manifest: str | None = None) -> Plan:
        """Check the operands and work out the launches. This needs no memory, and only a description of the GPU."""
        candidates = functools.partial(self._recorded_candidates, manifest) if manifest else self.candidates
        planner = Planner(self.name, gpu, candidates, len(operands))
        try:
            launches = self._spec.plan(planner, *operands)
        except struct.error:
            raise ArgumentError(f"{self.name}: a dimension is too large for the 32 bits that hold it.") from None
        return Plan(launches, planner.workspaces)

    def run(self, *given: object) -> None:
        """Launch the plan for these arguments: as a torch op while being traced, from C if it is known, or anew."""
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            _define_in_torch(self.name)
            getattr(torch.ops.jitcache, self.name)(*given)
        elif not self._plans.replay(*given):
            self._run_in_python(given)

    def run_into_new(self, *given: object) -> Any:
        """As `run`, with a new array like the first argument as the last one. Returns that array."""
        torch, out = sys.modules.get("torch"), None
        if torch is not None and not torch.compiler.is_dynamo_compiling():
            done, out = self._plans.replay_into_new(*given)
            if done:
                return out
        if out is None:
            self.run(*given, out := empty(given[0], self._first_label))
        else:  # C has already looked for the plan
            self._run_in_python((*given, out))
        return out

    def combinations(self, given: Mapping[str, object]) -> list[dict[str, Value]]:
        """Settings for every usual value of the axes that `given` leaves open. A given value may be a list."""
        choices = {name: axis.usual or axis.values for name, axis in self.axes.items()}
        for name, value in given.items():
            listed = value if isinstance(value, list | tuple) else [value]
            choices[name] = [self._accept(name, each) for each in listed]
        return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]

    @outside_graphs
    def _run_in_python(self, given: Sequence[object]) -> None:
        torch_ops = _torch_ops() if sys.modules.get("torch") else None
        if torch_ops and self.name in _not_yet_in_torch:
            _define_in_torch(self.name)
        if torch_ops and torch_ops.needs_dispatcher(given):
            torch_ops.dispatch(self.name, given)
            return
        host = devices.host()
        values = arrays.describe_all(given, host)
        device = host.device_for(values)
        queue = streams.queue_for(arrays.arrays_in(values), device)
        self._launch(self._checked_plan(values, device, queue.stream), given, values, device, queue)

    def _launch(
        self, plan: Plan, given: Sequence[object], values: list[Any], device: Device, queue: streams.Queue
    ) -> None:
        functions, allocate = launcher.load_plan(plan.launches, device, queue.stream), None
        if plan.workspaces:
            allocate = functools.partial(workspaces, self._first_label, plan.workspaces)
            values = values + arrays.describe_all(allocate(given[0]), device.host)
            if reason := values[-1].invalid_reason:  # as under a FakeTensorMode
                raise ArgumentError(f"{self.name}: its new workspace {reason}.")
        written = [values[position] for position in self._written]
        if hook := launcher.current_hook():
            kernels = tuple(each.kernel for each in plan.launches)
            hook(launcher.LaunchEvent(kernels, queue.stream, arrays.arrays_in(written)))
        if not plan.launches:
            return
        if launcher.hooks or not self._plans.add_and_replay(plan.launches, functions, allocate, given, values):
            launcher.launch_plan(plan.launches, values, device, queue)
            arrays.mark_written(written)

    def _recorded_candidates(self, manifest: str, **settings: Value) -> Sequence[Candidates]:
        """Add the settings to the manifest before a kernel is loaded, which a frozen process may refuse."""
        from jitcache.artifacts import recording

        recording.note_operator(manifest, self.name, settings)
        return self.candidates(**settings)

    def _checked_plan(self, values: Sequence[object], device: Device, stream: int) -> Plan:
        """The plan, after the checks that it cannot make because they need a device or addresses."""
        if device.sm < FIRST_SM:
            raise UnsupportedDeviceError(f"{self.name} needs sm_{FIRST_SM} or later, so it cannot run on {device}.")
        named, operands = {}, list(values)
        for position, value in enumerate(values):
            if type(value) is Array:
                named[self._names[position]] = value
                operands[position] = Operand.of(position, value)
                if value.invalid_reason:
                    raise ArgumentError(f"{self.name}: {self._names[position]} {value.invalid_reason}.")
        occupancy = functools.partial(launcher.planned_occupancy, device, stream)
        gpu = Gpu(device.caps, device.multiprocessors, occupancy, winners.decider(device, stream))
        plan = self.plan(gpu, *operands, manifest=device.host.settings.record)
        if not plan.launches:
            return plan
        for name, array in named.items():
            if array.device == device.ordinal and not array.address % array.itemsize:
                continue
            try:
                arguments.check_placement(array, device)
                arguments.check_alignment(array, array.itemsize)
            except arguments.Mismatch as mismatch:
                raise ArgumentError(f"{self.name}: {name} {mismatch}.") from None
        if problem := _find_overlap(named, self._spec.mutates, self._spec.in_place):
            raise ArgumentError(f"{self.name}: {problem}.")
        return plan

    def _torch_schema(self) -> str:
        declared = []
        for position, parameter in enumerate(self._parameters):
            tensor = f"Tensor(a{position}!)" if position in self._written else "Tensor"
            declared.append(f"{_SCHEMA_TYPES[parameter.annotation].replace('Tensor', tensor)} {parameter.name}")
        return f"({', '.join(declared)}) -> ()"

    def _accept(self, name: str, given: object) -> Value:
        if name not in self.axes:
            known = ", ".join(self.axes)
            raise ArgumentError(f"{self.name} has no setting {name!r}.{suggest(name, self.axes)} It has {known}.")
        allowed, value = self.axes[name].values, dtypes.name_of(given) or given
        if value not in allowed:
            names = list(map(str, allowed))
            raise ArgumentError(
                f"{self.name}: {name} cannot be {given!r}; it takes {', '.join(names)}.{suggest(str(given), names)}"
            )
        return allowed[allowed.index(value)]


AnyOperator = Operator[..., Any]


def operator(spec: Spec) -> Callable[[Callable[P, R]], Operator[P, R]]:
    return lambda function: Operator(function, spec)


@functools.cache
def _torch_ops() -> Any:
    from jitcache.ops.framework import torch_ops

    return torch_ops


@untraced
def _define_in_torch(name: str) -> None:
    """Define an operator's torch op, once. Users may import torch after they have looked the operator up."""
    if pending := _not_yet_in_torch.pop(name, None):
        _torch_ops().define(f"jitcache::{name}", pending._torch_schema(), pending.run)


def _find_overlap(arrays: Mapping[str, Array], written: Sequence[str], in_place: tuple[str, str] | None) -> str | None:
    """Describe an output's overlap with another array. `in_place` may be one view, and any two may interleave."""
    spans = {name: array.span for name, array in arrays.items() if array.size}
    for name in reversed(written):  # so that of two outputs, the later is said to overlap the earlier
        if name not in spans:
            continue
        start, stop = spans[name].start, spans[name].stop
        for other, span in spans.items():
            if span.stop <= start or stop <= span.start or other == name:
                continue
            first, second = arrays[name], arrays[other]
            may_be_same = (name, other) == in_place
            same = (first.address, first.shape, first.strides) == (second.address, second.shape, second.strides)
            if not (same and may_be_same) and not _interleaved(first, second):
                return f"{name} overlaps {other}" + (" without being the same view" if may_be_same else "")
    return None


def _interleaved(first: Array, second: Array) -> bool:
    """Whether there is a period, among their strides, within which each keeps to bytes that the other leaves alone."""
    first_steps, second_steps = _steps(first), _steps(second)
    for period in {step for step, _ in first_steps + second_steps if step}:
        first_length = first.itemsize + sum(step * (size - 1) for step, size in first_steps if step % period)
        second_length = second.itemsize + sum(step * (size - 1) for step, size in second_steps if step % period)
        distance = (second.span.start - first.span.start) % period
        if first_length <= distance <= period - second_length:
            return True
    return False


def _steps(array: Array) -> list[tuple[int, int]]:
    """The stride in bytes, and the size, of each dimension that has more than one element."""
    dimensions = zip(array.strides, array.shape, strict=True)
    return [(abs(stride) * array.itemsize, size) for stride, size in dimensions if size > 1]
