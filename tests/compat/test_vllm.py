"""The parts of the vLLM plugin that need no vLLM. tests/stacks/engine runs all of it in the real one."""

import subprocess
import sys
import textwrap
import tomllib

import pytest
import torch
from support import ROOT, cli, finish, python, start
from support.binaries import library
from support.numerics import normal

from jitcache.artifacts.fetch import Destination
from jitcache.compat.vllm import grouped_topk, pascal
from jitcache.compat.vllm.survey import survey
from jitcache.compiler.target import Target

BINARIES = {  # with the SMs of the 0.35.0 wheel
    "_C_stable_libtorch.abi3.so": "75 80 90 100 120",
    "_moe_C_stable_libtorch.abi3.so": "75 80 90 100 120",
    "vllm_flash_attn/_vllm_fa2_C.abi3.so": "80 ptx80",
    "vllm_flash_attn/_vllm_fa3_C.abi3.so": "90a",
}
PLATFORM = """
    import os, types
    class current_platform:
        is_cuda, get_device_name = lambda: True, lambda: "a GPU"
        get_device_capability = lambda: types.SimpleNamespace(to_int=lambda: int(os.environ["JITCACHE_EMULATE"]))
"""
LOAD = "import jitcache.compat.hook as hook, sys; hook.load_vllm_plugin(); print('vllm' in sys.modules)"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A vLLM of the future, which has none of today's hooks."""
    folder = tmp_path_factory.mktemp("site") / "vllm"
    for name, code in BINARIES.items():
        library(folder / name, code, cuda=13)
    (folder / "__init__.py").write_text('__version__ = "9.0.0"')
    (folder / "platforms.py").write_text(textwrap.dedent(PLATFORM))
    return folder.parent


@pytest.mark.parametrize(
    ("sm", "driver", "is_forced", "swapped"),
    [
        (61, (12, 6), False, "attention ops routing experts pascal"),
        (70, (13, 0), False, "attention ops routing experts"),
        (75, (13, 0), False, "attention experts"),
        (80, (13, 0), False, ""),
        (89, (13, 0), True, "attention ops routing experts"),
        (90, (13, 0), False, ""),
        (120, (13, 0), False, ""),
        (110, (13, 0), False, "ops routing experts"),
    ],
)
def test_only_what_cannot_run_or_has_no_tensor_cores_is_swapped(site, sm, driver, is_forced, swapped):
    found = survey(str(site / "vllm"), Destination(Target(sm), driver), is_forced)
    assert [part for part, why in found._replace(unusable=())._asdict().items() if why] == swapped.split()


def test_attention_alone_is_swapped_where_only_it_lacks_the_gpu(tmp_path):
    library(tmp_path / "_C_stable_libtorch.abi3.so", "80 120")
    library(tmp_path / "vllm_flash_attn/_vllm_fa2_C.abi3.so", "80")
    attention, *others, unusable = survey(str(tmp_path), Destination(Target(120), (13, 0)), False)
    assert attention == "_vllm_fa2_C.abi3.so cannot run (it has no code for sm_120)"
    assert not any(others)
    assert unusable == ("vllm_flash_attn._vllm_fa2_C",)


def test_force_does_not_change_which_binaries_cannot_run(site):
    on_volta, on_ada = (survey(str(site / "vllm"), Destination(Target(sm), (13, 0)), True) for sm in (70, 89))
    assert on_volta.unusable == ("vllm_flash_attn._vllm_fa2_C", "_C_stable_libtorch", "_moe_C_stable_libtorch")
    assert on_ada.unusable == ()


def test_a_vllm_that_was_built_for_hopper_alone_is_swapped_on_ada(tmp_path):
    library(tmp_path / "_C_stable_libtorch.abi3.so", "90a")
    assert "no code for sm_89" in survey(str(tmp_path), Destination(Target(89), (13, 0)), False).ops


def test_without_jitcache_run_it_does_not_even_import_vllm(site):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert declared["vllm.general_plugins"] == {"jitcache": "jitcache.compat.hook:load_vllm_plugin"}
    finished = finish(start("-c", LOAD, PYTHONPATH=site, JITCACHE_EMULATE="70"))
    assert (finished.stdout, finished.stderr) == ("False\n", "")


@pytest.mark.parametrize(("sm", "said"), [(80, "nothing is swapped"), (70, "but NOT attention, though")])
def test_a_version_that_has_drifted_starts_and_is_told_so_once(site, sm, said):
    code = f"{LOAD}; import subprocess; subprocess.run([sys.executable, '-c', {LOAD!r}], check=True)"
    printed = cli("run", "--", sys.executable, "-c", code, PYTHONPATH=site, JITCACHE_EMULATE=sm).stderr
    assert printed.count(said) == printed.count("has not been tried with this version") == 1


