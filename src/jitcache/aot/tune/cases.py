"""One call of an operator on torch's tensors: its sample from the registry, the check of its result, and its timing."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from jitcache import log, ops
from jitcache.aot.tune import rivals
from jitcache.artifacts.tunings import COPY
from jitcache.compiler.gpus import FP8_MMA
from jitcache.errors import NoDeviceError
from jitcache.ops.registry import BUILTINS
from jitcache.runtime.devices import Device
from jitcache.tuning.timer import Timer

Tensor = Any
Measure = Callable[[], float]  # runs something once, and gives its microseconds

_MEAN_ERRORS = {torch.bfloat16: 0.01}  # of mean |error| / mean |value|
_MEAN_ERROR = 0.005  # for every other dtype
_WORST_OVER_MEAN = 16  # how much larger one element's error may be, for its size and its row's
_POISON = 0xFF  # in each byte, it makes a NaN of any width
_FLUSH_BYTES = 64 << 20  # at least; a smaller read would be over before the host had enqueued the next thing


class TensorFactory:
    """The registry's `Factory` for torch. `put` takes a tensor that was made on `place` to the device under test."""

    xp = torch
    multiplies_fp8 = False

    def __init__(
        self,
        put: Callable[[Tensor], Tensor] = lambda tensor: tensor,
        place: str = "cpu",
        dtype: Any = torch.float16,
        precise: Any = torch.float64,
    ) -> None:
        self.put, self.place, self.dtype, self.precise = put, place, dtype, precise
        self.random = torch.Generator(place).manual_seed(0)

    def named(self, dtype: str | None) -> Any:
        return getattr(torch, dtype) if dtype else self.dtype

    def normal(self, *shape: int, dtype: str | None = None, scale: float = 1) -> Tensor:
        wanted = self.named(dtype)
        drawn = torch.empty(shape, dtype=wanted if wanted.itemsize > 1 else torch.float16, device=self.place)
        return self.put(drawn.normal_(0, scale, generator=self.random).to(wanted))

    def words(self, *shape: int) -> Tensor:
        bounds = -(1 << 31), 1 << 31
        return self.put(torch.randint(*bounds, shape, dtype=torch.int32, generator=self.random, device=self.place))

    def array(self, values: Sequence[Any], dtype: str) -> Tensor:
        return self.put(torch.tensor(values, dtype=self.named(dtype), device=self.place))

    def exact(self, array: Tensor) -> Tensor:
        return array.to(self.place, self.precise if array.is_floating_point() else torch.int64, copy=True)

    def rounded(self, values: Tensor, dtype: str | None = None) -> Tensor:
        return values.to(self.named(dtype)).to(self.precise)


