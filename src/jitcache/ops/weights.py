"""`quantized_weight`: check a checkpoint's quantised layer, and repack it for `quantized_linear`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jitcache import structs
from jitcache.errors import ArgumentError
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import FLOATS, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner, shape_of
from jitcache.ops.framework.rows import ceil_div
from jitcache.ops.framework.variants import Variant
from jitcache.ops.gemm import FP8, SCALE_BLOCK
from jitcache.runtime.buffers import empty, from_ints, to_ints
from jitcache.runtime.config import Launch
from jitcache.structs import i32, i64
from jitcache.wording import plural, suggest

REPACK = Variant("the only one", "repack_weight", {})
PACK_FACTOR = 8  # nibbles in a word

_NAME = "quantized_weight"
_CHUNK = 32  # nibbles in a 16-byte load, which must all be of one group
_LARGEST = 1 << 18  # of K and N: beyond it a group's reciprocal is not exact
_IN_ORDER, _AWQ_ORDER = 0x76543210, 0x73625140
_EACH_NIBBLE = 0x11111111


class QuantizedWeight(NamedTuple):
    """What `quantized_weight` returns. Its fields are private."""

    values: Any
    scales: Any
    order: Any
    width: int
    group_size: int


class _Format(NamedTuple):
    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()
    zero_offset: int = 0  # added to each whole word of zero points


_FORMATS = {
    # GPTQModel takes 1 from all of a word's zero points at once, so one that is 0 borrows from its neighbour.
    "gptq": _Format(("qweight", "qzeros", "scales"), ("g_idx",), zero_offset=_EACH_NIBBLE),
    "gptq_v2": _Format(("qweight", "qzeros", "scales"), ("g_idx",)),
    "awq": _Format(("qweight", "qzeros", "scales")),
    "compressed-tensors": _Format(
        ("weight_packed", "weight_scale"), ("weight_zero_point", "weight_g_idx", "weight_shape")
    ),
    "fp8": _Format(("weight",), ("weight_scale", "weight_scale_inv", "input_scale")),
}


class Strides(NamedTuple):
    n: i64
    k: i64


class RepackLayout(NamedTuple):
    """As in kernels_src/repack_weight.cu."""

    weights: Strides
    zeros: Strides
    scales: Strides
    zero_offset: i64
    n: i32
    k: i32
    words: i32
    groups: i32
    packed_along_k: i32
    nibble_order: i32
    scale_row_shift: i32
    scale_type: i32


class _Source(NamedTuple):
    """A checkpoint's arrays, each viewed with the output channels first."""

    weights: Operand
    zeros: Operand | None
    scales: Operand
    zero_offset: int = 0
    scale_row_shift: int = 0


def _transposed(array: Operand) -> Operand:
    return array.view(array.shape[::-1], array.strides[::-1])


