"""`jitcache run -- vllm serve` on the unedited vLLM wheel, through its whole engine, on the rig's GPUs."""

import importlib.metadata
import json
import re
import sys

import pytest
import torch
import transformers
from stacks.engine import small_models
from stacks.engine.server import Server
from stacks.launching import StartError, as_users_do, environment
from support import cli, finish, models, start

pytestmark = pytest.mark.timeout(1800)

PROMPTS = [[5, 9, 200, 31, 77], list(range(100, 121))]
ANNOUNCEMENT = f"vLLM {importlib.metadata.version('vllm')}: "
NO_TOKENIZER = "--skip-tokenizer-init"


def greedy(model, prompt, count=6):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def tokens(choices):
    return [each["token_ids"] for each in choices]


def swapped(log):
    assert log.count(ANNOUNCEMENT) == 1
    assert "but NOT" not in log
    return "; ".join(re.findall(r"(?m)^  (.*), because ", log))


@pytest.mark.parametrize(("gpus", "parts"), [("P40", 8), ("V100", 7), ("V100,V100", 7), ("T4", 3)])
def test_a_small_qwen3(serving, tmp_path, gpus, parts):
    ranks = len(gpus.split(","))
    twin = small_models.save(model := tmp_path / "model", "qwen3", num_key_value_heads=ranks)
    expected = [greedy(twin, prompt) for prompt in PROMPTS]
    sizes = ["--tensor-parallel-size", str(ranks), "--block-size", "16"]  # a prompt must fill a block, to be cached
    with serving(model, gpus, NO_TOKENIZER, *sizes, frozen=True) as server:
        assert swapped(server.log).split("; ")[0] == "attention"
        assert len(swapped(server.log).split("; ")) == parts
        assert "Capturing CUDA graphs (FULL)" in server.log
        assert ("Starting torch.compile" in server.log) == (gpus != "P40")  # Inductor needs sm_70
        assert tokens(server.complete(PROMPTS)) == expected
        assert tokens(server.complete(PROMPTS[1])) == expected[1:]
        assert float(re.search(r"vllm:prefix_cache_hits_total{.*} (.*)", server.get("/metrics"))[1]) >= 16
        penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.5}
        sampled = tokens(server.complete(PROMPTS, temperature=0.7, top_k=2, top_p=0.95, max_tokens=2, **penalties))
    for prompt, (first, _) in zip(PROMPTS, sampled, strict=True):
        assert first in twin(torch.tensor([prompt])).logits[0, -1].topk(4).indices


def log_probabilities(model, prompt, completion):
    """The model's distribution over each token of the completion."""
    return model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)


