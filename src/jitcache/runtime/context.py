"""A CUDA context, and the code and the variables that are loaded in it."""

import re
from _thread import RLock
from typing import TYPE_CHECKING, NamedTuple

from jitcache import counters, driver_api
from jitcache.artifacts import keys
from jitcache.artifacts.artifact import Artifact, metadata_of
from jitcache.artifacts.fetch import fetch
from jitcache.compiler import symbols
from jitcache.errors import LaunchError
from jitcache.runtime import streams
from jitcache.runtime.driver import DriverError
from jitcache.runtime.function import Function
from jitcache.runtime.launch_errors import launch_error
from jitcache.templates import scan
from jitcache.templates.template import Source, label

if TYPE_CHECKING:
    from jitcache.runtime.devices import Device


class Context:
    """A CUDA context and the modules loaded in it. Make it current before you call a method."""

    def __init__(self, device: "Device", handle: int) -> None:
        self.device = device
        self.handle = handle
        self.functions: dict[tuple[str, str], Function] = {}  # by key and entry
        self.variable_users = VariableUsers()
        self._modules: dict[str, int] = {}  # handles, by key
        self._pinned: dict[str, Artifact] = {}  # by request
        self._lock = RLock()

    def fetch(self, source: Source) -> Artifact:
        """A module keeps its first artifact: one from another compiler would bring a second set of variables."""
        destination = self.device.destination
        if not source.entries:
            return fetch(source, destination)
        request = keys.request(source, destination.target)
        return self._pinned.get(request) or self._pinned.setdefault(request, fetch(source, destination))

    def load(self, artifact: Artifact, stream: int) -> Function:
        """Load each kernel once."""
        identity = artifact.key, metadata_of(artifact).entry
        with self._lock:
            if identity not in self.functions:
                self.functions[identity] = Function(artifact, self, stream)
            return self.functions[identity]

    def load_module(self, artifact: Artifact, stream: int) -> int:
        """Give each cubin to the driver once, and return its handle."""
        with self._lock:
            if artifact.key not in self._modules:
                self._modules[artifact.key] = self._give_to_driver(artifact, stream)
                counters.add("loads")
            return self._modules[artifact.key]

    def _give_to_driver(self, artifact: Artifact, stream: int) -> int:
        driver = self.device.driver
        if driver.version < driver_api.FIRST_TO_LOAD_DURING_CAPTURE and streams.is_capturing(driver, stream):
            raise LaunchError(
                f"cannot load {metadata_of(artifact).entry} on {self.device}: "
                "this driver cannot load a kernel while a CUDA graph is being captured. The capture is intact.\n"
                "  Call jitcache.warmup(), or launch once, before it."
            )
        driver.platform.on_load(artifact)
        try:
            return driver.query("cuModuleLoadData", artifact.cubin or artifact.ptx.encode())
        except DriverError as error:
            raise launch_error(error, "load", artifact, self.device) from None

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class VariableUse(NamedTuple):
    name: str
    symbol: str
    is_written: bool
    is_unset: bool = False  # it is a `__constant__` with no initialiser


class VariableUsers:
    """Who has used each variable of each file, so as to refuse a kernel that would not see what it does under nvcc.

    A kernel from `get` is loaded alone, with its own copy of its file's variables, which nothing else can reach.
    """

    def __init__(self) -> None:
        self._users: dict[object, dict[tuple[str, bool], Source]] = {}  # by variable; then by user, and if it writes
        self._added: set[Function] = set()

    def add_kernel(self, source: Source, function: Function) -> None:
        if function not in self._added:
            for use in variables_used(source, function):
                self._add(source, use)
            self._added.add(function)

    def add_host(self, source: Source, name: str, is_written: bool) -> None:
        self._add(source, VariableUse(name, "", is_written))

    def _add(self, source: Source, use: VariableUse) -> None:
        filename = source.unit.filename
        if use.is_unset and not source.entries:
            raise LaunchError(
                f"{source.entry} reads the __constant__ {use.name} of {filename}, which nothing can set for a kernel "
                "that is loaded alone. Take the kernel from jitcache.module, and set the variable with its write()."
            )
        users = self._users.setdefault((*source.unit.files.items(), source.options, use.name), {})
        for (name, writes), other in list(users.items()):
            if name != label(source) and (writes or use.is_written) and not (source.entries and other.entries):
                raise LaunchError(
                    f"{label(source)} and {name} both use the variable {use.name} of {filename}, but each is loaded "
                    "with its own copy of it. Take all the kernels that share it from one jitcache.module."
                )
        users[label(source), use.is_written] = source


def variables_used(source: Source, function: Function) -> list[VariableUse]:
    """The variables of the source's own files that the function uses, but for those that are declared const."""
    if not function.effects.variables:
        return []
    ptx, texts = function.artifact.ptx, source.unit.files.values()
    declared, spaces = symbols.variables(ptx, texts), symbols.variable_spaces(ptx)
    code, uses = "\n".join(map(scan.blank, texts)), []
    for symbol, is_written in function.effects.variables.items():
        if (name := symbols.demangle(symbol)) not in declared:
            continue
        # The PTX tells neither what is const, nor an initialiser of zeros from none.
        pattern = rf"([^;{{}}()\n]*)\b{name.rpartition('::')[2]}\b\s*(?:\[[^\]]*\]\s*)*([=,;{{(])"
        qualifiers, follower = match.groups() if (match := re.search(pattern, code)) else ("", ";")
        if not re.search(r"\bconst(?:expr)?\b[^*]*$", qualifiers):
            is_unset = spaces[symbol] == "const" and follower in ",;" and not symbols.has_initialiser(ptx, symbol)
            uses.append(VariableUse(name, symbol, is_written, is_unset))
    return uses
