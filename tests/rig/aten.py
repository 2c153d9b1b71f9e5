"""Give torch's CUDA operators their CPU kernels, over the same memory. Its own CUDA kernels come without PTX."""

import ctypes
import inspect
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from jitcache.tracing import outside_graphs

# These launch no kernel, and are the ones that allocate.
_KEPT = ("empty", "resize", "set_", "as_strided", "view", "_reshape_alias", "unfold", "record_stream", "is_", "_pin")
_TAKE_HOST_TENSORS = ("index.", "_index_put", "index_put", "copy_")
_library = torch.library.Library("aten", "IMPL")
_cuda = ctypes.CDLL("libcuda.so.1")
_cuda.cudaGetErrorString.restype = ctypes.c_char_p


def adapt(module: ModuleType) -> None:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = [name.removeprefix("aten::") for name in names if name.startswith("aten::")]
    kernels = {name: _on_the_cpu(name) for name in names if not name.startswith(_KEPT)}
    kernels |= {
        "copy_": _copy,
        **{name: _widening(kernels[name]) for name in ("_softmax", "_log_softmax")},
        "_scaled_dot_product_flash_attention": _flash_attention,
        "_scaled_dot_product_efficient_attention": _efficient_attention,
        "_scaled_dot_product_cudnn_attention": _needs_hardware,
    }
    takes_flag = "allow_override" in inspect.signature(_library.impl).parameters  # an old torch always allows it
    override = {"allow_override": True} if takes_flag else {}
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            _library.impl(name, outside_graphs(kernel), "CUDA", **override)
    torch.backends.cuda.enable_cudnn_sdp(False)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same bytes. Like a graph's node, it does not keep them alive."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    memory = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=torch.uint8)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(memory.untyped_storage(), *layout)


def enqueue(work: Callable[[], object]) -> None:
    """Stand in for a launch. Like torch's own, it reports the error that an earlier launch left behind."""
    from rig.runtime import RUNTIME

    if error := _cuda.cudaGetLastError():
        raise RuntimeError(f"CUDA error: {_cuda.cudaGetErrorString(error).decode()}")
    RUNTIME._bind()
    RUNTIME.enqueue(torch.cuda.current_stream().cuda_stream, torch.inference_mode()(work))


def _copy(destination: torch.Tensor, source: torch.Tensor | float, non_blocking: bool = False) -> torch.Tensor:
    target, origin = alias(destination), tree_map_only(torch.Tensor, alias, source)
    enqueue(lambda: target.copy_(origin))
    return destination


def _widening(softmax: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Only CUDA's kernel turns float16 into float32 itself."""
    return lambda x, dim, half_to_float: softmax(x.float() if half_to_float else x, dim, False)


def _on_the_cpu(name: str) -> Callable[..., Any]:
    def kernel(*arguments: Any, **keywords: Any) -> Any:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        wanted = zip(op._schema.arguments, arguments, strict=False)
        if any(str(each.type) == "Tensor" and isinstance(value, int | float) for each, value in wanted):
            op = op.overloadpacket  # the dispatcher has unwrapped a number
        tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, torch.Tensor)]
        devices = {each.device for each in tensors if each.is_cuda or each.dim()}
        if len(devices) > 1 and not name.startswith(_TAKE_HOST_TENSORS):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {devices}")
        device = next((each.device for each in tensors if each.is_cuda), keywords.get("device"))
        return _run(op, arguments, keywords, device)

    return kernel


def _run(op: Any, arguments: Any, keywords: Any, device: torch.device) -> Any:
    originals = {}

    def moved(convert: Callable[[torch.Tensor], torch.Tensor], place: str) -> Any:
        def one(value: Any) -> Any:
            if isinstance(value, torch.Generator) and value.device.type == "cuda":
                return None  # the CPU's own takes its place
            if not isinstance(value, torch.Tensor):
                return torch.device(place) if isinstance(value, torch.device) else value
            originals[id(converted := convert(value))] = value
            return converted

        return tree_map(one, (arguments, keywords))

    def placed(result: torch.Tensor) -> torch.Tensor:
        if id(result) not in originals:
            return torch.empty_like(result, device=device)
        original = originals[id(result)]
        return original if original.shape == result.shape else original.resize_(result.shape)

    on_host, host_keywords = moved(alias, "cpu")
    capturing = torch.cuda.is_current_stream_capturing()
    if capturing:  # nothing runs yet, so only shapes can be known
        shapes, shape_keywords = moved(lambda each: each.to("meta") if each.is_cuda else each, "meta")
        found = op(*shapes, **shape_keywords)
    else:
        found = op(*on_host, **host_keywords)
    results = tree_map_only(torch.Tensor, placed, found)
    targets = tree_map_only(torch.Tensor, alias, results)

    def deliver() -> None:
        values = op(*on_host, **host_keywords) if capturing else found
        for target, value in zip(tree_leaves(targets), tree_leaves(values), strict=True):
            if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                target.copy_(value)

    enqueue(deliver)
    return results


def _attention(query, key, value, bias, is_causal, scale) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and an empty tensor for each result that only a backward pass reads."""
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}
    out, _ = torch.ops.aten._scaled_dot_product_attention_math(query, key, value, bias, **options)
    return out, query.new_empty(0)


def _flash_attention(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    out, unused = _attention(query, key, value, None, is_causal, scale)
    return out, unused, None, None, query.shape[2], key.shape[2], unused, unused, unused


def _efficient_attention(query, key, value, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    out, unused = _attention(query, key, value, bias, is_causal, scale)
    return out, unused, unused, unused


def _needs_hardware(*arguments: Any, **keywords: Any) -> None:
    raise RuntimeError("cuDNN needs a real GPU")
