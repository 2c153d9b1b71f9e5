"""vLLM: today's releases, which take a plugin, and the older ones, whose functions are redirected."""

import glob
import os
import re
from types import ModuleType

from jitcache.compat.stack import ACTIVATIONS, PASCAL, SLOW_CUBLAS, TORCH_EXTENSION, Part, Stack, Use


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


VLLM_OPS = (
    *(f"_C::{name}" for name in ("rms_norm", "fused_add_rms_norm", *ACTIVATIONS, "rotary_embedding")),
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
    (*VLLM_OPS, "_C::rotary_embedding_out", "_C::apply_repetition_penalties_", "_C::vocab_parallel_embedding"),
    left="custom all-reduce",
    launch_no_kernel=("_C::weak_ref_tensor", "_C_cache_ops::swap_blocks"),  # a view, and a cudaMemcpyAsync
)
VLLM_ROUTING = Part(
    ("expert routing",),
    "vllm.dispatcher",
    (_MOE_OPS,),
    ("_moe_C::topk_softmax", "_moe_C::topk_sigmoid", "_moe_C::grouped_topk"),
)
VLLM_ATTENTION = Part(
    ("attention",),
    "vllm.attention",
    (Use(_FA2, sms={*range(90), *range(110, 1000)}), _HOPPER_ATTENTION),  # on sm_10x it compiles its own
    ("flash_attn_varlen_func",),
    left="MLA",
    below=_NO_TENSOR_CORES,
)
VLLM: Stack = Stack(
    "vllm",
    (
        VLLM_ATTENTION,
        VLLM_ELEMENTWISE,
        Part(("quantised linear layers",), "vllm.quantization", (_OPS,)),
        VLLM_ROUTING,
        Part(("experts",), "vllm.experts", (_MOE_OPS,), ("fused_experts",), below=_NO_TENSOR_CORES),
        Part(("gated delta rule",), "vllm.delta_rule", (), below=_NO_TENSOR_CORES),
        Part(("some 16-bit linear layers",), "vllm.dense", (), below=SLOW_CUBLAS),
        PASCAL,
    ),
    title="vLLM",
    tried=("0.9.0", "0.9.2", "0.19.1", "0.35.0", "0.36.0"),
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
    recognises=lambda folder: vllm_in(folder) is VLLM,
)
OLD_VLLM: Stack = VLLM._replace(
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
    recognises=lambda folder: vllm_in(folder) is OLD_VLLM,
)
STACKS = (VLLM, OLD_VLLM)
