"""What kernels run on. This is the only place where the runtime chooses between a GPU and the emulator."""

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jitcache import settings
from jitcache.driver_api import PROTOTYPES
from jitcache.errors import NoDeviceError
from jitcache.runtime.arrays import LIBRARIES, Array

if TYPE_CHECKING:
    from jitcache.artifacts.artifact import Artifact
    from jitcache.runtime.driver import Driver
    from jitcache.runtime.function import Function

LIBRARY = "libcuda.so.1"

WITHOUT_A_GPU = (
    "\n  To build kernels for other machines: jitcache warmup --arch sm_90"
    "\n  To run them on the CPU emulator: set JITCACHE_EMULATE=sm_90"
)
TO_FIND_A_FAULT = "To see the thread and the instruction, run it with JITCACHE_EMULATE=sm_{sm}."
FORKED = (
    "CUDA was initialised before this process was forked, and it does not survive a fork.\n"
    '  Start workers with the "spawn" method, or fork before the first launch. '
    "Compiling for a named target is safe before a fork."
)

# From a kernel, or None for an operator, and a call's arguments, to a device's ordinal and a stream's handle.
Placer = Callable[["Function | None", Sequence[object]], tuple[int, int] | None]


class Platform:
    """NVIDIA's driver, on real GPUs. Any other platform overrides what it does differently."""

    _started_in: int | None = None  # the process that started CUDA, which a forked child must know
    uses_host_memory = False  # whether CPU arrays can be device memory
    host_memory_advice = "Move it to the GPU"

    # Where arrays do not tell their own device and stream, the C launcher asks this. An answer of None declines.
    place: Placer | None = None

    def __init__(self, library: str = LIBRARY) -> None:
        self._library = library

    def load_driver(self) -> dict[str, Any]:
        """A C function pointer for each name in `driver_api.PROTOTYPES`."""
        if Platform._started_in not in (None, os.getpid()):
            raise NoDeviceError(FORKED)
        try:
            library = ctypes.CDLL(self._library)
        except OSError as error:
            raise NoDeviceError(
                f"there is no NVIDIA driver here ({error}). In a container, pass --gpus.{WITHOUT_A_GPU}"
            ) from None
        functions = {name: getattr(library, name, None) for name in PROTOTYPES}
        for name, function in functions.items():
            if function is None:
                raise NoDeviceError(f"the NVIDIA driver is too old (it lacks {name}): jitcache needs 525 or later.")
            function.argtypes = PROTOTYPES[name]
        return functions

    def locate(self, array: Array, driver: "Driver") -> Array:
        """The array with its device filled in."""
        if array.library.tells_device:
            return array
        return array._replace(device=driver.device_holding(array.address) if array.size else None)

    def default_stream(self, ordinal: int) -> int:
        """The stream for a launch whose arguments name none: the current one of the library in use."""
        for library in LIBRARIES:
            if (stream := library.current_stream(ordinal)) is not None:
                return stream
        return 0

    def take_fault(self) -> str | None:
        """What is known of this thread's last failed driver call, beyond its error code."""
        return None

    def on_start(self) -> None:
        """The driver has been initialised, and has a device."""
        Platform._started_in = os.getpid()

    def on_load(self, artifact: "Artifact") -> None:
        """The artifact is about to be given to the driver."""

    def on_launch(self, function: "Function | None", values: Sequence[object]) -> None:
        """A kernel, or an operator if `function` is None, is about to be launched with these described arguments."""

    def on_allocate(self, result: object, like: object) -> None:
        """An operator has allocated `result`, which belongs on the device of `like`."""


def choose() -> type[Platform]:
    """The platform that the settings ask for. Choosing it does not touch the driver."""
    if not settings.current().emulate:
        return Platform
    from jitcache.emulator.platform import EmulatedPlatform

    return EmulatedPlatform
