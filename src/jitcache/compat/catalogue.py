"""What can be redirected: in which module, onto what, and whose binary decides."""

import glob
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple


class Redirect(NamedTuple):
    module: str  # theirs
    ours: str
    functions: tuple[str, ...]  # "namespace::name" for an op in torch's dispatcher
    pattern: str  # how the doctor knows the binary's path
    binary: Callable[[ModuleType, str], str | None]  # of a function; None if there is none yet
    left: str = ""  # what else that binary holds
    min_sm: int = 0  # below this, the library cannot build a binary either


def has_vllm_plugin(folder: str) -> bool:
    """Whether the vLLM in this folder is one that the plugin serves. Earlier ones, which have `_C`, are redirected."""
    return not glob.glob(os.path.join(glob.escape(folder), "_C.*"))


def _itself(module: ModuleType, function: str) -> str | None:
    return module.__file__


def _flash_attention_2(module: ModuleType, function: str) -> str | None:
    """Version 3 is used only on GPUs that version 2 runs on too."""
    folder = glob.escape(os.path.dirname(module.__file__ or ""))
    return next(iter(glob.glob(os.path.join(folder, "_vllm_fa2_C*.so"))), None)


def _flashinfers(module: ModuleType, function: str) -> str | None:
    """It loads a module that was built ahead of time, or else one from its JIT cache, or else builds one."""
    name, places = "norm" if "norm" in function else function, sys.modules.get("flashinfer.jit.env")
    ahead = getattr(places, "FLASHINFER_AOT_DIRS", None) or [getattr(places, "FLASHINFER_AOT_DIR", None)]
    folders = filter(None, [*ahead, getattr(places, "FLASHINFER_JIT_DIR", None)])
    return next(filter(os.path.isfile, (os.path.join(folder, name, f"{name}.so") for folder in folders)), None)


def _sgl_kernels(module: ModuleType, function: str) -> str | None:
    """Of its builds for different GPUs, the one that it loaded."""
    return getattr(getattr(module, "common_ops", None), "__file__", None)


_ACTIVATIONS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
_RMS_NORMS = ("rmsnorm", "gemma_rmsnorm", "fused_add_rmsnorm", "gemma_fused_add_rmsnorm")
REDIRECTED_VLLMS, PLUGIN_VLLM = ("0.9.0", "0.9.2", "0.19.1"), "0.35.0"  # the versions that were tried
VLLM_OPS = (
    *(f"_C::{name}" for name in ("rms_norm", "fused_add_rms_norm", *_ACTIVATIONS, "rotary_embedding")),
    "_C_cache_ops::reshape_and_cache_flash",
)

REDIRECTS = {
    each.module: each
    for each in (
        Redirect(
            "flashinfer.norm",
            "flashinfer.norm",
            (*_RMS_NORMS, "layernorm"),
            r"flashinfer.*/norm\.so$",
            _flashinfers,
            "the quantising norms",
            75,
        ),
        Redirect(
            "flashinfer.activation",
            "flashinfer.activation",
            _ACTIVATIONS,
            r"flashinfer.*_and_mul\.so$",
            _flashinfers,
            min_sm=75,
        ),
        Redirect(
            "sgl_kernel",
            "sgl_kernel",
            tuple(f"sgl_kernel::{name}" for name in (*_RMS_NORMS, *_ACTIVATIONS)),
            r"sgl_kernel/(sm\d+/)?common_ops\.[^/]*$",
            _sgl_kernels,
            "rotary, quantised matrix products, MoE, sampling and the rest",
        ),
        Redirect(
            "dropout_layer_norm",
            "dropout_layer_norm",
            ("dropout_add_ln_fwd",),
            r"/dropout_layer_norm[^/]*$",
            _itself,
            "the backward and parallel-residual forms",
        ),
        Redirect(
            "vllm._C",
            "vllm",
            VLLM_OPS,
            r"vllm/_C\.[^/]*$",
            _itself,
            "quantised matrix products, merge_attn_states, V0's paged attention, custom all-reduce and the rest",
        ),
        Redirect(
            "vllm.vllm_flash_attn.flash_attn_interface",
            "vllm",
            ("flash_attn_varlen_func",),
            r"/_vllm_fa2_C[^/]*$",
            _flash_attention_2,
            "flash_attn_with_kvcache (V0's decode) and sparse attention",
        ),
    )
}
