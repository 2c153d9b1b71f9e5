"""The stacks that `jitcache run` steps into, and the one answer to "what cannot run here, and what replaces it?"

Every Python process under `jitcache run` imports this module as it starts, so it imports little.
"""

import glob
import os
import re
import sys
from collections.abc import Callable, Container, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from jitcache.artifacts.fetch import Destination
    from jitcache.binaries import Binary

Role = Literal["needed", "guarded", "unknown"]
EVERY_SM = range(1000)
TORCH_EXTENSION = 'TORCH_CUDA_ARCH_LIST="{dotted}"'


class Use(NamedTuple):
    """Whether a package calls a binary on some GPUs. Of several rows, the first that matches holds."""

    pattern: str  # searched for in the binary's path
    role: Role = "needed"
    note: str = ""  # when it is called, if that is unknown
    sms: Container[int] = EVERY_SM

    def matches(self, path: str, sm: int) -> bool:
        return sm in self.sms and bool(re.search(self.pattern, path))


class Part(NamedTuple):
    """Kernels of a stack that are replaced together."""

    names: tuple[str, ...]  # for messages
    adapter: str  # our module, under jitcache.compat
    binaries: tuple[Use, ...]  # where the stack's own kernels are
    functions: tuple[str, ...] = ()  # "namespace::name" for an op in torch's dispatcher
    left: str = ""  # what those binaries hold that is not replaced
    below: tuple[int, str] = (0, "")  # an SM below which it is always replaced, and why
    can_be_forced: bool = True
    # A part is redirected as its `module` is imported. One that has none is installed by the stack's plugin.
    module: str = ""
    locate: Callable[[ModuleType, str], str | None] = lambda module, function: module.__file__  # its binary, if any

    def is_in(self, path: str, sm: int) -> bool:
        return any(each.matches(path, sm) for each in self.binaries)


class Stack(NamedTuple):
    """A server or a library of kernels. The fields after `parts` are for the doctor's findings and advice."""

    name: str
    parts: tuple[Part, ...]
    uses: tuple[Use, ...] = ()
    pattern: str = ""  # matches all its binaries; without it they go by their package's name
    build: str = ""  # the setting that builds it for {dotted} or {plain} SMs, if it has one
    first_sm: int = 0  # of its source
    before_turing: str = ""  # what to install for the GPUs that CUDA 13 dropped
    first_served_sm: int = 0  # below it, the stack also needs kernels that are in no part


class Decision(NamedTuple):
    reason: str | None  # why the part is replaced, or None if it is not
    unusable: tuple[str, ...]  # the paths of its binaries that cannot run


def decide(part: Part, binaries: Iterable["Binary"], where: "Destination", is_forced: bool = False) -> Decision:
    """Decide whether a part is replaced on a GPU, given the binaries that the stack would call for it there."""
    from jitcache.binaries.verdicts import judge

    failed = {each.path: verdict.reason for each in binaries if not (verdict := judge(each.units, where)).runs}
    first_sm, why_below = part.below
    reasons = [why_below] if where.target.sm < first_sm else []
    reasons += [f"{path} cannot run ({reason})" for path, reason in failed.items()]
    reasons += ["--force asks for it"] if is_forced and part.can_be_forced else []
    return Decision(next(iter(reasons), None), tuple(failed))


def vllm_in(folder: str) -> Stack:
    """Tell which stack a `vllm` folder is, on disk or inside a wheel. Only the old ones have the library `_C`."""
    if os.path.isfile(wheel := os.path.dirname(folder)):
        import zipfile

        with zipfile.ZipFile(wheel) as archive:
            names = [name.removeprefix("vllm/") for name in archive.namelist()]
    else:
        names = glob.glob("_C.*", root_dir=folder)
    return OLD_VLLM if any(name.startswith("_C.") for name in names) else VLLM


def _locate_flash_attention_2(module: ModuleType, function: str) -> str | None:
    """Version 3 is used only on GPUs that version 2 runs on too."""
    paths = glob.glob(os.path.join(glob.escape(os.path.dirname(module.__file__ or "")), "*.so"))
    return next((path for path in paths if re.search(_FA2, path)), None)


def _locate_flashinfer(module: ModuleType, function: str) -> str | None:
    """FlashInfer loads a module that was built ahead of time, or else one from its JIT cache, or else builds one."""
    name, places = "norm" if "norm" in function else function, sys.modules.get("flashinfer.jit.env")
    ahead = getattr(places, "FLASHINFER_AOT_DIRS", None) or [getattr(places, "FLASHINFER_AOT_DIR", None)]
    folders = filter(None, [*ahead, getattr(places, "FLASHINFER_JIT_DIR", None)])
    return next(filter(os.path.isfile, (os.path.join(folder, name, f"{name}.so") for folder in folders)), None)


_ACTIVATIONS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
_RMS_NORMS = ("rmsnorm", "gemma_rmsnorm", "fused_add_rmsnorm", "gemma_fused_add_rmsnorm")

TRIED_VLLMS = ("0.9.0", "0.9.2", "0.19.1", "0.35.0")
VLLM_OPS = (
    *(f"_C::{name}" for name in ("rms_norm", "fused_add_rms_norm", *_ACTIVATIONS, "rotary_embedding")),
    "_C_cache_ops::reshape_and_cache_flash",
)
_FA2, _FA3 = r"/_vllm_fa2_C[^/]*$", r"/_vllm_fa3_C[^/]*$"
_OPS, _MOE_OPS = Use(r"/vllm/_C_stable_libtorch\.[^/]*$"), Use(r"/vllm/_moe_C_stable_libtorch\.[^/]*$")
_OLD_OPS = Use(r"/vllm/_C\.[^/]*$")
_HOPPER_ATTENTION = Use(_FA3, sms=[90])
_NO_TENSOR_CORES = 80, "vLLM's own has no tensor cores here"

