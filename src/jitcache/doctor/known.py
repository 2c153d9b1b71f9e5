"""What headers cannot tell: which of their libraries common packages call on which GPU, and how they are built.

`tests/stacks/doctor_expected.py` holds the evidence.
"""

import re
from collections.abc import Container
from typing import Literal, NamedTuple

Role = Literal["needed", "guarded", "unknown"]

_EVERY_SM = range(1000)


class Use(NamedTuple):
    pattern: str  # searched for in a binary's path
    role: Role
    note: str = ""  # for a suspect: when it is called
    sms: Container[int] = _EVERY_SM


# The first row that matches the path and the SM holds.
_USES = (
    Use(r"/(lib)?torch_cuda\.[^/]*$", "needed"),
    Use(r"/libtorch_cuda_linalg\.[^/]*$", "unknown", "only parts of torch.linalg call it"),
    Use(r"/torch/(lib/libtorch_nvshmem|_nccl_ep)\.[^/]*$", "guarded"),
    Use(r"/torchvision/_C[^/]*$", "needed"),
    Use(r"/(lib)?(cusparseLt|cufft|cudnn_engines_tensor_ir)[^/]*$", "guarded"),
    Use(r"/(libnccl_(ep|m2n)|libnvshmem)[^/]*$", "guarded"),
    Use(r"/(lib)?(cufile|nvjpeg)[^/]*$", "unknown", "few programs call it"),
    Use(r"/(lib)?(cublas|cudnn|curand|cusolver|cusparse|nccl)[^/]*\.(so\.[\d.]+|dll)$", "needed"),
    Use(r"/vllm/_(moe_)?C(_stable_libtorch)?\.[^/]*$", "needed"),
    Use(r"/_vllm_fa2_C[^/]*$", "guarded", sms=range(80)),
    Use(r"/_vllm_fa2_C[^/]*$", "unknown", "not vLLM's first choice of attention on this GPU", range(90, 110)),
    Use(r"/_vllm_fa2_C[^/]*$", "needed"),
    Use(r"/_vllm_fa3_C[^/]*$", "needed", sms=[90]),
    Use(r"/vllm/(.*/)?_(vllm_fa3|flashmla|flashmla_extension|flashkda|deepselect)_C\.[^/]*$", "guarded"),
    Use(r"/sgl_kernel/(sm\d+/)?common_ops\.[^/]*$", "needed"),
    Use(r"/sgl_kernel/(flash|flashmla)_ops\.[^/]*$", "guarded"),
    Use(r"/xformers/_C\.[^/]*$", "needed"),
    Use(r"/xformers/.*flash_?att(entio)?n_?3", "guarded", sms=range(90)),
    Use(
        r"/xformers/.*flash_?att(entio)?n_?3",
        "unknown",
        "0.0.30 calls it here, and crashes; xformers.ops.fmha.dispatch._set_use_fa3(False) stops that",
    ),
    Use(r"/(deep_gemm|deep_ep|flash_mla)(_cpp|_cuda)?[./][^/]*$", "unknown", "servers call it only where it runs"),
    Use(r"/(lib)?(bitsandbytes_cuda|ctranslate2|onnxruntime_providers_cuda)[^/]*$", "needed"),
    Use(r"/dropout_layer_norm[^/]*$", "needed"),
)


class Project(NamedTuple):
    name: str
    pattern: str  # searched for in a binary's path
    build: str | None  # the setting that builds it for {dotted} or {plain} SMs, if it has one; None if it is closed
    first_sm: int = 0  # of its source, so that no build helps below it
    follows_torch: bool = False  # the right build of torch brings the right build of this
    before_turing: str = ""  # what to install for the GPUs that CUDA 13 dropped


TORCH_EXTENSION = 'TORCH_CUDA_ARCH_LIST="{dotted}"'
CMAKE = 'CMAKE_CUDA_ARCHITECTURES="{plain}"'

TORCH = Project("torch", r"/torch/(lib/)?[^/]*$|/(lib)?torch_cuda[^/]*$", TORCH_EXTENSION)
CUDNN = Project(
    "cuDNN",
    r"/(lib)?cudnn[^/]*$",
    None,
    follows_torch=True,
    before_turing="Install nvidia-cudnn-cu12==9.10.2.21, which still has the GPUs before Turing.",
)
NVIDIA = Project(
    "NVIDIA's libraries",
    r"/(lib)?(cublas|cufft|cufile|curand|cusolver|cusparse|nccl|npp|nvjpeg|nvshmem|nvinfer)[^/]*$",
    None,
    follows_torch=True,
    before_turing="Install their -cu12 wheels: CUDA 13 has no code for the GPUs before Turing.",
)
_PROJECTS = (
    CUDNN,
    NVIDIA,
    TORCH,
    Project(
        "vllm",
        r"/vllm/(vllm_flash_attn/)?[^/]*$",
        TORCH_EXTENSION,
        70,
        before_turing="For all of its own kernels, install vllm 0.19.1, whose wheel still has sm_70.",
    ),
    *(
        Project(name, rf"/{name}/(lib/)?[^/]*$", TORCH_EXTENSION, follows_torch=True)
        for name in ("torchvision", "torchaudio", "torchcodec")
    ),
    Project("sgl_kernel", r"/sgl_kernel/(sm\d+/)?[^/]*$", "", 80),
    Project("xformers", r"/xformers/(flash_attn_3/)?[^/]*$", TORCH_EXTENSION),
    Project("flash_attn", r"/flash_attn_2_cuda[^/]*$", 'FLASH_ATTN_CUDA_ARCHS="{plain}"', 80),
    Project("bitsandbytes", r"/libbitsandbytes[^/]*$", '-DCOMPUTE_CAPABILITY="{plain}"', follows_torch=True),
    Project("ctranslate2", r"/(lib)?ctranslate2[^/]*$", '-DCUDA_ARCH_LIST="{dotted}"'),
)


def use_of(path: str, sm: int) -> Use | None:
    return next((each for each in _USES if sm in each.sms and re.search(each.pattern, path)), None)


def project_of(path: str) -> Project | None:
    return next((each for each in _PROJECTS if re.search(each.pattern, path)), None)