def assert_no_worse_than_transformers_in_bfloat16(server, model, twin):
    """The small Qwen3 has two logits 0.006 apart, which bfloat16 cannot tell apart, so a token may differ there."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    choices = server.complete(PROMPTS, logprobs=0, return_tokens_as_token_ids=True)
    print("tokens:", tokens(choices), "and in float32:", [greedy(twin, prompt) for prompt in PROMPTS])
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        own = choice["token_ids"]
        expected = log_probabilities(twin, prompt, own)
        bound = (log_probabilities(plain, prompt, own) - expected).abs().max()
        of_own = expected[range(len(own)), own]
        assert (expected.amax(-1) - of_own).max() <= bound
        assert (torch.tensor(choice["logprobs"]["token_logprobs"]) - of_own).abs().max() <= bound


def test_our_kernels_under_inductor_in_bfloat16(serving, tmp_path):
    twin = small_models.save(model := tmp_path / "model", "qwen3")
    with serving(model, "RTX 5090", NO_TOKENIZER, run=("--force",), frozen=True) as server:
        assert "Starting torch.compile" in server.log
        assert_no_worse_than_transformers_in_bfloat16(server, model, twin)


@pytest.mark.parametrize(
    ("family", "quantisation", "gpu", "run"),
    [
        ("qwen3", "gptq", "P100", ()),
        ("qwen3", "awq", "V100", ()),
        ("qwen3", "compressed-tensors", "P40", ()),
        ("mixtral", "fp8", "V100", ()),
        ("mixtral", "fp8 blocks", "L4", ("--force",)),
        ("mixtral", "fp8 channels", "P40", ()),
        ("mixtral", None, "T4", ()),
        ("glm4_moe", None, "V100", ()),
    ],
)
def test_quantised_layers_and_experts(serving, tmp_path, family, quantisation, gpu, run):
    twin = small_models.save(model := tmp_path / "model", family, quantisation)
    with serving(model, gpu, NO_TOKENIZER, run=run, frozen=True) as server:
        assert "experts" in swapped(server.log)
        choices = server.complete(PROMPTS, logprobs=0, return_tokens_as_token_ids=True)
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        own = choice["token_ids"]
        expected = log_probabilities(twin, prompt, own)
        of_own = expected[range(len(own)), own]
        if gpu == "L4":  # its FP8 tensor cores round the experts' inputs, which can turn a near tie
            assert (expected.amax(-1) - of_own).max() < 0.1 * expected.std()
        else:
            assert own == expected.argmax(-1).tolist()
            assert (torch.tensor(choice["logprobs"]["token_logprobs"]) - of_own).abs().max() < 0.03


def test_a_prefix_lms_prompt_attends_both_ways(serving, tmp_path):
    twin = small_models.save(model := tmp_path / "model", "hrm_text")
    with serving(model, "V100", NO_TOKENIZER, "--max-num-batched-tokens", "64") as server:  # it cannot chunk
        served = tokens(server.complete(PROMPTS))
    for prompt, own in zip(PROMPTS, served, strict=True):
        in_prefix = torch.tensor([[1] * len(prompt) + [0] * len(own)])
        logits = twin(torch.tensor([prompt + own]), token_type_ids=in_prefix, use_cache=False).logits
        assert own == logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()


def test_smollm2_answers_in_words(serving):
    from huggingface_hub import snapshot_download

    twin, tokenizer = models.load()
    model, prompt = (
        snapshot_download(models.NAME, allow_patterns=["*.json", "*.safetensors"]),
        "The capital of France is",
    )
    with serving(model, "V100", frozen=True) as server:
        (choice,) = server.complete(prompt, max_tokens=3)
    assert choice["token_ids"] == greedy(twin, tokenizer(prompt).input_ids, 3)
    assert "Paris" in choice["text"]


@pytest.mark.parametrize("gpu", ["P40", "V100"])
def test_with_cache_triton_a_second_start_compiles_nothing(serving, tmp_path, gpu):
    """The second start is on a new node, which has nothing but jitcache's cache."""
    small_models.save(model := tmp_path / "model", "qwen3")
    cli("warmup", "--model", model, "--arch", gpu)
    answers, notes = [], []
    for turn, on_miss in enumerate(["compile", "error"]):
        folders = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")
        own = {"JITCACHE_ON_MISS": on_miss} | {each: str(tmp_path / f"node{turn}" / each) for each in folders}
        with serving(model, gpu, NO_TOKENIZER, run=("--cache-triton",), **own) as server:
            answers.append(tokens(server.complete(PROMPTS)))
        notes.append(set(re.findall(r"Triton (hit|compiled): ", server.log)))
    assert answers[0] == answers[1]
    assert "compiled" in notes[0]
    assert notes[1] == {"hit"}


@pytest.mark.parametrize(
    ("family", "quantisation", "options", "message"),
    [
        ("mixtral", "gptq 3", [], "jitcache cannot serve 3-bit GPTQ"),
        ("qwen3", None, ["--dtype", "float32"], "jitcache has no torch.float32 attention"),
        ("nemotron", None, ["--enforce-eager"], "this model needs vLLM's op _C::relu"),  # Inductor builds its own
    ],
)
def test_what_it_cannot_serve_is_refused_at_start_up(serving, tmp_path, family, quantisation, options, message):
    small_models.save(model := tmp_path / "model", family, quantisation)
    with pytest.raises(StartError, match=message), serving(model, "V100", NO_TOKENIZER, *options):
        pass


def test_a_gguf_file_is_refused_by_name(serving, tmp_path):
    (model := tmp_path / "model.gguf").write_bytes(b"GGUF\x03\0\0\0")
    with pytest.raises(StartError, match=r"jitcache cannot serve .*GGUF"), serving(model, "V100", NO_TOKENIZER):
        pass


