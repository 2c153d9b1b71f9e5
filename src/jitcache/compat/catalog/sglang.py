"""SGLang, and its library of kernels."""

from jitcache.compat.stack import ACTIVATIONS, PASCAL, RMS_NORMS, SLOW_CUBLAS, Part, Stack, Use

_COMMON_OPS = Use(r"/sgl_kernel/(sm\d+/)?common_ops\.[^/]*$")
SGL_OPS = Part(
    ("norms", "activations"),
    "sgl_kernel",
    (_COMMON_OPS,),
    tuple(f"sgl_kernel::{name}" for name in (*RMS_NORMS, *ACTIVATIONS)),
    left="rotary, quantised matrix products, MoE, sampling and the rest",
    launch_no_kernel=("sgl_kernel::weak_ref_tensor", "sgl_kernel::get_device_accessible_ptr"),
    module="sgl_kernel",
    locate=lambda module, function: getattr(getattr(module, "common_ops", None), "__file__", None),
)
SGL_KERNEL = Stack(
    "sgl_kernel",
    (SGL_OPS,),
    uses=(*SGL_OPS.binaries, Use(r"/sgl_kernel/(flash|flashmla)_ops\.[^/]*$", "guarded")),
    pattern=r"/sgl_kernel/(sm\d+/)?[^/]*$",
    first_sm=80,
)

# SGLang builds most of its kernels with nvcc as it first calls them, so those have no binary to judge.
_NOT_BUILT = 75, "SGLang and FlashInfer build theirs only from sm_75"
_FROM_AMPERE = 80, "SGLang's own need sm_80"

SGLANG_ELEMENTWISE = Part(("norms", "activations", "rotary", "sampling"), "sglang.elementwise", (), below=_NOT_BUILT)
SGLANG = Stack(
    "sglang",
    (
        Part(("attention", "KV write"), "sglang.attention", (), below=_NOT_BUILT),
        SGLANG_ELEMENTWISE,
        Part(("quantised linear layers",), "sglang.quantization", (_COMMON_OPS,), below=_FROM_AMPERE),
        Part(("experts",), "sglang.experts", (_COMMON_OPS,), below=_FROM_AMPERE),
        Part(("gated delta rule",), "sglang.delta_rule", (), below=(80, "SGLang's own has no tensor cores here")),
        Part(("some 16-bit linear layers",), "sglang.dense", (), below=SLOW_CUBLAS),
        Part(("all-reduce, with NCCL's",), "sglang.transfers", (_COMMON_OPS,), below=_FROM_AMPERE, can_be_forced=False),
        PASCAL,
    ),
    title="SGLang",
    tried=("0.5.23", "1.0.1"),
)
STACKS = (SGL_KERNEL, SGLANG)
