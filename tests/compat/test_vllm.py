"""The parts of the vLLM plugin that need no vLLM. tests/stacks/engine runs all of it in the real one."""

import re
import shutil
import subprocess
import sys
import textwrap
import tomllib

import pytest
import torch
from support import ROOT, cli, finish, python, start, start_python
from support.binaries import library
from support.devices import emulate
from support.numerics import normal

from jitcache import binaries
from jitcache.artifacts.fetch import Destination
from jitcache.compat import stack
from jitcache.compat.catalog.vllm import OLD_VLLM, VLLM, VLLM_ELEMENTWISE, vllm_in
from jitcache.compat.stack import PASCAL
from jitcache.compat.takeover import Gpu, Takeover
from jitcache.compat.triton import pascal
from jitcache.compat.vllm import grouped_topk, topk_sigmoid, vocab_parallel_embedding
from jitcache.compiler.target import Target
from jitcache.doctor import advice, findings

BINARIES = {  # with the SMs of the 0.35.0 wheel
    "_C_stable_libtorch.abi3.so": "75 80 90 100 120",
    "_moe_C_stable_libtorch.abi3.so": "75 80 90 100 120",
    "vllm_flash_attn/_vllm_fa2_C.abi3.so": "80 ptx80",
    "vllm_flash_attn/_vllm_fa3_C.abi3.so": "90a",
}
PLATFORM = """
    import os, types
    class Platform:
        is_cuda, get_device_name = lambda self: True, lambda self, ordinal: "a GPU"
        device_count, get_attn_backend_cls = lambda self: 1, None
        verify_quantization = check_if_supports_dtype = None
        get_device_capability = lambda self, ordinal: types.SimpleNamespace(to_int=lambda: int(os.environ["JITCACHE_EMULATE"]))
    current_platform = Platform()
"""
LOAD = "import jitcache.compat.hook as hook, sys; hook.load_vllm_plugin(); print('vllm' in sys.modules)"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A vLLM of the future, which has none of today's hooks."""
    folder = tmp_path_factory.mktemp("site") / "vllm"
    for name, code in BINARIES.items():
        library(folder / name, code, cuda=13)
    (folder / "__init__.py").write_text('__version__ = "9.0.0"')
    (folder / "envs.py").write_text("environment_variables = {}")
    (folder / "platforms.py").write_text(textwrap.dedent(PLATFORM))
    return folder.parent


def installed(folder):
    return [binaries.read(str(path), "vllm") for path in sorted(folder.rglob("*.so"))]


def decisions(folder, sm, driver=(13, 0), is_forced=False):
    """Each part that is replaced, by the first word of its name."""
    where, found = Destination(Target(sm), driver), {}
    for part in VLLM.parts:
        own = [each for each in installed(folder) if part.is_in(each.path, sm)]
        found[part.names[0].split()[0]] = stack.decide(part, own, where, is_forced)
    return {name: decision for name, decision in found.items() if decision.reason}


@pytest.mark.parametrize(
    ("sm", "driver", "is_forced", "swapped"),
    [
        (61, (12, 6), False, "attention norms quantised expert experts gated some Triton's"),
        (70, (13, 0), False, "attention norms quantised expert experts gated some"),
        (75, (13, 0), False, "attention experts gated"),
        (80, (13, 0), False, ""),
        (89, (13, 0), True, "attention norms quantised expert experts gated some"),
        (90, (13, 0), False, ""),
        (100, (13, 0), False, ""),
        (120, (13, 0), False, ""),
        (110, (13, 0), False, "norms quantised expert experts"),
    ],
)
def test_only_what_cannot_run_or_has_no_tensor_cores_is_swapped(site, sm, driver, is_forced, swapped):
    assert list(decisions(site, sm, driver, is_forced)) == swapped.split()


def test_attention_alone_is_swapped_where_only_it_lacks_the_gpu(tmp_path):
    library(tmp_path / "vllm/_C_stable_libtorch.abi3.so", "80 120")
    path = str(library(tmp_path / "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so", "80"))
    assert decisions(tmp_path, 120) == {"attention": (f"{path} cannot run (it has no code for sm_120)", (path,))}


def test_force_does_not_change_which_binaries_cannot_run(site):
    on_volta, on_ada = (decisions(site, sm, is_forced=True).values() for sm in (70, 89))
    assert len({path for each in on_volta for path in each.unusable}) == 3
    assert not any(each.unusable for each in on_ada)


