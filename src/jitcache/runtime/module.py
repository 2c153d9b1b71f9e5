"""`Module`: several kernels from one compile and one load, with the variables that they share."""

import re
from typing import TYPE_CHECKING, Any

from jitcache import settings
from jitcache.artifacts.artifact import Artifact, metadata_of
from jitcache.errors import ArgumentError
from jitcache.runtime.kernel import Kernel, destination_of, no_such_member, squeeze
from jitcache.templates import scan, text
from jitcache.templates.template import EVERY_KERNEL, Source, Template, substitute
from jitcache.tracing import outside_graphs

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Module:
    """The kernels and variables of one source, from `jitcache.module`. Index it with a kernel's name."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._whole = Kernel(source)  # never launched
        self._kernels: dict[str, Kernel] = {}
        self._constants: dict[str, Kernel] = {}  # by expression
        self._values: dict[tuple[str, object], bool | int | float] = {}  # by expression and destination

    def __getitem__(self, name: str) -> Kernel:
        if not isinstance(name, str):
            raise ArgumentError(f'index a module with a kernel\'s name, as in m["name"][grid, block], not {name!r}.')
        return self._kernels.get(name) or self._add(name)

    def compile(self, target: object = None) -> Artifact:
        """Compile the module, or fetch it from the cache.

        Args:
            target: as for `Kernel.compile`.
        """
        return self._whole.compile(target)

    @outside_graphs
    def constant(self, expression: str, *, target: object = None) -> bool | int | float:
        """Evaluate a C++ constant expression, such as "Traits<128>::kSharedBytes". The first call may compile.

        Args:
            expression: of a number, a bool or an enum. It may use macros, `sizeof`, and the template's parameters.
            target: as for `Kernel.compile`, since a constant can depend on the SM.
        """
        if not isinstance(expression, str) or not expression.strip():
            raise ArgumentError(f"a constant is named by a C++ expression in a string, not by {expression!r}.")
        kernel = self._constants.get(expression) or self._constants.setdefault(expression, self._probe(expression))
        kernel.record(settings.current().record)
        if (key := (expression, destination_of(target))) not in self._values:
            from jitcache.compiler import constants

            self._values[key] = constants.decode(metadata_of(kernel.compile(target)).symbol)
        return self._values[key]

    def _probe(self, expression: str) -> Kernel:
        """Return the kernel whose symbol holds the value. It is one of this module's if the entries list it."""
        from jitcache.compiler import constants

        source = self.source
        defaults = {each.name: each.values[0] for each in Template.from_unit(source.unit).block.params}
        pattern = constants.entry_for(text.check(expression, "the constant"))
        entry = substitute(pattern, {**defaults, **source.call.params})
        if squeeze(entry) in map(squeeze, source.entries):
            return Kernel(source, entry)
        call = source.call._replace(params={}, entry=entry, entries=())
        return Kernel(source._replace(entry=entry, entries=(), call=call))

    @outside_graphs
    def write(self, name: str, value: object, *, device: object = None, stream: object = None) -> None:
        """Set a `__constant__` or `__device__` variable, in order with the other work on a stream.

        Args:
            name: with its namespaces.
            value: an array of the variable's dtype and size, on the host or the device; numbers, which are
                converted; or for a struct, a dict of its fields, a NumPy record, a ctypes structure or bytes.
            device: an ordinal, or torch's or CuPy's device. By default the value's, or else the current one.
            stream: as for `Kernel.launch`.
        """
        from jitcache.runtime import variables

        self._whole.record(settings.current().record)
        variables.write(self.source, name, value, device, stream)

    @outside_graphs
    def read(self, name: str, *, device: object = None, stream: object = None) -> "NDArray[Any]":
        """Wait for a stream, and return a variable as a NumPy array of its shape. The arguments are as for `write`."""
        from jitcache.runtime import variables

        self._whole.record(settings.current().record)
        return variables.read(self.source, name, device, stream)

    @outside_graphs
    def _add(self, name: str) -> Kernel:
        source, member = self.source, substitute(name, self.source.call.params)
        listed = [entry for entry in source.entries if entry != EVERY_KERNEL]
        instances = [entry for entry in listed if entry.partition("<")[0].strip() == member]
        if len(instances) == 1:  # a template's arguments may then be left out
            member = instances[0]
        elif squeeze(member) not in map(squeeze, listed):
            if EVERY_KERNEL not in source.entries:
                raise no_such_member(source, name, listed)
            if "<" in member or not _may_declare(source, member):
                in_sight = [kernel.name for kernel in scan.kernels(source.unit.text)]
                raise no_such_member(source, name, [*listed, *in_sight])
        return self._kernels.setdefault(name, Kernel(source, member))

    def __reduce__(self) -> tuple[type, tuple[Source]]:
        return Module, (self.source,)

    def __repr__(self) -> str:
        return f"<Module {self.source.entry} of {self.source.unit.filename}>"


def _may_declare(source: Source, name: str) -> bool:
    """Only the compiler knows for sure. But a name is written out somewhere, unless a macro pastes it together."""
    pattern = re.compile(rf"##|\b{re.escape(name.rpartition('::')[2])}\b")
    return any(pattern.search(text) for text in (*source.unit.files.values(), *source.options))
