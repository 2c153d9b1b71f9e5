"""Call vLLM's and FlashInfer's own modules from a spawned worker. test_stacks.py runs it under `jitcache run`."""

import multiprocessing
import sys
from types import SimpleNamespace

import references
import torch


def normal(*shape):
    return torch.randn(shape).half()


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, atol=1.5e-2, rtol=1e-2)


def flashinfer_layers():
    import flashinfer

    x, weight = normal(3, 256), normal(256)
    gate, up = x.double().chunk(2, -1)
    close(flashinfer.rmsnorm(x, weight), references.rms(x.double()) * weight)
    close(flashinfer.norm.gemma_rmsnorm(x, weight), references.rms(x.double()) * (1 + weight.double()))
    close(flashinfer.activation.silu_and_mul(x), torch.nn.functional.silu(gate) * up)


def vllm_layers():
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    # vLLM asks NVML and torch for the GPU, and neither knows the emulator's.
    NonNvmlCudaPlatform.get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(12, 0))
    torch.cuda.get_device_capability = lambda device=None: (12, 0)
    vllm.platforms._current_platform = NonNvmlCudaPlatform()
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("vllm.") and "current_platform" in vars(module):
            module.current_platform = vllm.platforms._current_platform
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.v1.attention.backends import flash_attn

    x, residual, norm = normal(3, 256), normal(3, 256), RMSNorm(256, dtype=torch.float16)
    total = x.double() + residual
    close(norm.forward_cuda(x), references.rms(x.double()))
    close(SiluAndMul().forward_cuda(x), torch.nn.functional.silu(x[:, :128].double()) * x[:, 128:])
    close(norm.forward_cuda(x, residual)[0], references.rms(total))

    q, k, v, cache = normal(20, 4, 128), normal(20, 2, 128), normal(20, 2, 128), normal(2, 3, 16, 2, 128)
    slots = torch.cat([torch.arange(32, 48), torch.arange(4)])
    ends, used, table = (torch.tensor(each, dtype=torch.int32) for each in ([0, 20], [20], [[2, 0]]))
    metadata = flash_attn.FlashAttentionMetadata(20, 20, ends, 20, used, table, slots, False, 0, None, None, None)
    layer = SimpleNamespace(**dict.fromkeys(("_q_scale", "_k_scale", "_v_scale"), torch.tensor(1.0)))
    attention = flash_attn.FlashAttentionImpl(4, 128, 0.1, 2, None, None, "auto")
    out = attention.forward(layer, q, k, v, cache, metadata, torch.empty_like(q))
    close(out, references.attention(q.double(), k.double(), v.double(), 0.1, causal=True)[0])


if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=globals()[sys.argv[1]])
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