def test_the_ops_left_in_a_binary_that_cannot_run_are_refused_whatever_they_look_like(write):
    defines_ops = """
        import torch
        libraries = {name: torch.library.Library(name, "DEF") for name in ("_C", "_C_cache_ops", "_moe_C")}
        for namespace, schema in [
            ("_C", "returns(Tensor x) -> Tensor"),
            ("_C", "returns.out(Tensor x) -> Tensor"),
            ("_C", "weak_ref_tensor(Tensor x) -> Tensor"),
            ("_C_cache_ops", "takes_a_list(Tensor[] x) -> Tensor"),
            ("_moe_C", "in_a_healthy_binary(Tensor x) -> Tensor"),
        ]:
            libraries[namespace].define(schema)
            for key in ("CUDA", "CPU", "Meta"):
                libraries[namespace].impl(schema.partition("(")[0], lambda x: x[0], key)
    """
    code = """
        import torch
        from jitcache.compat.vllm import refusals, survey
        refusals.install(survey.Survey(*[None] * 5, unusable=("_C_stable_libtorch",)))
        def outcome(op, x):
            try: return op(x).numel()
            except jitcache.UnsupportedDeviceError as error: return str(error).split(",")[0].split()[-1]
        ops, x = torch.ops, torch.ones(2)
        refused = [(ops._C.returns.default, x), (ops._C.returns.out, x), (ops._C_cache_ops.takes_a_list, [x])]
        allowed = [(ops._C.weak_ref_tensor, x), (ops._moe_C.in_a_healthy_binary, x), (ops._C.returns, x.to("meta"))]
        print(json.dumps([outcome(*each) for each in refused + allowed]))
    """
    site = write("site/vllm/_C_stable_libtorch.py", textwrap.dedent(defines_ops)).parents[1]
    assert python(code, PYTHONPATH=site) == ["_C::returns", "_C::returns.out", "_C_cache_ops::takes_a_list", 1, 1, 1]


@pytest.mark.parametrize(("groups", "chosen_groups", "renormalize"), [(1, 1, True), (8, 3, True), (4, 2, False)])
def test_the_grouped_router_agrees_with_glm_4_5s(groups, chosen_groups, renormalize):
    from transformers.models.glm4_moe import Glm4MoeConfig, modeling_glm4_moe

    sizes = {"n_group": groups, "topk_group": chosen_groups, "norm_topk_prob": renormalize}
    config = Glm4MoeConfig(
        hidden_size=32, n_routed_experts=32, num_experts_per_tok=4, routed_scaling_factor=2.5, **sizes
    )
    router, logits, bias = modeling_glm4_moe.Glm4MoeTopkRouter(config), normal(50, 32), normal(32, seed=1) / 4
    router.weight.data, router.e_score_correction_bias = torch.eye(32), bias
    _, weights, ids = router(logits)
    is_padding = torch.arange(50) == 49
    our_weights, our_ids = grouped_topk(logits, groups, chosen_groups, 4, renormalize, 2.5, bias, 1, is_padding)
    assert (our_ids.dtype, our_ids[49].tolist(), our_weights[49].tolist()) == (torch.int32, [-1] * 4, [0] * 4)
    ours = torch.zeros(49, 32).scatter(1, our_ids[:49].long(), our_weights[:49])
    torch.testing.assert_close(ours, torch.zeros(49, 32).scatter(1, ids[:49], weights[:49]))


def test_run_adds_the_plugin_to_those_that_vllm_is_allowed():
    assert cli("run", "--", "printenv", "VLLM_PLUGINS", VLLM_PLUGINS="lora").stdout == "lora,jitcache\n"


def test_tritons_atomics_and_eviction_hints_assemble_for_pascal_once_lowered(write, tmp_path, monkeypatch):
    import triton

    source = """
        import triton, triton.language as tl
        @triton.jit
        def count(bins, values):
            lanes = tl.arange(0, 128)
            tl.atomic_add(bins + tl.load(values + lanes, eviction_policy="evict_last"), 1, mask=lanes < 99)
            tl.store(values, tl.atomic_or(bins, 2, sem="relaxed") + tl.atomic_add(bins + 1, 0, sem="acquire"))
    """
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(write("histogram.py", textwrap.dedent(source)).parent)
    kernel = triton.compiler.ASTSource(__import__("histogram").count, {"bins": "*i32", "values": "*i32"})
    compiled = triton.compile(kernel, target=triton.backends.compiler.GPUTarget("cuda", 75, 32))
    ptx = compiled.asm["ptx"].replace(".target sm_75", ".target sm_61")

    def assembles(text):
        command = [triton.knobs.nvidia.ptxas.path, "-arch=sm_61", write("k.ptx", text), "-o", tmp_path / "k.cubin"]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert not assembles(ptx)
    assert assembles(pascal.lower(ptx))
    assert pascal.lower(ptx).count("membar.sys") == 3  # on both sides of the first atomic, and after the acquiring load
