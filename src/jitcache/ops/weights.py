"""`quantized_weight`: check a checkpoint's quantised layer or experts, and repack them for the operators."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jitcache import structs
from jitcache.dtypes import ITEMSIZE
from jitcache.errors import ArgumentError
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import FLOATS, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner, shape_of
from jitcache.ops.framework.rows import ceil_div
from jitcache.ops.framework.variants import Variant
from jitcache.ops.gemm import FP8, SCALE_BLOCK
from jitcache.runtime.arrays import dense_strides
from jitcache.runtime.buffers import empty, from_ints, to_ints
from jitcache.runtime.config import Launch
from jitcache.structs import i32, i64
from jitcache.wording import plural, suggest

REPACK = Variant("the only one", "repack_weight", {})

_NAME = "quantized_weight"
_STORED_AS = {4: "int32", 8: "uint8"}  # the dtype of the repacked values, which is all that tells their bits
_GROUP_STEP = 16  # the size of a group is a multiple of this
_N_STEP = 8  # and N of this
_RUN = 32  # the size of the groups that uneven ones are cut into
_LARGEST = 1 << 18  # of K and N: beyond it a group's reciprocal is not exact
_IN_ORDER, _AWQ_ORDER = 0x76543210, 0x73625140


class QuantizedWeight(NamedTuple):
    """What `quantized_weight` returns. Its fields are private."""

    values: Any  # (N, K), packed along K. For experts, this and the scales have a leading E.
    scales: Any  # (N, groups), each with its zero point
    order: Any  # for act-order, the input column of each k, or -1 for padding; one expert's follow another's
    width: int  # of the input
    group_size: int


def pack_factor(bits: int) -> int:
    """How many values a checkpoint packs in one int32."""
    return 32 // bits


class _Format(NamedTuple):
    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()
    bits: tuple[int, ...] = tuple(_STORED_AS)


_FORMATS = {
    "gptq": _Format(("qweight", "qzeros", "scales"), ("g_idx",)),
    "gptq_v2": _Format(("qweight", "qzeros", "scales"), ("g_idx",)),
    "awq": _Format(("qweight", "qzeros", "scales"), bits=(4,)),
    "compressed-tensors": _Format(
        ("weight_packed", "weight_scale"), ("weight_zero_point", "weight_g_idx", "weight_shape")
    ),
    "fp8": _Format(("weight",), ("weight_scale", "weight_scale_inv", "input_scale")),
}


class Strides(NamedTuple):
    expert: i64
    n: i64
    k: i64


class RepackLayout(NamedTuple):
    """As in kernels_src/repack_weight.cu."""

    weights: Strides
    zeros: Strides
    scales: Strides
    zero_offset: i64
    experts: i32
    n: i32
    k: i32
    words: i32
    groups: i32
    bits: i32
    packed_along_k: i32
    field_order: i32
    scale_row_shift: i32
    scale_type: i32


class _Source(NamedTuple):
    """A checkpoint's arrays, each viewed with the output channels before K."""

    weights: Operand
    zeros: Operand | None
    scales: Operand
    zero_offset: int = 0  # added to each whole word of zero points
    scale_row_shift: int = 0


def _strided(
    planner: Planner, name: str, value: object, dtypes: Collection[str], shape: Sequence[int | None]
) -> Operand:
    """Check for an array as `Planner.array` does, but with any strides."""
    if not isinstance(value, Operand):
        return planner.array(name, value, dtypes)  # which refuses it
    planner.array(name, value.view(value.shape, dense_strides(value.shape)), dtypes, shape)
    return value


def _transposed(array: Operand) -> Operand:
    (*experts, first, last), (*expert_stride, outer, inner) = array.shape, array.strides
    return array.view((*experts, last, first), (*expert_stride, inner, outer))


def _strides(array: Operand | None) -> Strides:
    return Strides(*(0, *array.strides)[-3:]) if array else Strides(0, 0, 0)


def _in_each_field(value: int, bits: int) -> int:
    return sum(value << shift for shift in range(0, 32, bits))


