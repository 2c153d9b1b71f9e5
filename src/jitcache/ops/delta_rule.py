"""The gated delta rule: the linear attention of Qwen3.5 and Qwen3-Next."""

from typing import Any, NamedTuple

from jitcache import structs
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import HALVES, Axis, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner, shape_of
from jitcache.ops.framework.variants import Candidates, Variant
from jitcache.runtime.buffers import empty
from jitcache.runtime.config import Launch
from jitcache.structs import f32, i32, i64
from jitcache.templates.builtin import constant

_NAME = "gated_delta_rule"
_STATE_ROWS, _TEAM_ROWS, _LANE_COLUMNS = (
    constant(f"{_NAME}.cu", name) for name in ("kStateRows", "kTeamRows", "kLaneColumns")
)
SIZES = range(32, 257, 32)  # of keys and of values
_KERNEL_SIZES = 128, 256  # a smaller key is padded


class HeadStrides(NamedTuple):
    token: i64
    head: i64


class DeltaRuleLayout(NamedTuple):
    """As in kernels_src/gated_delta_rule.cu."""

    q: HeadStrides
    k: HeadStrides
    v: HeadStrides
    out: HeadStrides
    g_stride: i64
    beta_stride: i64
    slot_stride: i64
    state_head_stride: i64
    state_row_stride: i64
    indices_stride: i64
    tokens: i32
    key_size: i32
    heads_per_key: i32
    first_slot: i32
    slots: i32
    token_slots: i32
    g_is_f32: i32
    beta_is_f32: i32
    a_log_is_f32: i32
    dt_bias_is_f32: i32
    normalizes: i32
    scale: f32


def _candidates(dtype: str, key_size: int) -> list[Candidates]:
    most = next(each for each in _KERNEL_SIZES if key_size <= each)
    return [[Variant(f"keys of up to {most}", _NAME, {"T": dtype, "MaxK": most})]]


def _token_slots(planner: Planner, indices: Operand | None, accepted: Operand | None, sequences: int) -> int:
    """Check the arrays that name the sequences' slots. Return how many each has for its tokens, or 0 for one in all."""
    is_per_token = isinstance(indices, Operand) and len(indices.shape) > 1
    if isinstance(indices, Operand) and len(indices.shape) == 1:  # it may be a column of a block table
        indices = indices.view((*indices.shape, 1), (*indices.strides, 1))
    if accepted is not None:
        planner.require(is_per_token, "num_accepted_tokens", "needs state_indices with a slot for each token")
    for name, array, shape in ("state_indices", indices, (None, None)), ("num_accepted_tokens", accepted, (None,)):
        if array is not None:
            count = planner.array(name, array, ["int32"], shape).shape[0] * (array.size > 0)
            planner.require(count >= sequences, name, f"covers {count} sequences, but cu_seqlens has {sequences}")
    return indices.shape[1] if indices and is_per_token else 0