def test_a_vllm_that_was_built_for_hopper_alone_is_swapped_on_ada(tmp_path):
    library(tmp_path / "vllm/_C_stable_libtorch.abi3.so", "90a")
    assert "no code for sm_89" in decisions(tmp_path, 89)["norms"].reason


@pytest.mark.parametrize("sm", [70, 75, 80, 90, 110])
def test_the_doctor_promises_just_what_the_plugin_swaps(site, sm):
    examined = findings.examine(installed(site), [Destination(Target(sm), (13, 0))])
    promised = {name.split()[0] for each in examined for name in advice.replacement_of(each).names}
    assert promised - {"activations", "rotary", "KV"} == set(decisions(site, sm))


def test_a_wheel_is_the_same_stack_as_its_folder_whatever_its_version(tmp_path):
    library(tmp_path / "site/vllm/_C.abi3.so", "80")
    wheel = shutil.move(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "site"), tmp_path / "vllm-0.21.0-any.whl")
    assert vllm_in(f"{wheel}/vllm") is vllm_in(str(tmp_path / "site/vllm")) is OLD_VLLM


def test_without_jitcache_run_it_does_not_even_import_vllm(site):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert declared["vllm.general_plugins"] == {"jitcache": "jitcache.compat.hook:load_vllm_plugin"}
    finished = finish(start("-c", LOAD, PYTHONPATH=site, JITCACHE_EMULATE="70"))
    assert (finished.stdout, finished.stderr) == ("False\n", "")


@pytest.mark.parametrize(("run", "said"), [([], "nothing is swapped"), (["--force"], "but NOT experts, though")])
def test_a_version_that_has_drifted_starts_and_is_told_so_once(site, run, said):
    code = f"{LOAD}; import subprocess; subprocess.run([sys.executable, '-c', {LOAD!r}], check=True)"
    printed = cli("run", *run, "--", sys.executable, "-c", code, PYTHONPATH=site, JITCACHE_EMULATE=80).stderr
    assert printed.count(said) == printed.count("has not been tried with this version") == 1
    assert ("This vLLM differs" in printed) == bool(run)


def test_it_does_not_start_if_the_kernels_that_cannot_run_cannot_be_refused(site):
    code = f"import jitcache.compat; jitcache.compat.install(); {LOAD}"
    printed = finish(start("-c", code, PYTHONPATH=site, JITCACHE_EMULATE=61), status=1).stderr
    assert "could not be refused, so its results could be wrong. This vLLM differs" in printed


ANY_VLLM = """
    import importlib.machinery, importlib.util, pkgutil, torch, vllm.envs, vllm.platforms

    class Anything(type):
        "A class that has every attribute, and works as a decorator or returns one."
        __getattr__ = lambda cls, name: type.__getattribute__(cls, name) if name[:2] == "__" else Anything(name, (), {})
        __call__ = lambda cls, first=None, *rest: first if isinstance(first, type) else cls

    class Finder:
        find_spec = lambda name, *_: importlib.machinery.ModuleSpec(name, Finder, is_package=True) if name.startswith("vllm.") else None
        create_module = lambda spec: None
        exec_module = lambda module: setattr(module, "__getattr__", lambda name: Anything.__getattr__(Anything, name))

    sys.meta_path.insert(0, Finder)
    from jitcache.compat import hook, switch
    switch.attach = lambda *arguments: True
    hook.install()
"""


def test_every_adapter_installs_in_a_vllm_that_has_every_name(site):
    code = ANY_VLLM + "    hook.load_vllm_plugin()"
    printed = finish(start_python(code, PYTHONPATH=site, JITCACHE_EMULATE=61)).stderr
    assert "NOT" not in printed
    assert len("; ".join(re.findall(r"(?m)^  (.*), because ", printed)).split("; ")) == len(VLLM.parts)


