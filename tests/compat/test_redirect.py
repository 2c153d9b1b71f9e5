"""The redirect, on small packages with the real ones' module names. checks/ tries the real ones."""

import signal
import sys
import textwrap

import pytest
from support import cli, finish, last_json, python, start
from support.binaries import library

# Their kernels write -1, and ours give 1.
PACKAGES = {
    "flashinfer/__init__.py": "from .norm import rmsnorm",
    "flashinfer/norm.py": "import torch\nfrom .jit import env\ndef rmsnorm(input, weight): return -torch.ones_like(input)",
    "flashinfer/jit/env.py": "import os\nFLASHINFER_JIT_DIR = os.path.dirname(__file__)",
}
ASK = """
    import torch, flashinfer
    def ask(device=0, function=None):
        x = jitcache.emulator.on_device(torch.ones(2, 8), device)
        return round((function or flashinfer.rmsnorm)(x, x[0]).mean().item())
"""


@pytest.fixture
def site(write, tmp_path, lasting_cache):
    for name, text in PACKAGES.items():
        write(f"site/{name}", text)
    return tmp_path / "site"


def script(*parts):
    return "import json, os, sys, jitcache\n" + "\n".join(map(textwrap.dedent, parts))


def test_each_device_is_decided_by_the_librarys_own_binary_and_each_swap_is_logged_once(site):
    library(site / "flashinfer/jit/norm/norm.so", "80")
    code = script(ASK, "print([ask(device) for device in (0, 1, 2, 0, 1, 2)])")
    finished = cli("run", "--", sys.executable, "-c", code, PYTHONPATH=site, JITCACHE_EMULATE="86,90,60")
    assert last_json(finished) == [-1, 1, 1] * 2
    first, second = finished.stderr.splitlines()
    assert "flashinfer.norm.rmsnorm now runs jitcache's kernel on cuda:1" in first
    assert "its own starts at sm_75" in second


@pytest.mark.parametrize(("options", "answer"), [([], -1), (["--force"], 1)])
def test_a_library_that_can_build_its_own_is_left_alone_unless_forced(site, options, answer):
    finished = cli(
        "run", *options, "--", sys.executable, "-c", script(ASK, "print(ask())"), PYTHONPATH=site, JITCACHE_EMULATE="90"
    )
    assert last_json(finished) == answer


def test_install_reaches_earlier_imports_spawned_workers_and_compiled_code_and_starts_no_driver(site, write):
    main = """
        from flashinfer.norm import rmsnorm as imported_earlier
        if __name__ == "__main__":
            import multiprocessing
            jitcache.compat.install()
            untouched = jitcache.process.state.host is None
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                compiled = torch.compile(lambda x, w: flashinfer.rmsnorm(x, w), fullgraph=True, backend="eager")
                print(json.dumps([untouched, ask(0, compiled), ask(0, imported_earlier), pool.apply(ask)]))
    """
    assert last_json(finish(start(write("main.py", script(ASK, main)), PYTHONPATH=site, JITCACHE_EMULATE="60"))) == [
        True,
        1,
        1,
        1,
    ]


def test_an_op_in_the_dispatcher_is_overridden_on_the_devices_that_need_it(site, write):
    binary = library(site / "binary.so", "80 90")
    module = f"""
        import torch
        __file__ = {str(binary)!r}
        library = torch.library.Library("_C", "DEF")
        library.define("rms_norm(Tensor! result, Tensor input, Tensor weight, float epsilon) -> ()")
        library.impl("rms_norm", lambda result, *_: result.fill_(-1) is None or None, "CPU")
    """
    write("site/vllm/_C.py", textwrap.dedent(module))
    code = """
        import vllm._C
        def through_the_op(x, weight):
            torch.ops._C.rms_norm(x, x, jitcache.emulator.on_device(weight.clone(), device), 1e-6)
            return x
        answers = []
        for device in (0, 1):
            with torch.inference_mode():
                answers.append(ask(device, through_the_op))
        print(answers)
    """
    assert python(script("jitcache.compat.install()", ASK, code), PYTHONPATH=site, JITCACHE_EMULATE="90,120") == [-1, 1]


def test_run_passes_on_arguments_status_and_signals_and_keeps_the_users_sitecustomize(write):
    site = write("own/sitecustomize.py", "MINE = 5").parent
    code = "import sys, sitecustomize; print(sys.argv[1:]); sys.exit(sitecustomize.MINE)"
    assert (
        cli("run", "--", sys.executable, "-c", code, "--force", "a b", status=5, PYTHONPATH=site).stdout
        == "['--force', 'a b']\n"
    )
    process = start("-m", "jitcache", "run", "sh", "-c", "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done")
    process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    finish(process, status=7)
    assert "cannot run 'no-such-command'" in cli("run", "--", "no-such-command", status=127).stderr