class Bench:
    """A device that torch is set up to time things on. Make one with `opened`."""

    def __init__(self, device: Device, place: str, stream: int, flush: Callable[[], object]) -> None:
        self.device, self.place, self.stream = device, place, stream
        self._timer = Timer(device, flush)
        self._graphs: list[Any] = []  # they share one pool, so that all of a call's candidates fit in memory

    def put(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            return tensor
        from jitcache.emulator import on_device

        return on_device(tensor, self.device.ordinal)

    def measure(self, work: Callable[[], object], reset: Callable[[], None] = lambda: None) -> Measure:
        """Prepare to time `work`, which has run before. On a GPU a graph of it is timed, as servers replay one."""
        replay = work
        if self.place != "cpu":
            graph = torch.cuda.CUDAGraph()  # `torch.cuda.graph` would collect garbage for each of thousands
            graph.capture_begin(self._graphs[0].pool() if self._graphs else None)
            try:
                work()
            finally:
                graph.capture_end()
            self._graphs.append(graph)
            replay = graph.replay

        def microseconds(keep_alive: object = work) -> float:
            reset()
            return 1000 * self._timer.once(replay, self.stream)

        return microseconds

    def release(self) -> None:
        """Give back the graphs' memory, once a case is done with."""
        self._graphs.clear()
        if self.place != "cpu":
            torch.cuda.empty_cache()


@contextlib.contextmanager
def opened(device: Device) -> Iterator[Bench]:
    if device.host.platform.uses_host_memory:
        with device.entered():
            yield Bench(device, "cpu", 0, lambda: None)
        return
    place = f"cuda:{device.ordinal}"
    try:
        l2_bytes = torch.cuda.get_device_properties(place).L2_cache_size
        larger_than_l2 = torch.ones(max(4 * l2_bytes, _FLUSH_BYTES) // 4, device=place)
        larger_than_l2.sum().item()
    except (RuntimeError, AssertionError) as error:  # the latter from a build without CUDA
        raise NoDeviceError(
            f"tuning checks results with torch, and torch {torch.__version__} cannot use {device}: "
            f"{_first_line(error)}\n  `jitcache doctor` says which build can."
        ) from None
    with torch.cuda.device(place), torch.cuda.stream(stream := torch.cuda.Stream()):
        # Unlike a copy, a read leaves no dirty lines in L2 for the timed kernel to write back.
        yield Bench(device, place, stream.cuda_stream, larger_than_l2.sum)


class Case:
    """An operator's sample at some sizes. Its reference is in float32, so that a real model's fits beside it."""

    def __init__(self, bench: Bench, operator: str, dtype: str, sizes: Sequence[Any], precise: str = "float32") -> None:
        self.name = f"{operator} {' x '.join(map(str, sizes))}"
        self.lacking: dict[str, str] = {}  # why each of torch's ways that `baselines` left out does not work
        self.device, self._bench, self._operator = bench.device, bench, getattr(ops, operator)
        self._factory = TensorFactory(bench.put, bench.place, getattr(torch, dtype), getattr(torch, precise))
        self._sample = sample = BUILTINS[operator].sample(self._factory, *sizes)
        named = zip(inspect.signature(self._operator).parameters, sample.arguments, strict=False)
        self._overwritten = [(each, each.clone()) for name, each in named if name in self._operator.mutates]

    def call(self) -> Sequence[Tensor]:
        return self._sample.outputs(self._operator)

    def restore(self) -> None:
        for tensor, original in self._overwritten:
            tensor.copy_(original)

    def fault_of(self, call: Callable[[], Sequence[Tensor]]) -> str | None:
        """Run `call`, which is `self.call` under some choice of variants, and say what is wrong with its results."""
        references = self._references
        self.restore()
        with _poisoned_allocations():
            outputs = call()
        return self._compare(outputs, references)

    def measure(self, call: Callable[[], Sequence[Tensor]]) -> tuple[Measure, Callable[[], str | None]]:
        """Prepare to time `call`. The second function, for after the first timed runs, says what they got wrong."""
        outputs: list[Tensor] = []

        def work() -> None:
            outputs[:] = call()

        def find_fault() -> str | None:
            fault = self._compare(outputs, self._references)
            while outputs:  # the next graph may be given the same memory
                outputs.pop().view(torch.uint8).fill_(_POISON)
            return fault

        return self._bench.measure(work, self.restore), find_fault

    def baselines(self, find_rivals: Callable[..., rivals.Rivals] | None = None) -> dict[str, Measure]:
        """Prepare to time a copy that moves as many bytes as the operator must, and each of torch's ways that works."""
        find_rivals = find_rivals or getattr(rivals, self._operator.name)
        ways, least_bytes = find_rivals(*self._sample.arguments, **self._sample.keywords)
        if least_bytes:
            source = self._factory.normal(max(least_bytes // 4, 1), dtype="float16")
            ways = {**ways, COPY: functools.partial(torch.empty_like(source).copy_, source)}
        found = {}
        for name, work in ways.items():
            try:
                work()
                found[name] = self._bench.measure(work, self.restore)
            except (RuntimeError, TypeError, ValueError) as error:  # as for this GPU, shape or release of torch
                self.lacking[name] = _first_line(error)
                log.info(f"torch's {name} cannot do {self.name}: {self.lacking[name]}")
        return found

    @functools.cached_property
    def _references(self) -> list[Sequence[Tensor]]:
        """The right results. Where FP8 tensor cores can be used, variants differ in whether they round their input."""
        self.restore()
        has_fp8 = any(getattr(each, "dtype", None) == torch.float8_e4m3fn for each in self._sample.arguments)
        may_round = has_fp8 and FP8_MMA in self.device.caps.features
        found = []
        for self._factory.multiplies_fp8 in (False, True)[: 1 + may_round]:
            found.append(self._sample.reference())
        return found

    def _compare(self, outputs: Sequence[Tensor], references: Sequence[Sequence[Tensor]]) -> str | None:
        faults = [next(filter(None, map(_difference, outputs, each)), None) for each in references]
        return faults[0] if all(faults) else None


def _difference(actual: Tensor, expected: Tensor) -> str | None:
    """Describe how a result misses the documented bound on its mean error, or has elements that are far off."""
    bound = _MEAN_ERRORS.get(actual.dtype, _MEAN_ERROR)
    sizes = expected.abs() if expected.is_floating_point() else expected.abs().float()
    errors = (actual.to(sizes.dtype) - expected).abs_()
    if not (mean := float(errors.mean() / sizes.mean().clamp(min=1e-30))) < bound:
        return f"a mean relative error of {mean:.2g}"
    allowed = sizes.add_(sizes.mean(-1, keepdim=True)).mul_(_WORST_OVER_MEAN * bound)
    wrong = int((errors > allowed).sum())
    return f"{wrong} of {errors.numel()} elements far off" if wrong else None


@contextlib.contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """Have torch fill new tensors with NaN. A variant could otherwise pass on what another left in a workspace."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function imports Inductor
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