VLLM_ELEMENTWISE = Part(
    ("norms", "activations", "rotary", "KV write"),
    "vllm.dispatcher",
    (_OPS,),
    (*VLLM_OPS, "_C::rotary_embedding_out", "_C::apply_repetition_penalties_"),
    left="custom all-reduce",
)
VLLM_ROUTING = Part(
    ("expert routing",), "vllm.dispatcher", (_MOE_OPS,), ("_moe_C::topk_softmax", "_moe_C::grouped_topk")
)
VLLM = Stack(
    "vllm",
    (
        Part(
            ("attention",),
            "vllm.attention",
            (Use(_FA2, sms={*range(90), *range(110, 1000)}), _HOPPER_ATTENTION),  # on sm_10x it compiles its own
            ("flash_attn_varlen_func",),
            left="MLA, or attention over an FP8 KV cache",
            below=_NO_TENSOR_CORES,
        ),
        VLLM_ELEMENTWISE,
        Part(("quantised linear layers",), "vllm.quantization", (_OPS,)),
        VLLM_ROUTING,
        Part(("experts",), "vllm.experts", (_MOE_OPS,), ("fused_experts",), "4-bit experts", _NO_TENSOR_CORES),
        Part(
            ("Triton's PTX, with torch.compile off",),
            "triton.pascal",
            (),
            below=(70, "Inductor and Triton's atomics need sm_70"),
            can_be_forced=False,
        ),
    ),
    uses=(
        *(_OPS, _MOE_OPS, _OLD_OPS, Use(r"/vllm/_moe_C\.[^/]*$"), _HOPPER_ATTENTION),
        Use(_FA2, "guarded", sms=range(80)),
        Use(_FA2, "unknown", "not vLLM's first choice of attention on this GPU", range(90, 110)),
        Use(_FA2),
        Use(r"/vllm/(.*/)?_(vllm_fa3|flashmla|flashmla_extension|flashkda|deepselect)_C\.[^/]*$", "guarded"),
    ),
    pattern=r"/vllm/(vllm_flash_attn/)?[^/]*$",
    build=TORCH_EXTENSION,
    first_sm=70,
    before_turing="For all of its own kernels, install vllm 0.19.1, whose wheel still has sm_70.",
)
OLD_VLLM = VLLM._replace(
    parts=(
        VLLM_ELEMENTWISE._replace(
            adapter="vllm",
            binaries=(_OLD_OPS,),
            functions=VLLM_OPS,
            left="quantised matrix products, merge_attn_states, V0's paged attention, custom all-reduce and the rest",
            module="vllm._C",
        ),
        Part(
            ("attention",),
            "vllm",
            (Use(_FA2),),
            ("flash_attn_varlen_func",),
            left="flash_attn_with_kvcache (V0's decode) and sparse attention",
            module="vllm.vllm_flash_attn.flash_attn_interface",
            locate=_locate_flash_attention_2,
        ),
    ),
    first_served_sm=80,
)

_FLASHINFER_NORMS = Part(
    ("norms",),
    "flashinfer.norm",
    (Use(r"flashinfer.*/norm\.so$"),),
    (*_RMS_NORMS, "layernorm"),
    left="the quantising norms",
    below=(75, "its own starts at sm_75"),
    module="flashinfer.norm",
    locate=_locate_flashinfer,
)
_FLASHINFER_ACTIVATIONS = Part(
    ("activations",),
    "flashinfer.activation",
    (Use(r"flashinfer.*_and_mul\.so$"),),
    _ACTIVATIONS,
    below=_FLASHINFER_NORMS.below,
    module="flashinfer.activation",
    locate=_locate_flashinfer,
)
_SGL_OPS = Part(
    ("norms", "activations"),
    "sgl_kernel",
    (Use(r"/sgl_kernel/(sm\d+/)?common_ops\.[^/]*$"),),
    tuple(f"sgl_kernel::{name}" for name in (*_RMS_NORMS, *_ACTIVATIONS)),
    left="rotary, quantised matrix products, MoE, sampling and the rest",
    module="sgl_kernel",
    locate=lambda module, function: getattr(getattr(module, "common_ops", None), "__file__", None),
)
_LAYER_NORM = Part(
    ("layer norm",),
    "dropout_layer_norm",
    (Use(r"/dropout_layer_norm[^/]*$"),),
    ("dropout_add_ln_fwd",),
    left="the backward and parallel-residual forms",
    module="dropout_layer_norm",
)

STACKS = (
    VLLM,
    OLD_VLLM,
    Stack("flashinfer", (_FLASHINFER_NORMS, _FLASHINFER_ACTIVATIONS)),
    Stack(
        "sgl_kernel",
        (_SGL_OPS,),
        uses=(*_SGL_OPS.binaries, Use(r"/sgl_kernel/(flash|flashmla)_ops\.[^/]*$", "guarded")),
        pattern=r"/sgl_kernel/(sm\d+/)?[^/]*$",
        first_sm=80,
    ),
    Stack("dropout_layer_norm", (_LAYER_NORM,), uses=_LAYER_NORM.binaries),
)
REDIRECTS = {part.module: part for stack in STACKS for part in stack.parts if part.module}
