import copy
import os
import re
from collections import Counter

import pytest
import torch
import transformers
from support import cli, models, python, spy
from support.devices import on
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs

import jitcache


@pytest.fixture
def place(device):
    """torch makes the activations, which a strict emulator would take for the host's."""
    if hasattr(device, "machine"):
        device.machine.strict = False
    return "cpu" if hasattr(device, "machine") else "cuda"


@torch.no_grad()
def logits(model, tokens, prefill, mask=None):
    """Of a prefill, and then of one decode step for each remaining token."""
    steps, mask = [], torch.ones_like(tokens) if mask is None else mask
    cache = transformers.DynamicCache(config=model.config)
    for start, end in zip([0, *range(prefill, tokens.shape[1])], range(prefill, tokens.shape[1] + 1), strict=True):
        # The cache goes by position, since Transformers renamed its keyword.
        output = model(tokens[:, start:end].to(model.device), mask[:, :end].to(model.device), None, cache)
        steps.append(output.logits.float().cpu())
    return torch.cat(steps, 1)


@on(61, 120)
@pytest.mark.downloads
def test_smollm2_runs_frozen_after_warmup_and_is_as_accurate_as_bfloat16_allows(device, place, tmp_path, monkeypatch):
    (exact, tokenizer), (model, _) = models.load(), models.load(torch.bfloat16)
    tokens = tokenizer(
        "No kernel image is available for execution on the device, it said.", return_tensors="pt"
    ).input_ids
    prefill = tokens.shape[1] - 2
    right = logits(exact, tokens, prefill)

    model.config.save_pretrained(tmp_path / "model")
    monkeypatch.setenv("JITCACHE_DIR", str(tmp_path / "only this model"))
    cli("warmup", "--model", tmp_path / "model", "--arch", device.sm)
    jitcache.freeze("error")
    with spy.launches() as launched:
        ours = logits(jitcache.patch(model.to(place)), tokens, prefill)
    # Most of the error is one shift of all a token's logits. It changes no probability, and varies fivefold by chance.
    right, ours = (each - each.mean(-1, keepdim=True) for each in (right, ours))
    for part in (slice(prefill), slice(prefill, None)):
        print(f"error {(error := (ours - right)[:, part].abs().mean().item()):.4f}")
        assert error <= 0.06  # 1.5 times the 0.04 of the unpatched model in bfloat16
    kinds = Counter(re.search("rmsnorm|act_and_mul|attention(_merge)?", each.kernel)[0] for each in launched)
    del kinds["attention_merge"]  # whether a call is split depends on the GPU
    assert kinds == {"rmsnorm": 3 * 61, "act_and_mul": 3 * 30, "attention": 3 * 30}


def tiny(family, **more):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 72,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
    }
    config = transformers.AutoConfig.for_model(
        family, vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes, **more
    )
    return transformers.AutoModelForCausalLM.from_config(config).half().eval()


TOKENS = torch.randint(3, 50, (3, 12), generator=torch.Generator().manual_seed(0))
MASKS = {
    "none": ["111111111111"] * 3,
    "left": ["111111111111", "000111111111", "000000001111"],
    "holes": ["111111111111", "111110000111", "011011111111"],
}


@on(80)
@pytest.mark.parametrize(
    ("family", "more", "padding"),
    [
        *(("llama", {}, padding) for padding in MASKS),
        ("llama", {"hidden_act": "gelu"}, "none"),
        ("qwen2", {}, "left"),
        ("qwen3", {}, "holes"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, "left"),
        ("mistral", {"sliding_window": 5}, "left"),
    ],
)
def test_each_family_matches_transformers_on_padded_batches(device, place, family, more, padding):
    model, mask = tiny(family, **more), torch.tensor([list(map(int, row)) for row in MASKS[padding]])
    right = logits(copy.deepcopy(model).float(), TOKENS, 9, mask)
    ours = logits(jitcache.patch(model.to(place)), TOKENS, 9, mask)
    torch.testing.assert_close(ours[mask == 1], right[mask == 1], atol=0.05, rtol=0)


@on(80)
def test_generate_gives_the_same_tokens_with_a_static_cache_too(device, place):
    model = tiny("llama", pad_token_id=0).to(place)
    options = {
        "attention_mask": torch.ones_like(TOKENS, device=place),
        "max_new_tokens": 3,
        "do_sample": False,
        "disable_compile": True,
    }
    options["attention_mask"][1, :4] = 0
    expected = model.generate(TOKENS.to(place), **options)
    for cache in ("dynamic", "static"):
        assert torch.equal(
            jitcache.patch(model).generate(TOKENS.to(place), cache_implementation=cache, **options), expected
        )


@on(80)
def test_generate_gives_the_eager_tokens_when_transformers_compiles_the_model(device, place):
    """On CUDA it does that unasked for a static cache, with Inductor and CUDA graphs."""
    model, mask = tiny("llama", pad_token_id=0).to(place), torch.ones_like(TOKENS, device=place)
    mask[1, :4] = 0
    options = {"attention_mask": mask, "max_new_tokens": 6, "do_sample": False}
    expected = jitcache.patch(model).generate(TOKENS.to(place), **options)
    if place == "cpu":
        options["compile_config"] = transformers.CompileConfig(backend="aot_eager", mode=None)
        options["compile_config"]._compile_all_devices = True
    torch.compiler.reset()
    (counts := torch._dynamo.utils.counters["stats"]).clear()
    assert torch.equal(model.generate(TOKENS.to(place), cache_implementation="static", **options), expected)
    assert counts["calls_captured"] > 50


