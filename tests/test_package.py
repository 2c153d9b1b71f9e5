import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import FILL, ROOT, clone, finish, python, start


def test_an_import_and_a_hit_load_no_dependency_and_no_cuda_library():
    code = """
        (artifact, *_) = jitcache.warmup("rmsnorm", arch="sm_89", dtype="bfloat16")
        heavy = {"numpy", "filelock", "diskcache", "rich", "click", "redis", "torch", "subprocess"}
        mapped = [line for line in open("/proc/self/maps") if "libnvrtc" in line or "libcuda" in line]
        print(json.dumps([artifact.origin, sorted(heavy & set(sys.modules)), mapped]))
    """
    python(code)
    assert python(code) == ["shared", [], []]


def test_the_demo_compiles_once():
    lines = finish(start(ROOT / "examples/cold_then_warm.py")).stdout.splitlines()
    assert [line[:4] + line[-12:] for line in lines[1:]] == ["cold compiles: 1", "warm compiles: 0"]


@pytest.mark.parametrize("form", ["wheel", "git", "no C compiler"])
def test_selftest_and_run_work_when_installed_outside_the_checkout(tmp_path, write, form):
    def run(*command, cwd=tmp_path, **variables):
        finished = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished.stdout

    copy, target, pip = tmp_path / "copy", tmp_path / "installed", (sys.executable, "-m", "pip")
    clone(copy)
    if form != "git":
        run(*pip, "wheel", "--no-deps", str(copy), **({} if form == "wheel" else {"CC": "/no/such/compiler"}))
        (source,) = tmp_path.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
            run("git", *command.split(), cwd=copy)
        source = f"git+file://{copy}"
    run(*pip, "install", "--no-deps", "--target", str(target), str(source))
    shutil.rmtree(copy)

    # A bare interpreter does not see the editable install. The dependencies come from this environment.
    run(sys.executable, "-m", "venv", "--without-pip", "bare")
    bare, command = tmp_path / "bare/bin/python", target / "bin/jitcache"
    path = f"{target}:{sysconfig.get_path('purelib')}"
    report = run(bare, command, "selftest", "rmsnorm", "--json", PYTHONPATH=path)
    assert json.loads(report)["ok"]
    assert bool(list(target.rglob("_fastpath*.so"))) == (form != "no C compiler")
    assert bool(list(target.rglob("_preload*.so"))) == (form != "no C compiler")
    code = f"import jitcache, numpy; x = numpy.zeros(2, 'i4'); jitcache.from_source({FILL!r})[1, 2](x, 7); print(x)"
    assert run(bare, "-c", code, PYTHONPATH=path, JITCACHE_EMULATE="sm_89") == "[7 7]\n"
    write("stack/flashinfer/activation.py", "def silu_and_mul(input, out=None): raise RuntimeError('no kernel image')")
    code = "import torch, flashinfer.activation as f; print(f.silu_and_mul(torch.tensor([20.0, 2.0])).item())"
    variables = {"PYTHONPATH": f"{path}:{tmp_path / 'stack'}", "JITCACHE_EMULATE": "P40"}
    assert run(bare, command, "run", "--", bare, "-c", code, **variables) == "40.0\n"
    assert (target / "jitcache/py.typed").exists()
    for pattern, home in (("*.py", ROOT / "src/jitcache"), ("*", ROOT / "kernels_src")):
        assert {each.name for each in home.rglob(pattern)} <= {each.name for each in target.rglob(pattern)}
