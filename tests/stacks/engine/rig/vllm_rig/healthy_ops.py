"""CPU kernels, in plain torch, for those of vLLM's own ops that would run on the GPU."""

import torch
from support import references

_libraries = []


def rms_norm(result, input, weight, epsilon):
    result.copy_(references.rms(input.float(), epsilon) * weight)


def fused_add_rms_norm(input, residual, weight, epsilon):
    rms_norm(input, residual.add_(input), weight, epsilon)


def silu_and_mul(result, input):
    gate, up = input.float().chunk(2, -1)
    result.copy_(torch.nn.functional.silu(gate) * up)


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    for each in (query, key):
        heads = each.reshape(len(positions), -1, head_size).float()
        each.copy_(references.rotate(heads, cos_sin_cache[positions].float(), is_neox).view(each.shape))


def reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, *unused):
    (tokens,), page = torch.where(slot_mapping >= 0), key_cache.shape[1]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slot_mapping[tokens] // page, slot_mapping[tokens] % page] = new[tokens]


def topk_softmax(topk_weights, topk_indices, token_expert_indices, gating_output, renormalize, *unused):
    weights, ids = gating_output.float().softmax(-1).topk(topk_weights.shape[1])
    topk_weights.copy_(weights / weights.sum(-1, keepdim=True) if renormalize else weights)
    topk_indices.copy_(ids)


def register():
    for namespace, kernels in (
        ("_C", (rms_norm, fused_add_rms_norm, silu_and_mul, rotary_embedding)),
        ("_C_cache_ops", (reshape_and_cache_flash,)),
        ("_moe_C", (topk_softmax,)),
    ):
        _libraries.append(torch.library.Library(namespace, "IMPL"))
        for kernel in kernels:
            _libraries[-1].impl(kernel.__name__, kernel, "CPU")
