import pytest
import torch
from support import references
from support.devices import SMS, on
from support.numerics import FLOATS, assert_close, assert_within_an_ulp, exact, normal
from support.samples import SAMPLES

from jitcache import ArgumentError, ops


def check(results, logits, topk, renormalize):
    (weights, ids), expected = results, references.topk_softmax(exact(logits), topk, renormalize)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert ids.tolist() == expected[1].tolist()
    assert_within_an_ulp(weights, expected[0])


@on(*SMS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_number_of_experts_in_strided_rows(device, dtype):
    for experts, topk in ((1, 1), (8, 2), (60, 60), (128, 8), (129, 3), (512, 10)):
        logits = device.put(normal(11, experts + 3, dtype=dtype) * 3)[:, 1:-2]
        for renormalize in (False, True):
            check(ops.topk_softmax(logits, topk, renormalize), logits, topk, renormalize)


@on(61)
def test_ties_go_to_the_lower_id_and_extreme_logits_keep_their_order(device):
    logits = torch.zeros(4, 70)
    logits[0, ::2] = -0.0
    logits[1, [69, 37, 5]] = 1e30
    logits[2] = torch.arange(70) * 1000 - 1e5  # all weights but one underflow
    logits[3] = -torch.inf
    logits[3, 40] = -3e38
    check(ops.topk_softmax(device.put(logits), 4), logits, 4, False)


@on(61)
def test_a_row_without_a_softmax_still_names_distinct_experts_and_spoils_no_other(device):
    logits = torch.tensor([[0, -torch.nan, 1], [torch.nan] * 3, [-torch.inf] * 3, [0, 0, -torch.inf]])
    weights, ids = ops.topk_softmax(device.put(logits), 2, True)
    assert ids.tolist() == [[1, 2], [0, 1], [0, 1], [0, 1]]
    assert weights[:3].isnan().all()
    assert weights[3].tolist() == [0.5, 0.5]


@on(90)
def test_a_graph_routes_new_logits_into_fused_experts(device):
    (x, w1, w2, *_), logits, results = SAMPLES["fused_experts"](device)[0], device.put(normal(3, 2)), []
    replay = device.capture(lambda: results.append(ops.fused_experts(x, w1, w2, *ops.topk_softmax(logits, 1))))
    logits.neg_()
    replay()
    expected = references.experts(x, w1, w2, *references.topk_softmax(logits.double(), 1))
    assert_close(results[0], expected.cpu(), rtol=0.01, atol=0.1)


@on(80)
def test_no_tokens_give_empty_results(device):
    assert [each.shape for each in ops.topk_softmax(device.put(torch.ones(0, 8)), 2)] == [(0, 2)] * 2


@on(80)
@pytest.mark.parametrize(
    ("shape", "topk", "message"),
    [
        ((2, 513), 2, "gating_output has 513 experts, and the most is 512"),
        ((8,), 2, r"gating_output has the shape \(8,\)"),
        ((2, 2, 8), 2, "gating_output must have the shape"),
        ((2, 8), 9, "topk is 9, but gating_output has only 8"),
        ((2, 8), -1, "topk must be at least 1"),
        ((2, 8), 2.0, "topk must be an integer"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(device, shape, topk, message):
    with pytest.raises(ArgumentError, match=f"topk_softmax: {message}"):
        ops.topk_softmax(device.put(torch.ones(shape)), topk)


@on(*SMS)
def test_sigmoid_routing_matches_transformers_glm4_moe(device):
    from transformers import Glm4MoeConfig
    from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter

    for experts, topk, groups, topk_groups in ((128, 8, 1, 1), (256, 8, 8, 4), (60, 9, 5, 2), (64, 3, 32, 31)):
        renormalize, dtype = groups != 5, FLOATS[device.sm // 10 % 3]
        config = Glm4MoeConfig(hidden_size=experts, n_routed_experts=experts, num_experts_per_tok=topk)
        config.update({"n_group": groups, "topk_group": topk_groups})
        config.update({"norm_topk_prob": renormalize, "routed_scaling_factor": 2.5})
        router, logits = Glm4MoeTopkRouter(config).requires_grad_(False), normal(11, experts + 1, dtype=dtype)
        router.weight.copy_(torch.eye(experts))
        bias = router.e_score_correction_bias.copy_(normal(experts, dtype=dtype, seed=1) / 8 - 1)
        *_, their_weights, their_ids = router(logits[:, 1:].float())
        options = {"bias": device.put(bias if renormalize else bias.to(dtype)), "scale": 2.5}
        weights, ids = ops.topk_sigmoid(
            device.put(logits)[:, 1:], topk, renormalize, groups=groups, topk_groups=topk_groups, **options
        )
        spread = torch.zeros(11, experts).scatter
        torch.testing.assert_close(spread(1, ids.cpu().long(), weights.cpu()), spread(1, their_ids, their_weights))


@on(61)
def test_sigmoid_routing_gives_distinct_experts_for_any_row_and_groups_of_one(device):
    logits = torch.tensor([[0, 2, 1, 2], [torch.nan] * 4, [-torch.inf] * 4, [torch.inf, -1e30, 0, -1]])
    weights, ids = ops.topk_sigmoid(device.put(logits), 2, True, groups=4, topk_groups=3)
    assert ids.tolist() == [[1, 3], [0, 1], [0, 1], [0, 2]]
    expected = torch.tensor([[0.5, 0.5], [torch.nan] * 2, [0, 0], [2 / 3, 1 / 3]])
    torch.testing.assert_close(weights.cpu(), expected, equal_nan=True)


@on(61)
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"groups": 5}, "groups is 5, but must divide the 64 experts"),
        ({"groups": 64}, "be at most 32"),
        ({"groups": 0}, "groups must be at least 1"),
        ({"groups": 2, "topk_groups": 3}, "topk_groups is 3, but groups is only 2"),
        ({"groups": 32}, "topk is 3, but the chosen groups have only 2 experts"),
        ({"bias": torch.ones(63)}, r"bias must have the shape \(64\)"),
        ({"scale": "big"}, "scale must be a number"),
    ],
)
def test_sigmoid_routing_refuses_by_name(device, keywords, message):
    with pytest.raises(ArgumentError, match=message):
        ops.topk_sigmoid(device.put(normal(2, 64)), 3, **keywords)
