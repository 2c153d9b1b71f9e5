"""`Kernel`: one instantiation of a template, compiled and loaded wherever it is first needed."""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcache import settings
from jitcache.artifacts.artifact import Artifact, kernels_of, metadata_of
from jitcache.artifacts.fetch import Destination, fetch
from jitcache.compiler.target import Target
from jitcache.errors import ArgumentError, TemplateError
from jitcache.templates.template import Source
from jitcache.tracing import outside_graphs
from jitcache.wording import suggest

# The rest of the runtime is imported on first use: compiling for a named target needs none of it.
if TYPE_CHECKING:
    from jitcache.runtime.context import Context
    from jitcache.runtime.function import Function


class Attributes(NamedTuple):
    """What `Kernel.attributes` returns."""

    registers: int  # for each thread
    shared_bytes: int  # static
    local_bytes: int  # for each thread: its stack and spills
    max_threads: int  # in a block
    symbol: str
    handle: int  # the CUfunction


class PythonKernelBase:
    """Takes the place of the C extension's base class."""

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        return functools.partial(PythonKernelBase._launch, self, configuration)

    def _launch(self: Any, configuration: object, /, *arguments: object, **keywords: object) -> None:
        if keywords:
            self._refuse_keywords(tuple(keywords))
        self._launch_in_python(configuration, arguments)


try:
    from jitcache._fastpath import KernelBase
except ImportError:  # it was installed without a C compiler
    KernelBase = PythonKernelBase  # type: ignore[assignment, misc]


class Kernel(KernelBase):
    """A CUDA kernel, from `get`, `from_source` or a `Module`.

    Launch it as `kernel[grid, block](*arguments)`, or `kernel[grid, block, stream, shared_bytes](*arguments)`.
    """

    def __init__(self, source: Source, member: str | None = None) -> None:
        self.source = source
        self.member = member  # its name, where the source is a module's
        self._recorded_in: str | None = None
        self._functions: dict[Context, Function] = {}

    @outside_graphs
    def compile(self, target: object = None) -> Artifact:
        """Compile the kernel, or fetch it from the cache.

        Args:
            target: an SM or a GPU's name, such as "sm_90" or "L4". Only the default, the current device, needs a GPU.
        """
        self.record(settings.current().record)
        return self._select(fetch(self.source, destination_of(target)))

    def launch(
        self,
        grid: object,
        block: object,
        *arguments: object,
        stream: object = None,
        shared_bytes: int = 0,
        cooperative: bool = False,
        cluster: object = None,
        pdl: bool = False,
        device: object = None,
    ) -> None:
        """Launch the kernel on its arrays' device.

        Args:
            grid, block: an integer, or up to three.
            arguments: one for each of the kernel's parameters, which they are checked against. A struct takes a dict.
            stream: torch's or CuPy's stream, or a handle. By default, the current one of the first array's library.
            shared_bytes: the dynamic shared memory of each block.
            cooperative: make all blocks resident at once, which a kernel that calls `this_grid().sync()` gets anyway.
            cluster: the blocks in a thread block cluster, as an integer or up to three. From sm_90.
            pdl: programmatic dependent launch: it may start before the stream's previous kernel ends. From sm_90.
            device: an ordinal, or torch's or CuPy's device. By default, the one that the arguments point to.
        """
        if cooperative is False and cluster is None and pdl is False and device is None:
            self[grid, block, stream, shared_bytes](*arguments)
        else:
            config = _launcher().LaunchConfig(grid, block, stream, shared_bytes, cooperative, cluster, pdl, device)
            self[config](*arguments)

    @outside_graphs
    def attributes(self, *, device: object = None) -> Attributes:
        """Load the kernel, and return what the driver says of it.

        Args:
            device: an ordinal, or torch's or CuPy's device. By default, the current one.
        """
        return Attributes(*_launcher().attributes(self, device))

    @outside_graphs
    def occupancy(self, block: object, shared_bytes: int = 0, *, device: object = None) -> int:
        """Load the kernel, and return how many of its blocks one SM holds at once. 0 means that it cannot launch.

        Args:
            block, shared_bytes: as for `launch`.
            device: as for `attributes`.
        """
        return int(_launcher().occupancy(self, block, shared_bytes, device))

    def load(self, context: "Context", stream: int) -> "Function":
        """Return the kernel's function in `context`, which must be current. The first call may compile."""
        if context not in self._functions:
            self._functions[context] = context.load(self._select(context.fetch(self.source)), stream)
        return self._functions[context]

    def fetch_layouts(self, context: "Context") -> Artifact:
        """Return another artifact of this kernel, which describes its structs where an earlier release's does not."""
        from jitcache.artifacts import migration

        twin = Kernel(migration.with_layouts(self.source), self.member)
        twin.record(settings.current().record)
        return twin._select(context.fetch(twin.source))

    def record(self, manifest: str | None) -> None:
        """Add the kernel to the manifest at that path, if there is one."""
        if manifest and manifest != self._recorded_in:
            from jitcache.artifacts import recording

            recording.note_source(manifest, self.source)
            self._recorded_in = manifest

    def _select(self, artifact: Artifact) -> Artifact:
        if self.member is None:
            return artifact
        members = {squeeze(metadata_of(each).entry): each for each in kernels_of(artifact)}
        if squeeze(self.member) not in members:
            raise no_such_member(self.source, self.member, [metadata_of(each).entry for each in members.values()])
        return members[squeeze(self.member)]

    @outside_graphs
    def _launch_in_python(self, configuration: object, arguments: tuple[object, ...]) -> None:
        """What the base class calls for a launch that it cannot make itself."""
        _launcher().launch(self, configuration, arguments)

    def _refuse_keywords(self, names: tuple[str, ...]) -> None:
        raise ArgumentError(
            f"{self._name} got the keyword {names[0]!r}, but a kernel's arguments go by position. "
            "stream, shared_bytes, cooperative, cluster, pdl and device are keywords of kernel.launch()."
        )

    @property
    def _name(self) -> str:
        return self.member or self.source.entry

    def __reduce__(self) -> tuple[type, tuple[Source, str | None]]:
        return Kernel, (self.source, self.member)

    def __call__(self, *arguments: object, **keywords: object) -> None:
        raise ArgumentError(
            f"{self.member or self.source.name} needs a grid and a block: write kernel[grid, block](...)."
        )

    def __repr__(self) -> str:
        return f"<Kernel {self._name} of {self.source.unit.filename}>"


def destination_of(target: object) -> Destination:
    if target is not None:
        return Destination(Target.parse(target))
    from jitcache.runtime import devices

    return devices.host().device().destination


def squeeze(name: str) -> str:
    """Spaces do not tell two C++ names apart."""
    return "".join(name.split())


def no_such_member(source: Source, name: str, members: list[str]) -> TemplateError:
    qualified = [each for each in members if each.endswith(f"::{name}")]
    hint = f" Did you mean {qualified[0]!r}?" if qualified else suggest(name, members)
    return TemplateError(
        f"the module {source.name} has no kernel {name!r}.{hint} It has: {', '.join(members) or 'none'}.\n"
        '  List it in entries=: a template with its arguments, as in "rows<float>", or "*" for all other kernels. '
        "An overloaded name cannot be used."
    )


@functools.cache  # an import statement would cost each launch a microsecond
def _launcher() -> Any:
    return importlib.import_module("jitcache.runtime.launcher")
