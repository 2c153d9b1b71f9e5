"""A CUDA context, and the code that is loaded in it."""

from _thread import RLock
from typing import TYPE_CHECKING

from jitcache import counters, driver_api
from jitcache.artifacts import keys
from jitcache.artifacts.artifact import Artifact, metadata_of
from jitcache.artifacts.fetch import fetch
from jitcache.errors import LaunchError
from jitcache.runtime import streams
from jitcache.runtime.driver import DriverError
from jitcache.runtime.function import Function
from jitcache.runtime.launch_errors import launch_error
from jitcache.runtime.variable_users import VariableUsers
from jitcache.templates.template import Source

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
