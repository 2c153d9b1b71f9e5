"""`jitcache run -- python -m sglang.launch_server` on the unedited SGLang wheel, over HTTP, on the rig's GPUs."""

import re

import pytest
import torch
from stacks.engine import small_models
from stacks.launching import StartError, as_users_do
from stacks.sglang.server import Server
from support import checkpoints

pytestmark = pytest.mark.timeout(1800)

PROMPTS = [[5, 9, 200, 31, 77], list(range(100, 121))]
SIZES = {"head_dim": 64, "noise": 0.1}  # several of SGLang's models take a head to be hidden_size / heads
BOUND = 0.03  # on a chosen token's log-probability, against Transformers in float32


def assert_transformers_tokens(twin, prompts, answers):
    for prompt, answer in zip(prompts, answers, strict=True):
        own = answer["output_ids"]
        expected = twin(torch.tensor([prompt + own])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert len(own) == 6
        assert own == expected.argmax(-1).tolist()
        reported = torch.tensor([each[0] for each in answer["meta_info"]["output_token_logprobs"]])
        assert (reported - expected.amax(-1)).abs().max() < BOUND


def swapped(log):
    assert len(re.findall(r"SGLang \d[\d.]*: ", log)) == 1
    assert "but NOT" not in log
    return "; ".join(re.findall(r"(?m)^  (.*), because ", log))


@pytest.mark.parametrize(
    ("family", "quantisation", "gpus"),
    [("llama", "gptq", "P100"), ("llama", "awq", "V100,V100"), ("mixtral", None, "V100")],
)
def test_the_command_as_a_user_runs_it(variables, model, tmp_path, family, quantisation, gpus):
    twin = small_models.save(model, family, quantisation, **SIZES)
    options = ["--tp-size", str(len(gpus.split(",")))]
    with as_users_do(Server(model, options, tmp_path / "server.log"), gpus, variables) as server:
        assert swapped(server.log).startswith("attention")
        assert_transformers_tokens(twin, PROMPTS, server.generate(PROMPTS))
        (again,) = server.generate(PROMPTS[1:])
        assert_transformers_tokens(twin, PROMPTS[1:], [again])
        assert again["meta_info"]["cached_tokens"] == 16
        penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.5}
        sampled = server.generate(PROMPTS, temperature=0.7, top_k=2, top_p=0.95, min_p=0.01, **penalties)
        assert re.search(r"Prefill batch.*#new-token: 16, #cached-token: 0.*#pending-token: [1-9]", server.log)
        assert re.search(r"Decode batch.*cuda graph: True", server.log)
        assert "now runs jitcache's kernel" not in server.log  # which would be a second message
    for prompt, answer in zip(PROMPTS, sampled, strict=True):
        assert answer["output_ids"][0] in twin(torch.tensor([prompt])).logits[0, -1].topk(2).indices


@pytest.mark.parametrize(
    ("family", "quantisation", "sizes"),
    [
        ("qwen3", "compressed-tensors", {}),
        ("mixtral", "fp8", {}),
        ("mixtral", "fp8 blocks", {"head_dim": 128, "num_attention_heads": 1}),
        ("mixtral", "fp8 channels", {}),
        ("mixtral", "awq", {}),  # which SGLang builds of linear layers
        ("glm4_moe", None, {}),
    ],
)
def test_each_weight_format_and_experts(serving, model, family, quantisation, sizes):
    twin = small_models.save(model, family, quantisation, **SIZES | sizes)
    with serving("V100") as server:
        assert_transformers_tokens(twin, PROMPTS, server.generate(PROMPTS))


def test_gptq_without_act_order_still_stores_g_idx(serving, model, monkeypatch):
    def quantise(weights):
        return checkpoints.integer("gptq", weights, 64, torch.arange(len(weights), dtype=torch.int32) // 64)

    settings = small_models.QUANTISATIONS["gptq"][0] | {"desc_act": False}
    monkeypatch.setitem(small_models.QUANTISATIONS, "gptq", (settings, quantise))
    twin = small_models.save(model, "mixtral", "gptq", **SIZES)  # whose loader fails on a tensor with no parameter
    with serving("V100") as server:
        assert_transformers_tokens(twin, PROMPTS, server.generate(PROMPTS))


def test_a_worker_decides_for_its_own_gpu(serving, model):
    twin = small_models.save(model, "glm4_moe", **SIZES)  # whose router would be compiled, which Pascal cannot do
    with serving("A100,P40", "--base-gpu-id", "1") as server:
        assert "nothing is swapped on rehearsal GPU (sm_80)" in server.log
        assert_transformers_tokens(twin, PROMPTS, server.generate(PROMPTS))


def test_force_serves_a_gpu_whose_own_kernels_run(serving, model):
    twin = small_models.save(model, "qwen3", "awq", **SIZES)
    with serving("A100", run=("--force",)) as server:
        assert "because --force asks for it" in server.log
        assert_transformers_tokens(twin, PROMPTS, server.generate(PROMPTS))


def test_pascal_needs_no_driver_for_cuda_13(serving, model):
    twin = small_models.save(model, "mixtral", **SIZES)
    with serving("P40", RIG_DRIVER="12.2") as server:
        assert_transformers_tokens(twin, PROMPTS, server.generate(PROMPTS))


@pytest.mark.parametrize(
    ("family", "quantisation", "options", "message"),
    [
        ("glm4_moe", "gptq 3", "", "jitcache cannot serve 3-bit GPTQ"),
        ("llama", None, "--quantization fp8", "jitcache cannot serve --quantization fp8 on a checkpoint that is not"),
        ("llama", None, "--quantization w8a8_int8", "jitcache cannot serve the quantisation w8a8_int8"),
        ("llama", None, "--kv-cache-dtype fp8_e5m2", "with --kv-cache-dtype fp8_e5m2 on this GPU"),
        ("llama", None, "--attention-backend flashinfer", "with --attention-backend flashinfer on this GPU"),
        ("llama", None, "--speculative-algorithm NGRAM", "with --speculative-algorithm NGRAM on this GPU"),
        ("llama", None, "--enable-hierarchical-cache", "with --enable-hierarchical-cache on this GPU"),
        ("llama", None, "--page-size 1", "needs a --page-size that is a multiple of 16"),
        ("gemma2", None, "--dtype float16", "gemma2 overflows in float16"),
    ],
)
def test_what_it_cannot_serve_is_refused_at_start_up(serving, model, family, quantisation, options, message):
    small_models.save(model, family, quantisation, **SIZES)
    with pytest.raises(StartError, match=f"UnsupportedDeviceError: .*{message}"), serving("V100", *options.split()):
        pass