def batching(place):
    """Steps of 8 tokens, so that prompts are chunked, and prefills share a step with decodes."""
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    sizes = {page: 4, "num_blocks": 64, "max_batch_tokens": 8}
    return transformers.ContinuousBatchingConfig(**sizes, use_cuda_graph=place == "cuda")


@on(80)
def test_continuous_batching_gives_the_plain_models_tokens(device, place, monkeypatch):
    reset = ContinuousBatchingIOs._reset_static_tensors

    def reset_late(self, full_reset=False):
        """As on a GPU that is busy."""
        if full_reset and self.device.type == "cuda" and not os.environ.get("REHEARSAL"):
            torch.cuda._sleep(300_000_000)
        reset(self, full_reset)

    monkeypatch.setattr(ContinuousBatchingIOs, "_reset_static_tensors", reset_late)
    model = tiny("qwen3", use_sliding_window=True, sliding_window=4, max_window_layers=1).to(place)
    prompts = [TOKENS[0].tolist(), TOKENS[1, :3].tolist(), TOKENS[2, :6].tolist()]
    config = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)

    expected = [model.generate(torch.tensor([each], device=place), config)[0].tolist() for each in prompts]
    with spy.launches() as launched:
        results = jitcache.patch(model).generate_batch(prompts, config, batching(place), progress_bar=False)
    assert sorted(each.prompt_ids + each.generated_tokens for each in results.values()) == sorted(expected)
    assert any("attention" in each.kernel for each in launched)
    assert model.config._attn_implementation == "jitcache"


@on(80)
def test_a_manager_of_continuous_batching_leaves_direct_calls_and_plain_models_as_they_were(device, place):
    plain, model = tiny("llama").to(place), jitcache.patch(tiny("llama").to(place))
    tokens, mask = TOKENS[:1, :4], torch.tensor([[0, 1, 1, 1]])
    before = logits(model, tokens, 4, mask)
    for each in (plain, model):
        each.init_continuous_batching(transformers.GenerationConfig(eos_token_id=-1), batching(place))
    assert "jitcache" not in plain.config._attn_implementation
    assert torch.equal(logits(model, tokens, 4, mask), before)


@on(80)
def test_a_patched_model_loads_from_a_pickle_in_a_new_process(device, place, tmp_path):
    model = jitcache.patch(tiny("qwen3").to(place))
    torch.save(model, tmp_path / "model.pt")
    code = f"""
        import torch
        torch.set_grad_enabled(False)
        model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
        print(json.dumps(model(torch.tensor([[3, 4, 5]], device=model.device)).logits.tolist()))
    """
    with torch.no_grad():
        assert python(code, **device.variables) == model(torch.tensor([[3, 4, 5]], device=place)).logits.tolist()


@on(80)
def test_a_copy_or_a_replica_uses_its_own_weights_and_our_kernel(device, place):
    norm = jitcache.patch(jitcache.patch(tiny("llama").to(place))).model.norm.requires_grad_(False)
    x = torch.ones(1, 64, dtype=torch.float16, device=place)
    for other in (copy.deepcopy(norm), norm._replicate_for_data_parallel()):
        other.weight = torch.nn.Parameter(3 * norm.weight, requires_grad=False)
        with spy.launches() as launched:
            assert (other(x).mean().item(), norm(x).mean().item()) == (3, 1)
        assert len(launched) == 2


@on(80)
def test_norms_that_were_upcast_to_float32_work(device, place):
    model = tiny("llama")
    right = logits(copy.deepcopy(model).float(), TOKENS, 11)
    model.model.norm.float()
    torch.testing.assert_close(logits(jitcache.patch(model.to(place)), TOKENS, 11), right, atol=0.05, rtol=0)


@on(80)
def test_attention_that_is_not_causal_is_refused(device, place):
    model = jitcache.patch(tiny("llama").to(place))
    model.model.layers[1].self_attn.is_causal = False
    with pytest.raises(jitcache.ArgumentError, match="is_causal is False"):
        model(TOKENS.to(place))


@on(80)
def test_a_mask_that_it_cannot_honour_is_refused(device, place):
    model, tokens = jitcache.patch(tiny("llama").to(place)), TOKENS[:1, :4].to(place)
    with pytest.raises(jitcache.ArgumentError, match="packed sequences"):
        model(tokens, position_ids=torch.tensor([[0, 1, 0, 1]], device=place), use_cache=False)
    with pytest.raises(jitcache.ArgumentError, match="2-D"):
        model(tokens, attention_mask=torch.zeros(1, 1, 4, 4, device=place))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny("llama").float(), "16 bits"),
        (lambda: tiny("gemma2"), "not a 'gemma2'"),
        (lambda: torch.nn.Linear(1, 1), "not a Linear"),
    ],
)
def test_a_model_that_cannot_be_patched_is_refused(make, message):
    with pytest.raises(jitcache.ArgumentError, match=message):
        jitcache.patch(make())
