"""What every server's plugin does: decide about each part on each GPU, install the adapters, and say so once."""

import importlib
import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jitcache import binaries, log
from jitcache.artifacts.fetch import Destination
from jitcache.compat import hook
from jitcache.compat.signatures import DriftError
from jitcache.compat.stack import Decision, Part, Stack, decide
from jitcache.compiler.target import Target
from jitcache.errors import NoDeviceError, UnsupportedDeviceError
from jitcache.ptx import preload
from jitcache.runtime import driver, platform
from jitcache.wording import indented, listed

_OUR_FAULT = "jitcache's plugin failed. Please report this:"


class Gpu(NamedTuple):
    name: str
    sm: int

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.sm})"


class Takeover:
    """The parts of a server that are replaced, on each GPU that it sees.

    A part's adapter is installed if any of them needs it, since a worker may be forked before it has chosen its GPU.
    The adapter then asks `replaces` as the worker builds its model, so that each worker decides for its own.
    """

    def __init__(self, stack: Stack, paths: Sequence[str], gpus: Sequence[Gpu]) -> None:
        self.stack, self.gpus = stack, gpus
        self.driver = driver.installed_release(platform.choose()())
        self._decisions = {sm: self._decide(paths, sm) for sm in {gpu.sm for gpu in gpus}}
        self.is_mixed, self._oldest = len(self._decisions) > 1, 0

    def _decide(self, paths: Sequence[str], sm: int) -> dict[tuple[str, ...], Decision]:
        where, found = Destination(Target(sm), self.driver), {}
        for part in self.stack.parts:
            own = [binaries.read(path) for path in paths if part.is_in(path, sm)]
            found[part.names] = decide(part, own, where, hook.is_forced(), preload.is_active())
        return found

    def use(self, ordinals: Iterable[int]) -> None:
        """Learn which GPUs the workers will take. The settings that they share must suit the oldest of them."""
        self._oldest = min(ordinals, key=lambda ordinal: self.gpus[ordinal].sm)

    def ordinal(self) -> int:
        """This worker's GPU. A process that has not started CUDA goes by the oldest GPU in use."""
        cuda = importlib.import_module("torch").cuda
        return int(cuda.current_device()) if self.is_mixed and cuda.is_initialized() else self._oldest

    def sm(self) -> int:
        return self.gpus[self.ordinal()].sm

    def _on(self, ordinal: int | None) -> dict[tuple[str, ...], Decision]:
        return self._decisions[self.gpus[self.ordinal() if ordinal is None else ordinal].sm]

    def decision(self, part: Part, ordinal: int | None = None) -> Decision:
        return self._on(ordinal)[part.names]

    def replaces(self, part: Part, ordinal: int | None = None) -> bool:
        return self.decision(part, ordinal).reason is not None

    def replaces_anywhere(self, part: Part) -> bool:
        return any(each[part.names].reason for each in self._decisions.values())

    def is_last_resort(self, part: Part) -> bool:
        """Whether the server's own kernels for a part cannot run on this worker's GPU."""
        return bool(self.decision(part).unusable)

    def unusable(self, ordinal: int | None = None) -> set[str]:
        """The paths of the binaries that cannot run on a GPU."""
        return {path for each in self._on(ordinal).values() for path in each.unusable}


def start(stack: Stack, version: str, survey: Callable[[], Takeover | str], guard: Callable[[Takeover], None]) -> None:
    """Take over what cannot run of a server, in this process.

    `survey` must leave the process free to fork. It may return, instead of a takeover, a sentence on why there is none.
    Each adapter has an `install(part, takeover)`. After them, `guard` refuses every kernel that is left and cannot run.
    If that fails the server must not start, since it could give wrong results.
    """
    version = version.partition("+")[0]
    try:
        found = survey()
    except NoDeviceError as error:
        found = f"nothing is swapped, because the driver could not be read: {error}"
    except Exception as error:  # a healthy server must start, whatever went wrong
        found = f"nothing is swapped. {_explain(error, stack, version)}"
    lines = [found] if isinstance(found, str) else list(_install(found, version))
    if version not in stack.tried:
        lines.append(f"jitcache has not been tried with this version, only with {', '.join(stack.tried)}.")
    message = f"{stack.title} {version}: " + "\n  ".join(lines)
    announced = f"_JITCACHE_ANNOUNCED_{stack.name.upper()}"  # which the server's other processes inherit
    if not os.environ.get(announced) or _OUR_FAULT in message:
        os.environ[announced] = "1"
        log.warning(message)
    if not isinstance(found, str) and any(map(found.replaces_anywhere, stack.parts)):
        try:
            guard(found)
        except UnsupportedDeviceError:
            raise
        except Exception as error:
            problem = f"{stack.title}'s kernels that cannot run could not be refused, so its results could be wrong."
            raise UnsupportedDeviceError(f"{problem} {_explain(error, stack, version)}") from None


def _install(takeover: Takeover, version: str) -> Iterator[str]:
    """Install the adapters, and describe the outcome on each kind of GPU."""
    stack, failures = takeover.stack, {}
    for part in filter(takeover.replaces_anywhere, stack.parts):
        try:
            importlib.import_module(f"jitcache.compat.{part.adapter}").install(part, takeover)
        except Exception as error:
            failures[part.names] = _explain(error, stack, version)
    healthy = []
    for gpu in dict.fromkeys(takeover.gpus):
        swapped, failed = defaultdict(list), []
        for part in stack.parts:
            reason, unusable = takeover.decision(part, takeover.gpus.index(gpu))
            if not reason:
                continue
            why, names = reason.replace(f"{os.path.dirname(unusable[0])}/", "") if unusable else reason, part.names
            if names in failures:
                failed.append(f"but NOT {', '.join(names)}, though {why}. {failures[names]}")
            else:
                swapped[why].append(", ".join(names))
        if swapped or failed:
            yield f"on {gpu}, jitcache takes over"
            yield from (f"{'; '.join(names)}, because {why}" for why, names in swapped.items())
            yield from failed
        else:
            healthy.append(str(gpu))
    if healthy:
        yield f"nothing is swapped on {listed(healthy)}, where its own kernels can run."


def _explain(error: Exception, stack: Stack, version: str) -> str:
    """Blame the server only for a name or a signature that a version we have not tried lacks. All else is our fault."""
    owner = error.name if isinstance(error, ImportError) else None
    if isinstance(error, AttributeError):
        owner = getattr(error.obj, "__module__", None) or getattr(error.obj, "__name__", None)
    is_theirs = isinstance(error, DriftError) or str(owner).partition(".")[0] in (stack.name, "triton")
    if is_theirs and version not in stack.tried:
        return f"This {stack.title} differs: {type(error).__name__}: {error}"
    return f"{_OUR_FAULT}\n{indented(indented(''.join(traceback.format_exception(error))))}"
