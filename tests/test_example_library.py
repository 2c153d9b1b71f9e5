"""examples/library, built as a wheel with its cubins, and run where it is installed."""

import os
import shutil
import tomllib

import numpy as np
import pytest
from support import ROOT, finish, python, start

LIBRARY = ROOT / "examples/library"
SMS = (75, 89, 120)  # those of the library's own fixture
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--quiet")

# Small integers, so that float16 is exact too.
X, TAPS, GRAD = np.arange(40) % 7 - 3, np.array([3, -1, 2, 0, 1, -2, 4, 1]), np.arange(40) % 5 - 1
RUN = f"""
    import firlib, torch

    def run(sm, dtype):
        jitcache.configure(emulate=f"sm_{{sm}}")
        x = torch.tensor({X.tolist()}, dtype=dtype, requires_grad=True)
        taps = torch.tensor({TAPS.tolist()}, dtype=torch.float32, requires_grad=True)
        try:
            y = firlib.fir(x, taps)
        except jitcache.NotWarmedError:
            return "not warmed"
        y.backward(torch.tensor({GRAD.tolist()}, dtype=dtype))
        return [y.tolist(), x.grad.tolist(), taps.grad.tolist()]

    results = [run(sm, dtype) for sm in os.environ["SMS"].split() for dtype in (torch.float32, torch.float16)]
    print(json.dumps(dict(jitcache.stats(), results=results, file=firlib.__file__)))
"""
RIGHT = [
    np.convolve(X, TAPS)[: len(X)].tolist(),
    np.correlate(GRAD, TAPS, "full")[len(TAPS) - 1 :].tolist(),
    np.correlate(GRAD, X, "full")[len(X) - 1 :][: len(TAPS)].tolist(),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Where the wheel is installed. The tree that it was built from is gone."""
    folder = tmp_path_factory.mktemp("library")
    source, site = folder / "source", folder / "site"
    shutil.copytree(LIBRARY, source, ignore=shutil.ignore_patterns("build", "*.egg-info"))
    # The builder's own settings must neither stop the build nor keep a cubin out of the wheel.
    variables = {name: "" for name in os.environ if name.startswith("JITCACHE_")}
    warm = ("-m", "jitcache", "warmup", source / "src/firlib/kernels", "--set", "T=float", "--arch", SMS[0])
    finish(start(*warm, **variables | {"JITCACHE_DIR": folder / "own"}))
    variables |= {"JITCACHE_PREBUILT": folder / "own", "JITCACHE_ON_MISS": "error"}
    arch = ",".join(map(str, SMS))
    finish(start("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, source, FIRLIB_ARCH=arch, **variables))
    shutil.rmtree(source)
    finish(start("-m", "pip", "install", *OFFLINE, "--target", site, *folder.glob("*.whl")))
    return site


def run(site, sms, on_miss):
    report = python(RUN, PYTHONPATH=site, SMS=" ".join(map(str, sms)), JITCACHE_ON_MISS=on_miss)
    assert report["file"] == str(site / "firlib/__init__.py")
    return report


def test_it_runs_frozen_on_an_empty_cache(site):
    report = run(site, SMS, "error")
    assert report["results"] == [RIGHT] * 2 * len(SMS)
    assert (report["compiles"], report["tunings"]) == (0, 0)


def test_without_its_cubins_it_does_not(site, tmp_path):
    shutil.copytree(site, tmp_path / "bare", ignore=shutil.ignore_patterns("cubins"))
    assert run(tmp_path / "bare", [89], "error")["results"] == ["not warmed"] * 2


def test_it_tunes_on_the_shipped_cubins_and_compiles_only_for_another_sm(site):
    report = run(site, [89, 61], "compile")
    assert report["results"] == [RIGHT] * 4
    assert (report["compiles"], report["tunings"]) == (4, 8)  # each T and Unroll; each SM, T and direction


def test_its_own_tests_pass_frozen(site, tmp_path):
    shutil.copytree(LIBRARY / "tests", tmp_path / "tests")
    arguments = ("-m", "pytest", "-q", "-k", "sm_", tmp_path / "tests")  # the wheel may lack this machine's GPU
    finish(start(*arguments, PYTHONPATH=site, JITCACHE_ON_MISS="error"))


def test_it_never_asks_an_index_for_jitcache():
    """That name on PyPI is someone else's."""
    table = tomllib.loads((LIBRARY / "pyproject.toml").read_text())
    assert "jitcache" not in str(table["build-system"] | table["project"] | {"description": ""})
