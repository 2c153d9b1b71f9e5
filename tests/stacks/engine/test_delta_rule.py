"""The adapter's gated delta rule against vLLM's own Triton kernel, where a random draft head does not reach."""

import torch
from support.numerics import normal


def test_speculative_decoding_starts_from_the_accepted_token_and_keeps_each_state():
    from vllm.third_party.flash_linear_attention.ops import fused_sigmoid_gating_delta_rule_update as theirs

    from jitcache.compat.vllm.delta_rule import fused_sigmoid_gating_delta_rule_update as ours

    shapes = {"q": (1, 6, 1, 32), "k": (1, 6, 1, 32), "v": (1, 6, 2, 32), "a": (6, 2), "b": (6, 2), "dt_bias": (2,)}
    given = {name: normal(*shape, dtype=torch.float16, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    given |= {
        "A_log": normal(2, seed=7),
        "cu_seqlens": torch.tensor([0, 3, 5, 6]).int(),
        "ssm_state_indices": torch.tensor([[4, 2, 6], [1, 5, 3], [0, 0, 0]]).int(),  # the last sequence is padding
        "num_accepted_tokens": torch.tensor([2, 3, 1]).int(),
    }
    given, before = {name: each.cuda() for name, each in given.items()}, normal(7, 2, 32, 32, seed=8)
    (out, states), (expected, expected_states) = (
        function(**given, initial_state=before.cuda(), use_qk_l2norm_in_kernel=True) for function in (ours, theirs)
    )
    torch.testing.assert_close(out[:, :5].cpu(), expected[:, :5].cpu(), atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(states.cpu(), expected_states.cpu(), atol=1e-4, rtol=1e-4)
    assert [slot for slot in range(7) if torch.equal(states[slot].cpu(), before[slot])] == [0, 3]