def _gptq_or_awq(
    planner: Planner, format: str, bits: int, qweight: object, qzeros: object, scales: object, shape: Sequence[int]
) -> _Source:
    *experts, n = shape
    words = n // pack_factor(bits)
    weights = _strided(planner, "qweight", qweight, ["int32"], (*experts, None, words if format == "awq" else n))
    factors = _strided(planner, "scales", scales, FLOATS, (*experts, None, n))
    zeros = _strided(planner, "qzeros", qzeros, ["int32"], (*factors.shape[:-1], words))
    # GPTQModel takes 1 from all of a word's zero points at once, so one that is 0 borrows from its neighbour.
    offset = _in_each_field(1, bits) if format == "gptq" else 0
    return _Source(_transposed(weights), _transposed(zeros), _transposed(factors), offset)


def _compressed_tensors(
    planner: Planner, bits: int, packed: object, zero_point: object, scale: object, shape: Sequence[int]
) -> _Source:
    weights = _strided(planner, "weight_packed", packed, ["int32"], (*shape, None))
    scales = _strided(planner, "weight_scale", scale, FLOATS, (*shape, None))
    if zero_point is None:
        return _Source(weights, None, scales, zero_offset=_in_each_field(1 << bits - 1, bits))
    *experts, n, groups = scales.shape
    zeros = _strided(planner, "weight_zero_point", zero_point, ["int32"], (*experts, n // pack_factor(bits), groups))
    return _Source(weights, zeros, scales)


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
    bits: int,
    k: int,
) -> list[Launch]:
    format, (*channels, groups) = list(_FORMATS)[format_index], out_scales.shape
    if format == "compressed-tensors":
        source = _compressed_tensors(planner, bits, weight_packed, weight_zero_point, weight_scale, channels)
    elif format == "fp8":
        name = "weight_scale" if weight_scale_inv is None else "weight_scale_inv"
        source = _fp8(planner, weight, name, weight_scale or weight_scale_inv)
    else:
        source = _gptq_or_awq(planner, format, bits, qweight, qzeros, scales, channels)
    layout = RepackLayout(
        weights=_strides(source.weights),
        zeros=_strides(source.zeros),
        scales=_strides(source.scales),
        zero_offset=source.zero_offset,
        experts=math.prod(channels[:-1]),
        n=channels[-1],
        k=k,
        words=out.shape[-1] * out.itemsize // 4 if out else 0,
        groups=groups,
        bits=bits,
        packed_along_k=format != "awq",
        field_order=_AWQ_ORDER if format == "awq" else _IN_ORDER,
        scale_row_shift=source.scale_row_shift,
        scale_type=FLOATS.index(source.scales.dtype),
    )
    arguments = (out, out_scales, source.weights, source.zeros, source.scales, order, group_order, structs.pack(layout))
    return [REPACK.launch(*rows.spread(math.prod(channels), max(layout.words, groups)), arguments)]


_PLANNED = "qweight qzeros scales weight_packed weight_zero_point weight weight_scale weight_scale_inv".split()  # noqa: SIM905


class _Sizes(NamedTuple):
    experts: tuple[int, ...]  # (E,), or nothing for a linear layer
    k: int
    n: int
    groups: int


class _Grouping(NamedTuple):
    """The groups along the repacked K. In each list, one expert's numbers follow another's."""

    size: int
    k: int
    groups: int
    order: list[int] | None = None  # the old k of each new one, or -1 for padding
    group_order: list[int] | None = None  # the old group of each new one


@operator(Spec(_plan, ["out_scales", "out"], list, {}))
def quantized_weight(format: str, group_size: int | None = None, bits: int = 4, **tensors: Any) -> QuantizedWeight:
    """Check a quantised layer, and repack it on its device for `ops.quantized_linear`. Do this once, at load.

    Integer tensors that all have one more leading dimension, for the experts, give a weight for `ops.fused_experts`.

    Args:
        format: "gptq", "gptq_v2", "awq", "compressed-tensors" or "fp8".
        group_size: of an integer layer, as in its checkpoint's settings; -1 for all of K. The last group may be short.
            Without it or a g_idx, the groups must be equal, and of a power of two.
        bits: of each integer weight, 4 or 8. FP8 ignores it.
        tensors: the layer's tensors, under their names in the checkpoint. docs/operators.md lists them.
    """
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    _check_names(format, tensors)
    _check_bits(format, bits)
    first, bits = _FORMATS[format].needed[0], int(bits)
    like, label = tensors[first], f"{_NAME}: {first}"
    sizes = _sizes(format, bits, tensors)
    channels = (*sizes.experts, sizes.n)
    if format != "fp8":
        grouping, dtype = _grouping(tensors, sizes, group_size), _STORED_AS[bits]
        row_bytes = ceil_div(grouping.k * bits, 8 * rows.VECTOR_BYTES) * rows.VECTOR_BYTES
        values = empty(like, label, (*channels, row_bytes // ITEMSIZE[dtype]), dtype)
    elif group_size is None:
        grouping, values = _Grouping(SCALE_BLOCK, sizes.k, sizes.groups), None
    else:
        raise ArgumentError(f"{_NAME}: fp8 takes no group_size, since the shape of its scales says what they cover.")
    scales = empty(like, label, (*channels, grouping.groups), "float32")
    orders = [each and from_ints(like, label, each) for each in (grouping.order, grouping.group_order)]
    numbers = list(_FORMATS).index(format), bits, grouping.k
    quantized_weight.run(scales, values, *map(tensors.get, _PLANNED), *orders, *numbers)
    return QuantizedWeight(like if values is None else values, scales, orders[0], sizes.k, grouping.size)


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


def _check_bits(format: str, bits: Any) -> None:
    served = _FORMATS[format].bits
    if not hasattr(bits, "__index__") or bits not in served:
        listed = " or ".join(map(str, served))
        raise ArgumentError(f"{_NAME}: there are kernels for {format} weights of {listed} bits, not bits={bits!r}.")


def _sizes(format: str, bits: int, tensors: dict[str, Any]) -> _Sizes:
    """Read the sizes from the shapes, and name the likely cause if those disagree. The plan checks the rest."""

    def shape(name: str) -> tuple[int, ...]:
        return tuple(shape_of(tensors[name], f"{_NAME}: {name}", 2))

    first = _FORMATS[format].needed[0]
    *experts, height, width = shape(first)
    if format == "fp8" and experts:
        raise ArgumentError(
            f"{_NAME}: weight is {shape(first)}, but must have two dimensions. "
            "FP8 experts need no repacking: give them to fused_experts as they are, with w1_scale and w2_scale."
        )
    if len(experts) > 1 or 0 in experts:
        raise ArgumentError(f"{_NAME}: {first} is {shape(first)}, which is neither one layer nor a stack of experts.")
    if format == "fp8":
        scale: Sequence[int] = getattr(tensors.get("weight_scale", tensors.get("weight_scale_inv")), "shape", ())
        n, k, groups = height, width, scale[1] if len(scale) == 2 else 1
    elif format == "compressed-tensors":
        n, k, groups = height, _stated_k(tensors, height, width, bits), shape("weight_scale")[-1]
    else:
        k, (groups, n) = height * (1 if format == "awq" else pack_factor(bits)), shape("scales")[-2:]
        # AWQ's GEMV layout has the channels first, and its fast one does not pack the zero points.
        if format == "awq" and (height == groups > 1 or shape("qzeros") == shape("scales")):
            raise ArgumentError(
                f"{_NAME}: qweight is {shape(first)} and scales {shape('scales')}, as in AWQ's GEMV layouts. "
                'Only its GEMM layout is served, which a checkpoint states as "version": "gemm".'
            )
        _check_packing("qzeros", shape("qzeros"), shape("qzeros")[-1], n, "channels", bits)
    if n % _N_STEP or not all(0 < size <= _LARGEST for size in (k, n, groups)):
        raise ArgumentError(
            f"{_NAME}: this layer has K = {k}, N = {n} and {groups} groups. N must be a multiple of {_N_STEP}, "
            f"and each from 1 to {_LARGEST}."
        )
    return _Sizes(tuple(experts), k, n, groups)


def _check_packing(name: str, shape: Sequence[int], words: int, count: int, what: str, bits: int) -> None:
    """Check that so many words hold `count` values, and say what bits they would have if not these."""
    if ceil_div(count * bits, 32) == words:
        return
    fitting = [each for each in range(1, 9) if ceil_div(count * each, 32) == words]
    hint = ""
    if len(fitting) == 1:
        advice = f"pass bits={fitting[0]}" if fitting[0] in _STORED_AS else "there are no kernels for that"
        hint = f" It fits {fitting[0]}-bit weights: {advice}."
    raise ArgumentError(f"{_NAME}: {name} is {shape}, so these are not {count} {what} of {bits} bits.{hint}")


def _stated_k(tensors: dict[str, Any], n: int, words: int, bits: int) -> int:
    """K of a compressed-tensors layer, whose last word may be part full. Experts may each state their shape."""
    if "weight_shape" not in tensors:
        return words * pack_factor(bits)
    stated = tensors["weight_shape"]  # it is often left on the host
    stated = list(stated.tolist() if hasattr(stated, "tolist") else stated)
    if stated and isinstance(stated[0], list) and all(each == stated[0] for each in stated):
        stated = stated[0]
    if len(stated) != 2 or stated[0] != n:
        raise ArgumentError(f"{_NAME}: weight_shape is {stated}, but must be [{n}, K] to agree with weight_packed.")
    k = int(stated[1])
    _check_packing("weight_packed", tuple(tensors["weight_packed"].shape), words, k, "columns", bits)
    return k


def _group_size(k: int, groups: int, given: Any) -> int:
    """Work out the size of groups that lie in order along K."""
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
    if groups > 1 and size % _GROUP_STEP:
        raise ArgumentError(f"{_NAME}: {groups} groups along K = {k} do not each have a multiple of {_GROUP_STEP}.")
    return size


def _grouping(tensors: dict[str, Any], sizes: _Sizes, given: Any) -> _Grouping:
    """Sort K by group if the layer has act-order, so that each group is one run of it."""
    if given is not None and not (hasattr(given, "__index__") and (given > 0 or given == -1)):
        raise ArgumentError(f"{_NAME}: group_size must be a positive integer, or -1 for all of K; not {given!r}.")
    name, (_, k, _, groups) = "g_idx" if "g_idx" in tensors else "weight_g_idx", sizes
    if name not in tensors:
        return _Grouping(_group_size(k, groups, given), k, groups)

    layers = _group_members(tensors[name], name, sizes)
    size = len(layers[0][0])
    lengths = [size] * (groups - 1) + [k - size * (groups - 1)]
    is_regular = size and size % _GROUP_STEP == 0 and lengths[-1] <= size
    if groups == 1 or (is_regular and all(list(map(len, members)) == lengths for members in layers)):
        order = [index for members in layers for each in members for index in each]
        return _Grouping(size, k, groups, None if order == list(range(k)) * len(layers) else order)

    # A tensor-parallel shard has a different share of each group. Cut each into padded runs, and make those the groups.
    runs = [
        [
            (group, each[start : start + _RUN])
            for group, each in enumerate(members)
            for start in range(0, len(each), _RUN)
        ]
        for members in layers
    ]
    most, order, group_order = max(map(len, runs)), [], []
    for own in runs:
        for group, run in own + [(0, [])] * (most - len(own)):
            order += run + [-1] * (_RUN - len(run))
            group_order.append(group)
    return _Grouping(_RUN, most * _RUN, most, order, group_order)


def _group_members(g_idx: Any, name: str, sizes: _Sizes) -> list[list[list[int]]]:
    """Read from the device which k are in each group, for each expert or for the one layer."""
    label, wanted = f"{_NAME}: {name}", (*sizes.experts, sizes.k)
    fits = tuple(shape_of(g_idx, label)) == wanted
    group_of = to_ints(g_idx.reshape(-1) if sizes.experts else g_idx, label)
    if not fits or not 0 <= min(group_of) <= max(group_of) < sizes.groups:
        count = " x ".join(map(str, wanted))
        raise ArgumentError(f"{label} must have {count} numbers from 0 to {sizes.groups - 1}.")

    @functools.cache  # without act-order, every expert's are the same
    def members(own: tuple[int, ...]) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in range(sizes.groups)]
        for index, group in enumerate(own):
            found[group].append(index)
        return found

    return [members(tuple(group_of[start : start + sizes.k])) for start in range(0, len(group_of), sizes.k)]