def test_two_generations_share_a_model_and_each_worker_decides_for_its_own(tmp_path):
    """The T4 keeps vLLM's norms and KV write. The V100 after it cannot, and the rig would fail their launch."""
    twin = small_models.save(model := tmp_path / "model", "qwen3", num_key_value_heads=2)
    options = [NO_TOKENIZER, "--tensor-parallel-size", "2", "--enforce-eager"]
    server = Server(model, options, tmp_path / "server.log")
    with as_users_do(server, "T4,V100", {"VLLM_CACHE_ROOT": str(tmp_path)}):
        assert tokens(server.complete(PROMPTS)) == [greedy(twin, prompt) for prompt in PROMPTS]
    on_turing, on_volta = re.search(r"(?s)sm_75\), jitcache takes over(.*?)sm_70\)(.*?)INFO", server.log).groups()
    assert ("norms" in on_turing, "norms" in on_volta) == (False, True)


CONFIGURE = """
import json, sys
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.engine.arg_utils import EngineArgs
config = EngineArgs(sys.argv[1], skip_tokenizer_init=True, tensor_parallel_size=int(sys.argv[2])).create_engine_config()
print(json.dumps([str(config.model_config.dtype), bool(config.compilation_config.mode), aot_compile_hash_factors(config)]))
"""


def configured(model, gpus, ranks=1, run=()):
    """The dtype that vLLM chooses, whether it compiles the model, and the key of the compiled graph."""
    printed = cli("run", *run, "--", sys.executable, "-c", CONFIGURE, model, ranks, **environment(gpus)).stdout
    return json.loads(printed.splitlines()[-1])


def test_shared_settings_suit_the_oldest_gpu_in_use_and_ignore_an_idle_one(tmp_path):
    small_models.save(tmp_path, "qwen3")
    assert configured(tmp_path, "A100,P40", ranks=1)[:2] == ["torch.bfloat16", True]
    assert configured(tmp_path, "A100,P40", ranks=2)[:2] == ["torch.float16", False]


def test_what_is_swapped_is_part_of_the_compiled_graphs_key(tmp_path):
    small_models.save(tmp_path, "qwen3", "awq")
    assert configured(tmp_path, "L4")[2] != configured(tmp_path, "L4", run=["--force"])[2]


TRACES = """
import sys, torch, vllm.plugins, vllm._C_stable_libtorch
vllm.plugins.load_general_plugins()
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.vllm_flash_attn import flash_attn_varlen_func
assert AttentionBackendEnum.FLASH_ATTN.get_path().startswith("vllm.")
assert not hasattr(flash_attn_varlen_func, "__wrapped__")
assert not torch._C._dispatch_has_kernel_for_dispatch_key("_C::rms_norm", "BackendSelect")
assert "jitcache.compat.vllm.quantization" not in sys.modules
"""


def test_a_driver_that_is_too_old_for_its_runtime_is_refused_at_once():
    command = ["-m", "jitcache", "run", "--", sys.executable, "-c", TRACES]
    printed = finish(start(*command, RIG_DRIVER="12.9", **environment("V100")), status=1).stderr
    assert "the driver supports only CUDA 12.9. Install driver 580" in printed.splitlines()[-1]


@pytest.mark.parametrize("gpu", ["A100", "H100"])
def test_where_its_own_kernels_run_nothing_is_swapped(gpu):
    assert "nothing is swapped on" in cli("run", "--", sys.executable, "-c", TRACES, **environment(gpu)).stderr


def test_without_jitcache_run_the_plugin_does_nothing():
    finished = finish(start("-c", TRACES, **environment("P40")))
    assert ANNOUNCEMENT not in finished.stdout + finished.stderr


UNGUARDED = """
import torch, vllm.plugins
vllm.plugins.load_general_plugins()
kernels = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
names = [name for name in kernels if name.startswith(("_C::", "_C_", "_moe_C::", "_vllm_fa2_C::"))]
assert len(names) > 100
print(*sorted(name for name in names if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "BackendSelect")))
"""


@pytest.mark.parametrize("run", [[], ["--force"]], ids=["default", "forced"])
def test_where_its_binaries_cannot_run_only_ops_that_launch_no_kernel_are_left_alone(run):
    printed = cli("run", *run, "--", sys.executable, "-c", UNGUARDED, **environment("V100")).stdout
    assert printed.splitlines()[-1] == "_C::weak_ref_tensor _C_cache_ops::swap_blocks"
