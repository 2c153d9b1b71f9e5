"""Normalisation over the last dimension."""

from typing import Any

from jitcache.ops import rows
from jitcache.ops.call import Call, Launch
from jitcache.ops.dispatch import launches
from jitcache.ops.operator import FLOATS, Axis, operator
from jitcache.ops.rows import WARP, ceil_div
from jitcache.ops.variants import Ladder, Variant
from jitcache.runtime.arrays import Array
from jitcache.runtime.buffers import empty

# As in kernels_src/include/norm.cuh.
_MAX_THREADS = 1024
_HELD = {True: 4, False: 8}  # the packs that a thread keeps in registers, on the wide and the narrow path

_USUAL_THREADS = 256


def _ladders(dtype: str) -> list[Ladder]:
    return [
        [
            Variant("16-byte accesses", "rmsnorm", {"T": dtype, "Wide": True}, when=("aligned",)),
            Variant("single elements", "rmsnorm", {"T": dtype, "Wide": False}),
        ]
    ]


def _shape(input: Array, wide: bool) -> tuple[int, tuple[int, int]]:
    """A row gets enough threads to stay in their registers; short rows share a block."""
    packs = input.shape[-1] * input.itemsize // rows.VECTOR_BYTES if wide else input.shape[-1]
    if packs <= WARP:
        threads = 1 << (packs - 1).bit_length()
    else:
        wanted = max(ceil_div(packs, _HELD[wide]), min(packs, _USUAL_THREADS))
        threads = min(ceil_div(wanted, WARP) * WARP, _MAX_THREADS)
    rows_per_block = max(_USUAL_THREADS // threads, 1)
    return ceil_div(rows.count(input), rows_per_block), (threads, rows_per_block)


def _plan(call: Call, input: Array, weight: Array, eps: float, out: Array) -> list[Launch]:
    call.array("input", input, FLOATS)
    call.array("weight", weight, [input.dtype], input.shape[-1:])
    call.output("out", out, [input.dtype], input.shape)
    call.apart("out", out, "input", input, may_be_same=True)
    call.apart("out", out, "weight", weight)
    eps = call.number("eps", eps, least=0)
    if input.size == 0:
        return []
    wide = rows.aligned(input, weight, out)
    variant = call.select(call.ladders(_ladders, dtype=input.dtype)[0], aligned=wide)
    layout = rows.describe(call, "input", input, out)
    return [Launch(variant, *_shape(input, wide), (out, input, weight, layout, input.shape[-1], eps))]


_launch = launches("rmsnorm", _plan, mutates=["out"])


@operator(_ladders, dtype=Axis(FLOATS))
def rmsnorm(input: Any, weight: Any, eps: float = 1e-6, out: Any = None) -> Any:
    """`input / sqrt(mean(input ** 2) + eps) * weight`, over the last dimension."""
    if out is None:
        out = empty(input, "rmsnorm: input")
    _launch(input, weight, eps, out)
    return out
