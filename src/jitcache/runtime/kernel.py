"""`Kernel`: one instantiation of a template, compiled and loaded wherever it is first needed."""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitcache import settings
from jitcache.artifacts.artifact import Artifact
from jitcache.artifacts.fetch import Destination, fetch
from jitcache.compiler.target import Target
from jitcache.errors import ArgumentError
from jitcache.templates.template import Source
from jitcache.tracing import is_being_traced, outside_graphs

# The rest of the runtime is imported on first use: compiling for a named target needs none of it.
if TYPE_CHECKING:
    from jitcache.runtime.devices import Context
    from jitcache.runtime.function import Function
    from jitcache.runtime.shortcut import Shortcut


class PythonKernelBase:
    """Takes the place of the C extension's base class."""

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        return functools.partial(PythonKernelBase._launch, self, configuration)

    def _launch(self: Any, configuration: object, *arguments: object) -> None:
        if not self.shortcut or is_being_traced() or not self.shortcut.launch(configuration, arguments):
            self._launch_in_python(configuration, arguments)


try:
    from jitcache._fastpath import KernelBase
except ImportError:  # it was installed without a C compiler
    KernelBase = PythonKernelBase  # type: ignore[assignment, misc]


class Kernel(KernelBase):
    """A CUDA kernel, from `get` or `from_source`.

    Launch it as `kernel[grid, block](*arguments)`, or `kernel[grid, block, stream, shared_bytes](*arguments)`.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.shortcut: Shortcut | None = None  # only without the C extension
        self._recorded_in: str | None = None
        self._functions: dict[Context, Function] = {}

    @outside_graphs
    def compile(self, target: object = None) -> Artifact:
        """Compile the kernel, or fetch it from the cache.

        Args:
            target: an SM or a GPU's name, such as "sm_90" or "L4". Only the default, the current device, needs a GPU.
        """
        self.record(settings.current().record)
        if target is None:
            from jitcache.runtime import devices

            return fetch(self.source, devices.host().device().destination)
        return fetch(self.source, Destination(Target.parse(target)))

    def launch(
        self, grid: object, block: object, *arguments: object, stream: object = None, shared_bytes: int = 0
    ) -> None:
        """Launch the kernel on its arrays' device.

        Args:
            grid, block: an integer, or up to three.
            arguments: one for each of the kernel's parameters, which they are checked against.
            stream: torch's or CuPy's stream, or a handle. By default, the current one of the first array's library.
            shared_bytes: the dynamic shared memory of each block.
        """
        self[grid, block, stream, shared_bytes](*arguments)

    def load(self, context: "Context", stream: int) -> "Function":
        """Its function in `context`, which must be current. The first time, that may need a compile."""
        if context not in self._functions:
            self._functions[context] = context.load(fetch(self.source, context.device.destination), stream)
        return self._functions[context]

    def record(self, manifest: str | None) -> None:
        """Add the kernel to the manifest at that path, if there is one."""
        if manifest and manifest != self._recorded_in:
            from jitcache.artifacts import recording

            recording.note_source(manifest, self.source)
            self._recorded_in = manifest

    @outside_graphs
    def _launch_in_python(self, configuration: object, arguments: tuple[object, ...]) -> None:
        """What the base class calls for a launch that it cannot make itself."""
        _launcher().launch(self, configuration, arguments)

    def __reduce__(self) -> tuple[type, tuple[Source]]:
        return Kernel, (self.source,)

    def __call__(self, *arguments: object, **keywords: object) -> None:
        raise ArgumentError(f"{self.source.name} needs a grid and a block: write kernel[grid, block](...).")

    def __repr__(self) -> str:
        return f"<Kernel {self.source.entry} of {self.source.unit.filename}>"


@functools.cache  # an import statement would cost each launch a microsecond
def _launcher() -> Any:
    return importlib.import_module("jitcache.runtime.launcher")
