"""What stops an emulated kernel."""

from jitcache.driver_api import Error


class Fault(Exception):
    """Something that the kernel did wrong. The scheduler adds the thread and the instruction."""

    def __init__(self, code: Error, message: str, lane: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.lane = lane


class UnsupportedError(Fault):
    """Something that the emulator does not know, and will not guess at."""

    def __init__(self, what: str) -> None:
        super().__init__(Error.NOT_SUPPORTED, f"the emulator does not support {what}")