def _plan(
    planner: Planner,
    q: Operand,
    k: Operand,
    v: Operand,
    g: Operand,
    beta: Operand,
    state: Operand,
    cu_seqlens: Operand,
    state_indices: Operand | None,
    num_accepted_tokens: Operand | None,
    A_log: Operand | None,
    dt_bias: Operand | None,
    scale: float,
    use_qk_l2norm: bool,
    first_slot: int,
    out: Operand,
) -> list[Launch]:
    tokens, key_heads, key_size = planner.array("q", q, HALVES, (None, None, None)).shape
    planner.array("k", k, [q.dtype], q.shape)
    _, heads, value_size = planner.array("v", v, [q.dtype], (tokens, None, None)).shape
    for name, size in ("q", key_size), ("v", value_size):
        planner.require(size in SIZES, name, f"has heads of {size}, which must be a multiple of 32 up to {SIZES[-1]}")
    is_grouped = 0 < key_heads <= heads and heads % key_heads == 0
    planner.require(is_grouped, "v", f"has {heads} heads, which is not a multiple of the {key_heads} of q")
    floats = ["float32", q.dtype]
    planner.array("g", g, floats, (tokens, heads))
    planner.array("beta", beta, floats, (tokens, heads))
    if A_log is not None or dt_bias is not None:
        planner.array("A_log", A_log, floats, (heads,))
        planner.array("dt_bias", dt_bias, floats, (heads,))
    slots = planner.output("state", state, ["float32"], (None, heads, value_size, key_size)).shape[0]
    planner.require(rows.aligned(state), "state", f"must have rows that are aligned to {rows.VECTOR_BYTES} bytes")
    planner.output("out", out, [q.dtype], v.shape)
    sequences = planner.array("cu_seqlens", cu_seqlens, ["int32"], (None,)).size - 1
    token_slots = _token_slots(planner, state_indices, num_accepted_tokens, sequences)
    planner.require(state_indices or slots >= sequences, "state", f"has {slots} slots for {sequences} sequences")
    layout = DeltaRuleLayout(
        q=HeadStrides(*q.strides[:2]),
        k=HeadStrides(*k.strides[:2]),
        v=HeadStrides(*v.strides[:2]),
        out=HeadStrides(*out.strides[:2]),
        g_stride=g.strides[0],
        beta_stride=beta.strides[0],
        slot_stride=state.strides[0],
        state_head_stride=state.strides[1],
        state_row_stride=state.strides[2],
        indices_stride=state_indices.strides[0] if state_indices else 0,
        tokens=tokens,
        key_size=key_size,
        heads_per_key=heads // key_heads,
        first_slot=planner.integer("first_slot", first_slot, least=0),
        slots=slots,
        token_slots=token_slots,
        g_is_f32=_is_f32(g),
        beta_is_f32=_is_f32(beta),
        a_log_is_f32=_is_f32(A_log),
        dt_bias_is_f32=_is_f32(dt_bias),
        normalizes=bool(use_qk_l2norm),
        scale=planner.number("scale", scale),
    )
    if not tokens or sequences < 1:
        return []
    variant = planner.select(planner.candidates(dtype=q.dtype, key_size=key_size)[0])
    threads = _STATE_ROWS // _TEAM_ROWS * int(variant.params["MaxK"]) // _LANE_COLUMNS
    arrays = out, state, q, k, v, g, beta, A_log, dt_bias, cu_seqlens, state_indices, num_accepted_tokens
    return [variant.launch((sequences, heads, value_size // _STATE_ROWS), threads, (*arrays, structs.pack(layout)))]


def _is_f32(array: Operand | None) -> bool:
    return array is not None and array.dtype == "float32"


@operator(Spec(_plan, ["state", "out"], _candidates, {"dtype": Axis(HALVES), "key_size": Axis(SIZES, _KERNEL_SIZES)}))
def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    cu_seqlens: Any,
    state_indices: Any = None,
    scale: float | None = None,
    use_qk_l2norm: bool = False,
    out: Any = None,
    *,
    A_log: Any = None,
    dt_bias: Any = None,
    num_accepted_tokens: Any = None,
    first_slot: int = 0,
) -> Any:
    """Linear attention. For each token, S = S * exp(g); S += beta * (v - S k) k^T; and the result is scale * S q.

    Args:
        q, k: (tokens, key_heads, K).
        v: (tokens, heads, V). Consecutive heads share a key head.
        g, beta: (tokens, heads), each in float32 or the dtype of q.
        state: float32 (slots, heads, V, K), which is updated in place.
        cu_seqlens: int32, where each sequence's tokens start, and then where the last one's end.
        state_indices: int32, each sequence's slot; by default, its index. With the shape (sequences, most_tokens), the
            state after each token goes to a slot of its own, for speculative decoding.
        scale: by default K ** -0.5.
        use_qk_l2norm: first scale each head of q and of k to unit length.
        out: where to write the (tokens, heads, V) result instead of a new array.
        A_log, dt_bias: (heads). If given, g becomes -exp(A_log) * softplus(g + dt_bias), and beta sigmoid(beta).
        num_accepted_tokens: int32. With a slot for each token, a sequence starts from that of its last accepted one.
        first_slot: a sequence whose slot is lower is skipped, and its rows of the result are not written.
    """
    if scale is None:
        scale = max(shape_of(q, f"{_NAME}: q")[-1], 1) ** -0.5
    out = empty(v, f"{_NAME}: v") if out is None else out
    optional = state_indices, num_accepted_tokens, A_log, dt_bias
    gated_delta_rule.run(q, k, v, g, beta, state, cu_seqlens, *optional, scale, use_qk_l2norm, first_slot, out)
    return out
