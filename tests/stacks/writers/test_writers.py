"""Each checkpoint layout, as the library that writes it packs it. `make stack-writers` runs this.

A writer is given weights that are already on its grid, so what it packs must stand for exactly those.
"""

import functools
import importlib

import pytest
import torch
from support import checkpoints, references
from support.devices import emulate
from support.numerics import normal

import jitcache

GPTQ_NAMES = "qweight", "qzeros", "scales", "g_idx"


def linear_of(rounded):
    linear = torch.nn.Linear(*rounded.matrix.shape, bias=False)
    linear.weight.data = rounded.matrix.T.float().contiguous()
    return linear


def tensors_of(layer):
    return {name: each for name, each in layer.state_dict().items() if name in GPTQ_NAMES}


def gptqmodel(format, rounded, bits, group_size, g_idx):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    k, n = rounded.matrix.shape
    layer = TorchLinear(bits, group_size, sym=False, desc_act=g_idx is not None, in_features=k, out_features=n)
    g_idx = torch.arange(k, dtype=torch.int32) // group_size if g_idx is None else g_idx
    layer.pack_original(linear_of(rounded), rounded.scales.T, rounded.zeros.T, g_idx)
    if format == "gptq":
        with torch.inference_mode():
            convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=bits))
    return tensors_of(layer)


def autoawq(rounded, bits, group_size, g_idx):
    from awq.modules.linear import WQLinear_GEMM

    return tensors_of(
        WQLinear_GEMM.from_linear(linear_of(rounded), bits, group_size, False, rounded.scales, rounded.zeros)
    )


def auto_round(module, rounded, bits, group_size, g_idx):
    packer = importlib.import_module(f"auto_round_extension.torch.{module}").QuantLinear
    layer = packer(bits, group_size, *rounded.matrix.shape, bias=False)
    layer.device = "cpu"  # as its exporter sets it
    layer.pack(linear_of(rounded), rounded.scales.T, rounded.zeros.T, device="cpu")
    return tensors_of(layer)


def auto_round_as_awq(rounded, bits, group_size, g_idx):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM

    given = rounded.scales, rounded.zeros, "cpu"
    return tensors_of(WQLinear_GEMM.from_linear(linear_of(rounded), bits, group_size, False, *given))


def compressed_tensors(rounded, bits, group_size, g_idx):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    arguments = QuantizationArgs(num_bits=bits, symmetric=False, strategy="group", group_size=group_size)
    signed_zeros = (rounded.zeros.T - 2 ** (bits - 1)).to(torch.int8)
    state = {
        "weight": linear_of(rounded).weight.data,
        "weight_scale": rounded.scales.T,
        "weight_zero_point": signed_zeros,
    }
    return PackedQuantizationCompressor.compress(state, QuantizationScheme(targets=["Linear"], weights=arguments))


WRITERS = {  # each with the format that it writes, its bits, and whether it has act-order
    "GPTQModel": (functools.partial(gptqmodel, "gptq"), "gptq", (4, 8), True),
    "GPTQModel v2": (functools.partial(gptqmodel, "gptq_v2"), "gptq_v2", (4, 8), True),
    "AutoAWQ": (autoawq, "awq", (4,), False),
    "AutoRound as auto_gptq": (functools.partial(auto_round, "qlinear_torch_zp"), "gptq", (4, 8), False),
    "AutoRound as gptqmodel": (functools.partial(auto_round, "qlinear_torch"), "gptq_v2", (4, 8), False),
    "AutoRound as auto_awq": (auto_round_as_awq, "awq", (4,), False),
    "compressed-tensors": (compressed_tensors, "compressed-tensors", (4, 8), False),
}
each_writer = pytest.mark.parametrize(
    ("writer", "bits", "act_order"),
    [
        (name, bits, act_order)
        for name, (_, _, widths, has_act_order) in WRITERS.items()
        for bits in widths
        for act_order in {False, has_act_order}
    ],
)


def written(writer, k, n, bits, group_size, act_order, seed=0):
    weights = normal(k, n, seed=seed) * k**-0.5
    if writer.startswith("GPTQModel"):  # zero points of 0, which AutoRound does not store exactly
        weights[:, ::3] = weights[:, ::3].abs()
    g_idx = (normal(k, seed=seed + 1).argsort() // group_size).int() if act_order else None
    rounded = checkpoints.rounded(weights.half(), group_size, g_idx, bits)
    return WRITERS[writer][0](rounded, bits, group_size, g_idx), rounded.matrix


@each_writer
@pytest.mark.parametrize("group_size", [16, 32, 128])
def test_each_weight_of_a_layer_is_read_as_it_was_written(writer, bits, act_order, group_size):
    emulate(61)
    tensors, matrix = written(writer, 256, 64, bits, group_size, act_order)
    weight = jitcache.quantized_weight(WRITERS[writer][1], group_size, bits, **tensors)
    out = jitcache.ops.quantized_linear(torch.eye(256, dtype=torch.float16), weight)
    torch.testing.assert_close(out.double(), matrix, rtol=1e-3, atol=1e-7)


@each_writer
def test_experts_that_it_wrote_one_by_one_are_stacked(writer, bits, act_order):
    emulate(70)
    stacks = [
        checkpoints.stacked([written(writer, k, n, bits, 32, act_order, seed + k) for seed in range(3)])
        for k, n in ((128, 192), (96, 128))
    ]
    weights = [jitcache.quantized_weight(WRITERS[writer][1], 32, bits, **tensors) for tensors, _ in stacks]
    x, routing = normal(5, 128, dtype=torch.float16), normal(5, 3).softmax(-1).topk(2)
    expected = references.experts(x, *(matrix.mT for _, matrix in stacks), *routing)
    assert references.relative_error(jitcache.ops.fused_experts(x, *weights, *routing), expected) < 0.005


@pytest.mark.parametrize("name", ["WQLinear_GEMV", "WQLinear_GEMVFast"])
def test_autoawqs_other_layouts_are_refused_for_their_layout(name):
    from awq.modules import linear

    emulate(61)
    layer = getattr(linear, name)(4, 128, 1024, 64, False, "cpu")
    with pytest.raises(jitcache.ArgumentError, match="GEMV"):
        jitcache.quantized_weight("awq", 128, **tensors_of(layer))


@pytest.mark.parametrize("bits", [2, 3])
def test_gptqmodels_narrower_weights_are_refused_for_their_bits(bits):
    emulate(61)
    tensors, _ = written("GPTQModel", 256, 64, bits, 128, act_order=False)
    with pytest.raises(jitcache.ArgumentError, match=f"It fits {bits}-bit weights: there are no kernels"):
        jitcache.quantized_weight("gptq", 128, **tensors)
    with pytest.raises(jitcache.ArgumentError, match=f"not bits={bits}"):
        jitcache.quantized_weight("gptq", 128, bits, **tensors)
