"""vLLM's attention function, and its ops of `torch.ops._C`, `_C_cache_ops` and `_moe_C`."""

import math
from typing import Any

from jitcache import ops
from jitcache.compat.signatures import refuse

_NO_ACTIVATION, _SIGMOID = 0, 1  # grouped_topk's scoring functions


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    max_seqlen_q: int,
    cu_seqlens_q: Any,
    max_seqlen_k: int,
    cu_seqlens_k: Any = None,
    seqused_k: Any = None,
    q_v: Any = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: list[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
    return_softmax_lse: bool = False,
    out: Any = None,
    scheduler_metadata: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    fa_version: int | None = 2,
    *,
    num_splits: int = 0,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    **others: Any,
) -> Any:
    """Attend deterministically, on our own schedule. The descales belong to FP8 inputs, which are refused."""
    refuse(
        "flash_attn_varlen_func",
        q_v=q_v is not None,
        dropout_p=dropout_p != 0,
        return_attn_probs=return_attn_probs,
        fa_version=fa_version not in (None, 2, 3, 4),
        cp_world_size=cp_world_size != 1,
        cp_rank=cp_rank != 0,
        **{name: value is not None for name, value in others.items()},
    )
    return ops.flash_attn_varlen_func(
        q,
        k,
        v,
        max_seqlen_q,
        cu_seqlens_q,
        max_seqlen_k,
        cu_seqlens_k,
        seqused_k,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        block_table=block_table,
        return_softmax_lse=return_softmax_lse,
        out=out,
    )


def rms_norm(result: Any, input: Any, weight: Any, epsilon: float) -> None:
    ops.rmsnorm(input, weight, epsilon, result)


def fused_add_rms_norm(input: Any, residual: Any, weight: Any, epsilon: float) -> None:
    ops.fused_add_rmsnorm(input, residual, weight, epsilon)


def silu_and_mul(result: Any, input: Any) -> None:
    ops.silu_and_mul(input, result)


def gelu_and_mul(out: Any, input: Any) -> None:
    ops.gelu_and_mul(input, out)


def gelu_tanh_and_mul(out: Any, input: Any) -> None:
    ops.gelu_tanh_and_mul(input, out)


def rotary_embedding(
    positions: Any,
    query: Any,
    key: Any,
    head_size: int,
    cos_sin_cache: Any,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    refuse("rotary_embedding", rope_dim_offset=rope_dim_offset != 0, inverse=inverse)
    ops.rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox)


def rotary_embedding_out(
    positions: Any,
    query: Any,
    key: Any,
    query_out: Any,
    key_out: Any,
    head_size: int,
    cos_sin_cache: Any,
    is_neox: bool,
) -> None:
    key = None if key is None else key_out.copy_(key)
    ops.rotary_embedding(positions, query_out.copy_(query), key, head_size, cos_sin_cache, is_neox)


def vocab_parallel_embedding(
    out: Any,
    input_ids: Any,
    weight: Any,
    org_vocab_start_index: int,
    org_vocab_end_index: int,
    num_org_vocab_padding: int,
    added_vocab_start_index: int,
    added_vocab_end_index: int,
) -> None:
    """Look up this rank's tokens, in torch. The rows of other ranks' tokens are zero."""
    is_original = (input_ids >= org_vocab_start_index) & (input_ids < org_vocab_end_index)
    is_added = (input_ids >= added_vocab_start_index) & (input_ids < added_vocab_end_index)
    first_added_row = org_vocab_end_index - org_vocab_start_index + num_org_vocab_padding
    rows = is_original * (input_ids - org_vocab_start_index)
    rows += is_added * (input_ids - added_vocab_start_index + first_added_row)
    out.copy_(weight[rows].masked_fill_(~(is_original | is_added)[:, None], 0))


def topk_softmax(
    topk_weights: Any,
    topk_indices: Any,
    token_expert_indices: Any,
    gating_output: Any,
    renormalize: bool = False,
    bias: Any = None,
    is_padding: Any = None,
) -> None:
    """`token_expert_indices` is left unwritten: vLLM's expert layers do not read it."""
    refuse("topk_softmax", bias=bias is not None)
    count = topk_weights.shape[1]
    if topk_indices.dtype.itemsize == 4 and topk_indices.dtype.is_signed:
        ops.topk_softmax.run(gating_output, count, renormalize, topk_weights, topk_indices)
    else:
        for out, result in zip(
            (topk_weights, topk_indices), ops.topk_softmax(gating_output, count, renormalize), strict=True
        ):
            out.copy_(result)
    if is_padding is not None:
        topk_indices.masked_fill_(is_padding[:, None], -1)


def topk_sigmoid(
    topk_weights: Any,
    topk_indices: Any,
    token_expert_indices: Any,
    gating_output: Any,
    renormalize: bool,
    bias: Any,
    routed_scaling_factor: float,
    is_padding: Any,
) -> None:
    """MiniMax's router, which is the grouped one with a single group."""
    count = topk_weights.shape[1]
    weights, ids = grouped_topk(
        gating_output, 1, 1, count, renormalize, routed_scaling_factor, bias, _SIGMOID, is_padding
    )
    topk_weights.copy_(weights)
    topk_indices.copy_(ids)


def grouped_topk(
    scores: Any,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Any,
    scoring_func: int,
    is_padding: Any = None,
) -> tuple[Any, Any]:
    """DeepSeek-V3's and GLM-4.5's router. The bias takes part in the choice, but not in the weights."""
    refuse("grouped_topk", scoring_func=scoring_func not in (_NO_ACTIVATION, _SIGMOID))
    if scoring_func == _SIGMOID:
        bias = bias if bias is None or bias.dtype == scores.dtype else bias.float()
        weights, ids = ops.topk_sigmoid(
            scores, topk, renormalize, bias=bias, groups=n_group, topk_groups=topk_group, scale=routed_scaling_factor
        )
    else:  # scores that a softmax has already made, which few models give
        groups = (scores.float() + bias).unflatten(1, (n_group, -1))
        group_scores = groups.topk(min(2, groups.shape[2])).values.sum(2)
        mask = groups.new_full(group_scores.shape, -math.inf).scatter(1, group_scores.topk(topk_group).indices, 0)
        ids = (groups + mask[..., None]).flatten(1).topk(topk).indices
        weights = scores.gather(1, ids).float()
        if renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)  # every chosen score may have underflowed
        weights, ids = weights * routed_scaling_factor, ids.int()
    if is_padding is not None:
        weights.masked_fill_(is_padding[:, None], 0)
        ids.masked_fill_(is_padding[:, None], -1)
    return weights, ids


def reshape_and_cache_flash(
    key: Any,
    value: Any,
    key_cache: Any,
    value_cache: Any,
    slot_mapping: Any,
    kv_cache_dtype: str,
    k_scale: Any,
    v_scale: Any,
) -> None:
    """The cache has the input's dtype, and the scales are unused."""
    refuse("reshape_and_cache_flash", kv_cache_dtype=kv_cache_dtype not in ("auto", "float16", "bfloat16"))
    ops.reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping)
