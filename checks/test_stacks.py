"""The doctor and the redirect against the real vLLM 0.9.0 and FlashInfer. `make stacks` installs and runs them."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import standin
from support import ROOT, cli, cli_json, cuobjdump, pinned_nvrtc, python

WHEEL = next((ROOT / ".downloads/wheels").glob("vllm-0.9.0-*.whl"))
VLLM = Path(importlib.util.find_spec("vllm").origin).parent


@pytest.fixture
def variables(tmp_path):
    """vLLM's binaries link to libcuda, so they get the stand-in. They are loaded, and never run."""
    folders = {
        "JITCACHE_DIR": tmp_path,
        "FLASHINFER_WORKSPACE_BASE": tmp_path,
        "HF_HUB_OFFLINE": 1,
        "VLLM_NO_USAGE_STATS": 1,
    }
    folders["JITCACHE_NVRTC"] = pinned_nvrtc("12.8")  # this torch pins 12.6, which is too old
    return {"LD_LIBRARY_PATH": standin.build(tmp_path), "PYTHONPATH": ROOT / "bench", **folders}


def test_the_wheel_is_missing_for_an_rtx_5090_and_whole_for_older_gpus():
    report = cli_json("doctor", WHEEL, "--arch", "RTX 5090", status=1)
    missing = {os.path.basename(each["path"]) for each in report["binaries"] if each["verdict"] == "missing"}
    assert {"_vllm_fa2_C.abi3.so", "_C.abi3.so"} <= missing
    for gpu in ("A100", "L4", "H20"):
        cli("doctor", WHEEL, "--arch", gpu)


def test_it_agrees_with_cuobjdump_on_vllms_binaries():
    assert sum(map(cuobjdump.assert_agrees, VLLM.rglob("*.so"))) == 5


@pytest.mark.parametrize(("layers", "gpu", "swaps"), [("vllm_layers", "RTX 5090", 5), ("flashinfer_layers", "P100", 3)])
def test_their_own_layers_give_the_right_numbers_in_a_spawned_worker(variables, layers, gpu, swaps):
    finished = cli("run", "--", sys.executable, ROOT / "checks/worker.py", layers, JITCACHE_EMULATE=gpu, **variables)
    assert (finished.stdout + finished.stderr).count("now runs jitcache's kernel") == swaps


def test_our_signatures_are_theirs(variables):
    code = """
        import importlib, inspect, torch
        from jitcache.compat.catalogue import REDIRECTS
        def parameters(function):
            return [[each.name, each.kind, repr(each.default)] for each in inspect.signature(function).parameters.values()]
        pairs = []
        for redirect in (each for name, each in REDIRECTS.items() if name != "dropout_layer_norm"):
            theirs, ours = map(importlib.import_module, (redirect.module, f"jitcache.compat.{redirect.ours}"))
            for namespace, _, name in (function.rpartition("::") for function in redirect.functions):
                own = parameters(getattr(ours, name))
                if namespace:
                    schema = getattr(getattr(torch.ops, namespace), name).default._schema
                    pairs.append([[each.name for each in schema.arguments], [each[0] for each in own]])
                else:
                    pairs.append([parameters(getattr(theirs, name)), own])
        print(json.dumps(pairs))
    """
    theirs, ours = zip(*python(code, **variables), strict=True)
    assert len(ours) == 16
    assert ours == theirs


def test_a_healthy_environment_with_a_cuda_build_of_torch_passes():
    for gpu in ("A100", "L4", "H100"):
        assert cli("doctor", "--arch", gpu).stdout.startswith("Nothing is missing")
