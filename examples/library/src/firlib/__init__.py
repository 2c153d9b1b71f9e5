"""A causal FIR filter for torch, with gradients."""

import functools
from pathlib import Path

import torch

import jitcache

__all__ = ["TAPS", "fir"]

TAPS = 8  # kTaps in fir.cu

if (_cubins := Path(__file__).with_name("cubins")).is_dir():  # an editable install has none
    jitcache.add_prebuilt(_cubins)


def fir(x: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
    """Filter the last dimension: y[i] is the sum over k of taps[k] * x[i - k], with zeros before the start.

    The taps go through a `__constant__` variable, so calls that overlap on two streams must use the same taps.

    Args:
        x: float32 or float16.
        taps: `TAPS` float32 values, on the same device.
    """
    return _filter(x, taps, transposed=False)


@functools.cache
def _module(dtype: torch.dtype, unroll: int) -> jitcache.Module:
    return jitcache.module("firlib:kernels/fir.cu", T=dtype, Unroll=unroll)


# Sizes within a power of two share a result. A frozen process that has no result takes the first of each list.
@jitcache.autotune(space={"unroll": [4, 1], "block": [256, 128]}, key=lambda name, x: (name, x.numel().bit_length()))
def _launch(name, out, x, taps, *, unroll, block):
    module, tile = _module(x.dtype, unroll), unroll * block
    module.write("taps", taps)
    module[name][(x.numel() + tile - 1) // tile, block](out, x, x.numel(), x.shape[-1])


@jitcache.custom_op("firlib::filter")
def _filter(x: torch.Tensor, taps: torch.Tensor, transposed: bool) -> torch.Tensor:
    out = x.new_empty(x.shape)
    _launch("backward" if transposed else "forward", out, x.contiguous(), taps.contiguous())
    return out


@_filter.register_fake
def _(x, taps, transposed):
    return x.new_empty(x.shape)


def _save(ctx, inputs, output):
    x, taps, ctx.transposed = inputs
    ctx.save_for_backward(x, taps)


def _backward(ctx, grad):
    """torch.compile traces this, so it calls the op and launches nothing itself."""
    x, taps = ctx.saved_tensors
    grad_x = grad_taps = None
    if ctx.needs_input_grad[0]:
        grad_x = _filter(grad, taps, not ctx.transposed)
    if ctx.needs_input_grad[1]:
        early, late = (grad.float(), x.float()) if ctx.transposed else (x.float(), grad.float())
        grad_taps = torch.stack([(early[..., : -k or None] * late[..., k:]).sum() for k in range(TAPS)])
    return grad_x, grad_taps, None


_filter.register_autograd(_backward, setup_context=_save)
