"""Replace the parts of vLLM that cannot run on this GPU, and say so once."""

import glob
import importlib
import os
import traceback
from collections import defaultdict
from collections.abc import Iterator

import vllm
from vllm.platforms import current_platform

from jitcache import binaries, log
from jitcache.artifacts.fetch import Destination
from jitcache.compat import hook, stack
from jitcache.compat.signatures import DriftError
from jitcache.compiler.target import Target
from jitcache.errors import NoDeviceError
from jitcache.runtime import driver, platform
from jitcache.wording import indented

_ANNOUNCED = "_JITCACHE_VLLM_ANNOUNCED"  # which the engine and the workers inherit
_VERSION = vllm.__version__.partition("+")[0]
_OUR_FAULT = "jitcache's plugin failed. Please report this:"


def start() -> None:
    try:
        lines = list(_swap(os.path.dirname(vllm.__file__)))
    except NoDeviceError as error:
        lines = [f"nothing is swapped, because the driver could not be read: {error}"]
    except Exception as error:  # a healthy server must start, whatever went wrong
        lines = [f"nothing is swapped. {_explain(error)}"]
    if _VERSION not in stack.TRIED_VLLMS:
        lines.append(f"jitcache has not been tried with this version, only with {', '.join(stack.TRIED_VLLMS)}.")
    message = f"vLLM {_VERSION}: " + "\n  ".join(lines)
    if not os.environ.get(_ANNOUNCED) or _OUR_FAULT in message:
        os.environ[_ANNOUNCED] = "1"
        log.warning(message)


def _swap(folder: str) -> Iterator[str]:
    """Go by the first GPU, as vLLM does. Ask NVML about it, since the engine may yet be forked from this process."""
    if stack.vllm_in(folder) is stack.OLD_VLLM:
        yield "its functions are redirected where they cannot run."
        return
    if not current_platform.is_cuda():
        yield "nothing is swapped, because it finds no NVIDIA GPU."
        return
    sm = current_platform.get_device_capability().to_int()
    gpu = f"{current_platform.get_device_name()} (sm_{sm})"
    where = Destination(Target(sm), driver.installed_release(platform.choose()()))
    paths = [path for depth in ("*.so", "*/*.so") for path in glob.glob(os.path.join(glob.escape(folder), depth))]
    reasons, unusable = [], set[str]()
    for part in stack.VLLM.parts:
        own = [binaries.read(path) for path in paths if part.is_in(path, sm)]
        decision = stack.decide(part, own, where, hook.is_forced())
        unusable.update(os.path.relpath(path, folder).partition(".")[0].replace("/", ".") for path in decision.unusable)
        if decision.reason:
            reasons.append((part, decision.reason.replace(f"{folder}/", "")))
    if not reasons:
        yield f"nothing is swapped, because its own kernels run on {gpu}."
        return
    yield f"on {gpu}, jitcache takes over"
    yield from _install(reasons, sorted(unusable))


def _install(reasons: list[tuple[stack.Part, str]], unusable: list[str]) -> list[str]:
    swapped, failed = defaultdict(list), []
    for part, why in reasons:
        try:
            importlib.import_module(f"jitcache.compat.{part.adapter}").install(part, [each for each, _ in reasons])
            swapped[why].append(", ".join(part.names))
        except Exception as error:
            failed.append(f"but NOT {', '.join(part.names)}, though {why}. {_explain(error)}")
    try:
        for module in unusable:
            importlib.import_module("jitcache.compat.vllm.dispatcher").refuse_the_rest(module)
    except Exception as error:
        failed.append(f"but its other kernels that cannot run are NOT refused. {_explain(error)}")
    return [*(f"{'; '.join(names)}, because {why}" for why, names in swapped.items()), *failed]


def _explain(error: Exception) -> str:
    """Blame vLLM only for a name or a signature that a version we have not tried lacks. All else is our fault."""
    owner = error.name if isinstance(error, ImportError) else None
    if isinstance(error, AttributeError):
        owner = getattr(error.obj, "__module__", None) or getattr(error.obj, "__name__", None)
    is_theirs = isinstance(error, DriftError) or str(owner).partition(".")[0] in ("vllm", "triton")
    if is_theirs and _VERSION not in stack.TRIED_VLLMS:
        return f"This vLLM differs: {type(error).__name__}: {error}"
    return f"{_OUR_FAULT}\n{indented(indented(''.join(traceback.format_exception(error))))}"
