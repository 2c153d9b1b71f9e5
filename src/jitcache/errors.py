"""The exceptions that jitcache raises."""

import os

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def current_rank() -> int | None:
    """This process's rank, as torchrun, Slurm or MPI announced it."""
    for variable in _RANK_VARIABLES:
        if (value := os.environ.get(variable, "")).isdecimal():
            return int(value)
    return None


class JitCacheError(Exception):
    """The base of every jitcache error."""

    __module__ = "jitcache"

    def __init__(self, message: str) -> None:
        super().__init__(message)
        # An attribute, so that an error unpickled on another rank still names the one that raised it.
        self._rank = current_rank()

    def __str__(self) -> str:
        message = super().__str__()
        return message if self._rank is None else f"[rank {self._rank}] {message}"


class TemplateError(JitCacheError):
    """A template cannot be found or read, or does not take the given parameters."""

    __module__ = "jitcache"


class CompileError(JitCacheError):
    """The compiler rejected the source, crashed, or ran out of time or memory."""

    __module__ = "jitcache"


class ToolchainError(JitCacheError):
    """No installed compiler can build for this GPU and driver."""

    __module__ = "jitcache"


class NoDeviceError(JitCacheError):
    """There is no usable driver, or no GPU."""

    __module__ = "jitcache"


class UnsupportedDeviceError(JitCacheError):
    """The kernel needs something that this GPU lacks."""

    __module__ = "jitcache"


class ArgumentError(JitCacheError, TypeError, ValueError):
    """An argument or a setting is wrong."""

    __module__ = "jitcache"


class LaunchError(JitCacheError):
    """The driver refused a load or a launch, or a kernel faulted."""

    __module__ = "jitcache"

    _does_not_fit = False  # it passes one of the GPU's limits, and nothing has run


class NotWarmedError(JitCacheError):
    """A kernel is not in the cache, and compiling is switched off."""

    __module__ = "jitcache"