def _gptq_or_awq(planner: Planner, format: str, qweight: object, qzeros: object, scales: object, n: int) -> _Source:
    weights = planner.array("qweight", qweight, ["int32"], (None, n // PACK_FACTOR if format == "awq" else n))
    factors = planner.array("scales", scales, FLOATS, (None, n))
    zeros = planner.array("qzeros", qzeros, ["int32"], (None, None))
    planner.require(
        zeros.shape[1] * PACK_FACTOR == n, "qzeros", f"is {zeros.shape}, so these are not {n} channels of 4 bits"
    )
    planner.array("qzeros", qzeros, ["int32"], (factors.shape[0], None))
    return _Source(_transposed(weights), _transposed(zeros), _transposed(factors), _FORMATS[format].zero_offset)


def _compressed_tensors(planner: Planner, packed: object, zero_point: object, scale: object, n: int) -> _Source:
    weights = planner.array("weight_packed", packed, ["int32"], (n, None))
    scales = planner.array("weight_scale", scale, FLOATS, (n, None))
    if zero_point is None:
        return _Source(weights, None, scales, zero_offset=8 * _EACH_NIBBLE)
    return _Source(
        weights, planner.array("weight_zero_point", zero_point, ["int32"], (n // PACK_FACTOR, scales.shape[1])), scales
    )


def _fp8(planner: Planner, weight: object, name: str, scale: Operand | None) -> _Source:
    weights = planner.array("weight", weight, [FP8], (None, None))
    (n, k), single = weights.shape, isinstance(scale, Operand) and scale.size == 1
    scales = planner.array(name, scale.view((1, 1), (0, 0)) if scale and single else scale, FLOATS)
    if single or scales.shape in ((n,), (n, 1)):
        return _Source(weights, None, scales.view((n, 1), (scales.strides[0], 0)))
    blocks = ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)
    why = f"must have one element, the shape ({n}, 1), or {blocks} for blocks of {SCALE_BLOCK}; it is {scales.shape}"
    planner.require(scales.shape == blocks, name, why)
    return _Source(weights, None, scales, scale_row_shift=SCALE_BLOCK.bit_length() - 1)


def _plan(
    planner: Planner,
    out_scales: Operand,
    out: Operand | None,
    qweight: Operand | None,
    qzeros: Operand | None,
    scales: Operand | None,
    weight_packed: Operand | None,
    weight_zero_point: Operand | None,
    weight: Operand | None,
    weight_scale: Operand | None,
    weight_scale_inv: Operand | None,
    order: Operand | None,
    group_order: Operand | None,
    format_index: int,
    k: int,
) -> list[Launch]:
    format, (n, groups) = list(_FORMATS)[format_index], out_scales.shape
    if format == "compressed-tensors":
        source = _compressed_tensors(planner, weight_packed, weight_zero_point, weight_scale, n)
    elif format == "fp8":
        name = "weight_scale" if weight_scale_inv is None else "weight_scale_inv"
        source = _fp8(planner, weight, name, weight_scale or weight_scale_inv)
    else:
        source = _gptq_or_awq(planner, format, qweight, qzeros, scales, n)
    layout = RepackLayout(
        weights=Strides(*source.weights.strides),
        zeros=Strides(*source.zeros.strides) if source.zeros else Strides(0, 0),
        scales=Strides(*source.scales.strides),
        n=n,
        k=k,
        words=out.shape[1] if out else 0,
        groups=groups,
        packed_along_k=format != "awq",
        nibble_order=_AWQ_ORDER if format == "awq" else _IN_ORDER,
        zero_offset=source.zero_offset,
        scale_row_shift=source.scale_row_shift,
        scale_type=FLOATS.index(source.scales.dtype),
    )
    arguments = (out, out_scales, source.weights, source.zeros, source.scales, order, group_order, structs.pack(layout))
    return [REPACK.launch(*rows.spread(n, max(layout.words, groups)), arguments)]


_PLANNED = "qweight qzeros scales weight_packed weight_zero_point weight weight_scale weight_scale_inv".split()  # noqa: SIM905


@operator(Spec(_plan, ["out_scales", "out"], list, {}))
def quantized_weight(format: str, group_size: int | None = None, **tensors: Any) -> QuantizedWeight:
    """Check a quantised linear layer, and repack it on its device for `ops.quantized_linear`. Do this once, at load.

    Args:
        format: "gptq", "gptq_v2", "awq", "compressed-tensors" or "fp8".
        group_size: of a 4-bit layer, as in its checkpoint's settings; -1 for all of K. The last group may be short.
            Without it or a g_idx, the groups must be equal, and of a power of two.
        tensors: the layer's tensors, under their names in the checkpoint. docs/operators.md lists them.
    """
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    _check_names(format, tensors)
    first = _FORMATS[format].needed[0]
    like, label = tensors[first], f"{_NAME}: {first}"
    k, n, groups = _sizes(format, tensors)
    if format != "fp8":
        group_size, order, group_order = _grouping(tensors, k, groups, group_size)
    elif group_size is None:
        group_size, order, group_order = SCALE_BLOCK, None, None
    else:
        raise ArgumentError(f"{_NAME}: fp8 takes no group_size, since the shape of its scales says what they cover.")
    sorted_k = len(order) if order else k
    values = (
        None
        if format == "fp8"
        else empty(like, label, (n, ceil_div(sorted_k, _CHUNK) * _CHUNK // PACK_FACTOR), "int32")
    )
    scales = empty(like, label, (n, len(group_order) if group_order else groups), "float32")
    orders = [each and from_ints(like, label, each) for each in (order, group_order)]
    quantized_weight.run(scales, values, *map(tensors.get, _PLANNED), *orders, list(_FORMATS).index(format), sorted_k)
    return QuantizedWeight(like if values is None else values, scales, orders[0], k, group_size)


def _check_names(format: str, tensors: dict[str, Any]) -> None:
    if not isinstance(format, str) or format not in _FORMATS:
        hint = suggest(str(format), _FORMATS)
        raise ArgumentError(f"{_NAME}: the format {format!r} is not one of {', '.join(_FORMATS)}.{hint}")
    needed, optional, _ = _FORMATS[format]
    takes = f"It takes {', '.join(needed + optional)}."
    for name in tensors:
        if name not in needed + optional:
            raise ArgumentError(f"{_NAME}: {format} has no tensor {name!r}.{suggest(name, needed + optional)} {takes}")
    for name in needed:
        if name not in tensors:
            raise ArgumentError(f"{_NAME}: {format} needs {name}. {takes}")
    if format == "fp8" and ("weight_scale" in tensors) == ("weight_scale_inv" in tensors):
        raise ArgumentError(f"{_NAME}: fp8 needs either weight_scale or weight_scale_inv.")


def _sizes(format: str, tensors: dict[str, Any]) -> tuple[int, int, int]:
    """K, N and the number of groups. The plan checks that the other shapes agree."""

    def shape(name: str) -> Sequence[int]:
        return tuple(shape_of(tensors[name], f"{_NAME}: {name}", 2)[:2])

    if format == "fp8":
        n, k = shape("weight")
        scale: Sequence[int] = getattr(tensors.get("weight_scale", tensors.get("weight_scale_inv")), "shape", ())
        groups = scale[1] if len(scale) == 2 else 1
    elif format == "compressed-tensors":
        (n, words), groups = shape("weight_packed"), shape("weight_scale")[1]
        k = words * PACK_FACTOR
        if "weight_shape" in tensors:  # it is often left on the host
            stated = tensors["weight_shape"]
            stated = list(stated.tolist() if hasattr(stated, "tolist") else stated)
            if len(stated) != 2 or [stated[0], ceil_div(stated[1], PACK_FACTOR)] != [n, words]:
                raise ArgumentError(f"{_NAME}: weight_shape is {stated}, so weight_packed, {(n, words)}, is not 4-bit.")
            k = stated[1]
    else:
        k, (groups, n) = shape("qweight")[0] * (1 if format == "awq" else PACK_FACTOR), shape("scales")
    if n % PACK_FACTOR or not all(0 < size <= _LARGEST for size in (k, n, groups)):
        raise ArgumentError(
            f"{_NAME}: this layer has K = {k}, N = {n} and {groups} groups. N must be a multiple of {PACK_FACTOR}, "
            f"and each from 1 to {_LARGEST}."
        )
    return k, n, groups


def _group_size(k: int, groups: int, given: Any) -> int:
    """That of groups which lie in order along K."""
    if given is None:
        size = k // groups
        if groups > 1 and (k % groups or size.bit_count() != 1):  # 192 may be 96 + 96, or 128 + 64
            raise ArgumentError(
                f"{_NAME}: the shapes do not tell the size of {groups} groups along K = {k}. "
                "Pass group_size=, from the checkpoint's quantisation settings."
            )
    else:
        size = k if given == -1 else min(int(given), k)
        if ceil_div(k, size) != groups:
            raise ArgumentError(
                f"{_NAME}: group_size={given} makes {plural(ceil_div(k, size), 'group')} along K = {k}, "
                f"but the scales are for {groups}."
            )
    if groups > 1 and size % _CHUNK:
        raise ArgumentError(f"{_NAME}: {groups} groups along K = {k} do not each have a multiple of {_CHUNK}.")
    return size


def _grouping(
    tensors: dict[str, Any], k: int, groups: int, given: Any
) -> tuple[int, list[int] | None, list[int] | None]:
    """The group size, and, for act-order, the old k of each new one and the old group of each new one."""
    if given is not None and not (hasattr(given, "__index__") and (given > 0 or given == -1)):
        raise ArgumentError(f"{_NAME}: group_size must be a positive integer, or -1 for all of K; not {given!r}.")
    name = "g_idx" if "g_idx" in tensors else "weight_g_idx"
    if name not in tensors:
        return _group_size(k, groups, given), None, None

    group_of = to_ints(tensors[name], f"{_NAME}: {name}")
    if len(group_of) != k or not 0 <= min(group_of) <= max(group_of) < groups:
        raise ArgumentError(f"{_NAME}: {name} must have {k} numbers from 0 to {groups - 1}.")
    members: list[list[int]] = [[] for _ in range(groups)]
    for index, group in enumerate(group_of):
        members[group].append(index)
    size = len(members[0])
    is_regular = (
        size and size % _CHUNK == 0 and all(len(each) == size for each in members[:-1]) and len(members[-1]) <= size
    )
    if groups == 1 or is_regular:
        order = [index for each in members for index in each]
        return size, None if order == list(range(k)) else order, None
    # A tensor-parallel shard has a different share of each group. Pad each to whole chunks, and make those the groups.
    order, group_order = [], []
    for group, each in enumerate(members):
        order += each + [-1] * (-len(each) % _CHUNK)
        group_order += [group] * ceil_div(len(each), _CHUNK)
    return _CHUNK, order, group_order
