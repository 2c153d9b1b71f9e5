"""Swap the parts of vLLM that the survey finds wanting, and say so once."""

import importlib
import os
from collections import defaultdict

import vllm
from vllm.platforms import current_platform

from jitcache import log
from jitcache.artifacts.fetch import Destination
from jitcache.compat import hook
from jitcache.compat.catalogue import PLUGIN_VLLM, REDIRECTED_VLLMS, has_vllm_plugin
from jitcache.compat.vllm.survey import Survey, survey
from jitcache.compiler.target import Target
from jitcache.runtime import driver, platform

_TRIED = (*REDIRECTED_VLLMS, PLUGIN_VLLM)
_ANNOUNCED = "_JITCACHE_VLLM_ANNOUNCED"  # which the engine and the workers inherit

# Each module's `install` does the swap. The second column is its field of the survey.
_SWAPS = (
    ("attention", "attention", "attention"),
    ("dispatcher", "ops", "norms, activations, rotary, the KV write"),
    ("quantization", "ops", "GPTQ, AWQ, compressed-tensors and FP8 layers"),
    ("routing", "routing", "expert routing"),
    ("experts", "experts", "experts"),
    ("pascal", "pascal", "Triton's PTX, with torch.compile off"),
)


def start() -> None:
    version, folder = vllm.__version__.partition("+")[0], os.path.dirname(vllm.__file__)
    try:
        lines = _swap(folder) if has_vllm_plugin(folder) else ["its functions are redirected where they cannot run."]
    except Exception as error:  # a healthy server must start, whatever has changed in vLLM
        lines = [f"nothing is swapped, because its GPU or its binaries could not be read: {error!r}"]
    if version not in _TRIED:
        lines.append(f"jitcache has not been tried with this version, only with {', '.join(_TRIED)}.")
    if not os.environ.get(_ANNOUNCED):
        os.environ[_ANNOUNCED] = "1"
        log.warning(f"vLLM {version}: " + "\n  ".join(lines))


def _swap(folder: str) -> list[str]:
    """Like vLLM, it goes by the first GPU, and asks NVML: the engine may yet be forked from this process."""
    if not current_platform.is_cuda():
        return ["nothing is swapped, because it finds no NVIDIA GPU."]
    sm = current_platform.get_device_capability().to_int()
    found = survey(folder, Destination(Target(sm), driver.installed_release(platform.choose()())), hook.is_forced())
    gpu = f"{current_platform.get_device_name()} (sm_{sm})"
    if not any(found):
        return [f"nothing is swapped, because its own kernels run on {gpu}."]
    swapped, failed = defaultdict(list), []
    for module, field, what in _SWAPS:
        if why := getattr(found, field):
            if problem := _install(module, found):
                failed.append(f"but NOT {what}, though {why}. This vLLM differs: {problem}")
            else:
                swapped[why].append(what)
    if found.unusable and (problem := _install("refusals", found)):
        failed.append(f"but its other kernels that cannot run are NOT refused. This vLLM differs: {problem}")
    lines = [f"{'; '.join(what)}, because {why}" for why, what in swapped.items()]
    return [f"on {gpu}, jitcache takes over", *lines, *failed]


def _install(module: str, found: Survey) -> str | None:
    try:
        importlib.import_module(f"{__package__}.{module}").install(found)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