@pytest.mark.parametrize(
    ("version", "adapter", "error"),
    [
        ("9.0.0", "def install(:", "SyntaxError"),
        ("9.0.0", "from jitcache.compat import misspelt", "ImportError"),
        ("9.0.0", "def install(part, takeover): part.misspelt", "AttributeError"),
        (VLLM.tried[-1], "from vllm import misspelt", "ImportError"),
    ],
)
def test_a_bug_in_an_adapter_is_reported_as_ours_with_its_traceback(site, write, version, adapter, error):
    folder = write("adapters/attention.py", adapter).parent
    for name in ("experts", "delta_rule"):
        write(f"adapters/{name}.py", "import vllm\ndef install(part, takeover): pass")
    write("adapters/dispatcher.py", "def refuse_the_rest(path, takeover): pass")
    code = f"""
        import vllm, jitcache.compat.vllm as ours
        vllm.__version__, ours.__path__ = {version!r}, [{str(folder)!r}, *ours.__path__]
        jitcache.compat.install()
        jitcache.compat.hook.load_vllm_plugin()
    """
    printed = finish(start_python(code, PYTHONPATH=site, JITCACHE_EMULATE=75)).stderr
    assert re.search(
        rf"(?s)NOT attention.*jitcache's plugin failed.*Traceback.*adapters/attention.py.*{error}", printed
    )
    assert "differs" not in printed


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
        from jitcache.compat.vllm import dispatcher
        import types, vllm._C_stable_libtorch as binary
        sys.modules["vllm"].__file__ = binary.__file__
        dispatcher.refuse_the_rest(binary.__file__, types.SimpleNamespace(unusable=lambda: {binary.__file__}))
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
@pytest.mark.parametrize("scoring", [0, 1], ids=["given scores", "sigmoid"])
def test_the_grouped_router_agrees_with_glm_4_5s(emulator, lasting_cache, groups, chosen_groups, renormalize, scoring):
    from transformers.models.glm4_moe import Glm4MoeConfig, modeling_glm4_moe

    sizes = {"n_group": groups, "topk_group": chosen_groups, "norm_topk_prob": renormalize}
    config = Glm4MoeConfig(
        hidden_size=32, n_routed_experts=32, num_experts_per_tok=4, routed_scaling_factor=2.5, **sizes
    )
    router, logits, bias = modeling_glm4_moe.Glm4MoeTopkRouter(config), normal(50, 32), normal(32, seed=1) / 4
    router.weight.data, router.e_score_correction_bias = torch.eye(32), bias
    _, weights, ids = router(logits)
    is_padding = torch.arange(50) == 49
    given = logits if scoring else logits.sigmoid()
    our_weights, our_ids = grouped_topk(given, groups, chosen_groups, 4, renormalize, 2.5, bias, scoring, is_padding)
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


def test_a_rank_embeds_its_own_tokens_and_gives_zeros_for_the_rest():
    """It has tokens 10 to 13, two rows of padding, and the added tokens 100 and 101."""
    weight, out = normal(8, 4, dtype=torch.float16), torch.full((7, 4), torch.nan, dtype=torch.float16)
    weight[4:6] = torch.nan
    vocab_parallel_embedding(out, torch.tensor([10, 13, 14, 9, 100, 101, 102]), weight, 10, 14, 2, 100, 102)
    zeros = torch.zeros(4, dtype=torch.float16)
    assert torch.equal(out, torch.stack([weight[0], weight[3], zeros, zeros, weight[6], weight[7], zeros]))


def test_the_sigmoid_routers_bias_chooses_the_experts_but_does_not_weigh_them(emulator, lasting_cache):
    logits, bias = torch.tensor([[2.0, 1.0, 0.0, -1.0]]), torch.tensor([0.0, -9.0, 0.0, 9.0])
    weights, ids = torch.empty(1, 2), torch.empty(1, 2, dtype=torch.int32)
    topk_sigmoid(weights, ids, None, logits, True, bias, 2.5, None)
    chosen = logits[0, [3, 0]].sigmoid()
    assert ids.tolist() == [[3, 0]]
    torch.testing.assert_close(weights[0], 2.5 * chosen / chosen.sum())


def test_each_worker_goes_by_its_own_gpu_and_other_processes_by_the_oldest_in_use(site, monkeypatch):
    emulate(80)
    gpus = [Gpu("A100", 80), Gpu("V100", 70), Gpu("P40", 61)]
    takeover = Takeover(VLLM, [str(each) for each in site.rglob("*.so")], gpus)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert takeover.replaces_anywhere(PASCAL)
    assert not takeover.replaces(VLLM_ELEMENTWISE)
    takeover.use([0, 1])
    assert (takeover.replaces(VLLM_ELEMENTWISE), takeover.replaces(PASCAL)) == (True, False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert not takeover.replaces(VLLM_ELEMENTWISE)
    assert not takeover.unusable()
