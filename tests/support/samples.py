"""For each operator, the arguments and keywords of one small call."""

import torch

import jitcache
from support import checkpoints
from support.numerics import normal


def halves(device, *shapes):
    return [device.put(normal(*shape, dtype=torch.float16, seed=seed)) for seed, shape in enumerate(shapes)]


SAMPLES = {"rmsnorm": lambda device: (halves(device, (3, 64), (64,)), {})}
SAMPLES |= {
    "gemma_rmsnorm": SAMPLES["rmsnorm"],
    **dict.fromkeys(
        ("fused_add_rmsnorm", "gemma_fused_add_rmsnorm"), lambda device: (halves(device, (3, 64), (3, 64), (64,)), {})
    ),
    "residual_norm": lambda device: (halves(device, (3, 64), (3, 64), (64,)), {}),
    "fused_experts": lambda device: (
        [*halves(device, (3, 32), (2, 32, 32), (2, 32, 16), (3, 2)), ints(device, [[0, 1], [1, 0], [1, 1]])],
        {},
    ),
    "topk_softmax": lambda device: ([*halves(device, (3, 8)), 2], {"renormalize": True}),
    "quantized_linear": lambda device: ([*halves(device, (9, 1024)), act_order(device), *halves(device, (16,))], {}),
    "layernorm": lambda device: (halves(device, (3, 64), (64,), (64,)), {}),
    **dict.fromkeys(
        ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"), lambda device: (halves(device, (3, 64)), {})
    ),
    "rotary_embedding": lambda device: (
        [device.put(torch.tensor([2, 0, 1])), *halves(device, (3, 128), (3, 64)), 64, *halves(device, (4, 64)), True],
        {},
    ),
    "reshape_and_cache_flash": lambda device: (
        [*halves(device, *[(3, 2, 8)] * 2, *[(2, 16, 2, 8)] * 2), device.put(torch.tensor([17, -1, 2]))],
        {},
    ),
    "flash_attn_varlen_func": lambda device: (
        [*halves(device, (2, 4, 64), *[(300, 2, 64)] * 2), 2, ints(device, [0, 2]), 300, ints(device, [0, 300])],
        {"causal": True, "return_softmax_lse": True},
    ),
}


def act_order(device):
    g_idx = torch.arange(1024, dtype=torch.int32) % 8
    tensors, _ = checkpoints.four_bit("gptq", normal(1024, 16, dtype=torch.float16), 128, g_idx)
    return jitcache.quantized_weight("gptq", **{name: device.put(tensor) for name, tensor in tensors.items()})


def ints(device, values):
    return device.put(torch.as_tensor(values, dtype=torch.int32))
