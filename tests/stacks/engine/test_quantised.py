"""`quantized_linear` on weights that vLLM's own code packed, and in a whole real model."""

import pytest
import torch
from support import checkpoints, models
from support.devices import emulate
from support.numerics import normal

import jitcache


@pytest.fixture(scope="module")
def quant_utils():
    from vllm.model_executor.layers.quantization.utils import quant_utils

    return quant_utils


@pytest.mark.parametrize("format", ["gptq", "gptq_v2", "awq"])
def test_it_agrees_with_vllms_packing_and_dequantising(quant_utils, format):
    from vllm.scalar_type import scalar_types

    emulate(61)
    k, n, x = 256, 64, normal(3, 256, dtype=torch.float16)
    weights = normal(k, n, dtype=torch.float16, seed=1)
    weights[::64] = -3  # so that no zero point is 0, which the first GPTQ format cannot store
    matrix, levels, scales, zeros = quant_utils.quantize_weights(weights, scalar_types.uint4, 64, zero_points=True)
    if format == "awq":
        qweight, qzeros = quant_utils.awq_pack(levels, 4, k, n), quant_utils.awq_pack(zeros, 4, *zeros.shape)
    else:
        qweight = quant_utils.gptq_pack(levels, 4, k, n)
        qzeros = quant_utils.pack_cols(zeros - int(format == "gptq"), 4, *zeros.shape)
    out = jitcache.ops.quantized_linear(
        x, jitcache.quantized_weight(format, qweight=qweight, qzeros=qzeros, scales=scales)
    )
    expected = x.double() @ matrix.double()
    assert (out - expected).norm() < 0.002 * expected.norm()


class Quantised(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.weight = jitcache.quantized_weight("gptq", **tensors)

    def forward(self, x):
        return jitcache.ops.quantized_linear(x, self.weight)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("sm", [60, 70])
@torch.no_grad()
def test_smollm2_in_four_bits_gives_the_logits_of_its_dequantised_twin(sm):
    emulate(sm)
    model, tokenizer = models.load(torch.float16)
    text = "No kernel image is available for execution on the device, so we compile one."  # 16 tokens
    prompt, layers = tokenizer(text, return_tensors="pt").input_ids, {}
    for name, module in model.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            tensors, matrix = checkpoints.integer("gptq", module.weight.T, 64)
            layers[name], module.weight.data = Quantised(tensors), matrix.T.float().contiguous()
    exact = model.float()(prompt).logits
    model.half()
    for name, layer in layers.items():
        model.model.set_submodule(name, layer)
    ours = model(prompt).logits
    # Most of the error in float16 logits is one shift of them all, which varies twofold by chance and changes no token.
    error = (ours.float().log_softmax(-1) - exact.log_softmax(-1)).abs().mean()
    print(f"sm_{sm}: mean error of the log-probabilities {error:.4f}")
    assert len(layers) == 210
    assert error <= 0.016  # 1.5 times the 0.0105 of the plain model in float16
    assert torch.equal(ours.argmax(-1), exact.argmax(-1))
