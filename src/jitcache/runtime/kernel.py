"""`Kernel`: one instantiation of a template, compiled and loaded wherever it is first needed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitcache import settings
from jitcache.artifacts.artifact import Artifact
from jitcache.artifacts.fetch import Destination, fetch
from jitcache.compiler.target import Target
from jitcache.errors import ArgumentError
from jitcache.templates.template import Source
from jitcache.tracing import outside_graphs

# The rest of the runtime is imported where it is used: compiling for a named target needs none of it.
if TYPE_CHECKING:
    from jitcache.runtime.devices import Context
    from jitcache.runtime.function import Function

try:
    from jitcache._fastpath import KernelBase
except ImportError:  # it was installed without a C compiler

    class KernelBase:  # type: ignore[no-redef]
        def __getitem__(self: Any, configuration: tuple[Any, ...]) -> Callable[..., None]:
            return lambda *arguments: self._launch_in_python(configuration, arguments)


class Kernel(KernelBase):
    """Launch it as `kernel[grid, block](*arguments)`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._recorded_in: str | None = None
        self._functions: dict[Context, Function] = {}

    @outside_graphs
    def compile(self, target: object = None) -> Artifact:
        """Compile for `target`, or fetch from the cache. Only the default, the current device, needs a GPU."""
        self._record(settings.current().record)
        if target is None:
            from jitcache.runtime import devices

            return self._fetch(devices.host().device().destination)
        return self._fetch(Destination(Target.parse(target)))

    def launch(
        self, grid: object, block: object, *arguments: object, stream: object = None, shared_bytes: int = 0
    ) -> None:
        """Launch on the arrays' device, and by default on their library's current stream."""
        self[grid, block, stream, shared_bytes](*arguments)

    @outside_graphs
    def _launch_in_python(self, configuration: tuple[Any, ...], arguments: tuple[object, ...]) -> None:
        from jitcache.runtime import devices, fast, launcher, streams

        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ArgumentError(
                f"write kernel[grid, block] or [grid, block, stream, shared_bytes], not {configuration!r}."
            )
        defaults: tuple[Any, ...] = (None, None, None, 0)
        grid, block, stream, shared_bytes = configuration + defaults[len(configuration) :]
        shape, host = launcher.shape_of(grid, block, shared_bytes), devices.host()
        self._record(host.settings.record)
        values = launcher.describe_all(arguments, host)
        device = launcher.device_of(values, host)
        queue = streams.queue_for(launcher.arrays_in(values), device, stream)
        fast.teach_kernel(self, launcher.launch(self._load, shape, values, device, queue))

    def __reduce__(self) -> tuple[type, tuple[Source]]:
        return Kernel, (self._source,)

    def __call__(self, *arguments: object, **keywords: object) -> None:
        raise ArgumentError(f"{self._source.name} needs a grid and a block: write kernel[grid, block](...).")

    def __repr__(self) -> str:
        return f"<Kernel {self._source.entry} of {self._source.unit.filename}>"

    def _record(self, manifest: str | None) -> None:
        if manifest and manifest != self._recorded_in:
            from jitcache.artifacts import recording

            recording.note_source(manifest, self._source)
            self._recorded_in = manifest

    def _fetch(self, destination: Destination) -> Artifact:
        return fetch(self._source, destination)

    def _load(self, context: "Context", stream: int) -> "Function":
        if context not in self._functions:
            from jitcache.runtime import function

            self._functions[context] = function.load(self._fetch(context.device.destination), context, stream)
        return self._functions[context]
