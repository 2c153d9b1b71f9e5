"""The parts of the SGLang plugin that need no SGLang. tests/stacks/sglang runs all of it in the real one."""

import pytest
from support import finish, start_python
from support.binaries import library

from jitcache import binaries
from jitcache.artifacts.fetch import Destination
from jitcache.compat import stack
from jitcache.compat.catalog.sglang import SGLANG
from jitcache.compiler.target import Target

LOAD = """
    import types, torch
    gpu = types.SimpleNamespace(name="a GPU", major=int(os.environ["JITCACHE_EMULATE"]) // 10, minor=0)
    torch.version.cuda, torch.cuda.is_available, torch.cuda.device_count = "12.6", lambda: True, lambda: 1
    torch.cuda.get_device_properties = lambda ordinal: gpu
    jitcache.compat.install()
    try:
        jitcache.compat.hook.load_sglang_plugin()
    except Exception:  # as SGLang does
        pass
    print("serving")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """An SGLang of the future, which has none of today's hooks, beside a binary with today's SMs."""
    folder = tmp_path_factory.mktemp("site")
    library(folder / "sgl_kernel/sm100/common_ops.abi3.so", "80 89 90 90a 100f 120a", cuda=13)
    (folder / "sglang").mkdir()
    (folder / "sglang/__init__.py").write_text('__version__ = "9.0.0"')
    return folder


@pytest.mark.parametrize(
    ("sm", "driver", "is_forced", "swapped"),
    [
        (60, (12, 2), False, "attention norms quantised experts gated some all-reduce, Triton's"),
        (70, (13, 0), False, "attention norms quantised experts gated some all-reduce,"),
        (75, (13, 0), False, "quantised experts gated all-reduce,"),
        (80, (13, 0), False, ""),
        (80, (12, 4), False, "quantised experts all-reduce,"),
        (89, (13, 0), True, "attention norms quantised experts gated some"),
        (90, (13, 0), False, ""),
        (120, (13, 0), False, ""),
    ],
)
def test_only_what_cannot_run_is_swapped(site, sm, driver, is_forced, swapped):
    where, binary = Destination(Target(sm), driver), binaries.read(str(next(site.rglob("*.so"))))
    found = [
        part.names[0].split()[0]
        for part in SGLANG.parts
        if stack.decide(part, [binary] * part.is_in(binary.path, sm), where, is_forced).reason
    ]
    assert found == swapped.split()


def test_a_version_that_has_drifted_starts_where_nothing_is_swapped(site):
    finished = finish(start_python(LOAD, PYTHONPATH=site, JITCACHE_EMULATE=80))
    assert finished.stdout == "serving\n"
    assert "SGLang 9.0.0: nothing is swapped on a GPU (sm_80)" in finished.stderr


def test_it_stops_where_its_kernels_cannot_be_refused_though_it_swallows_exceptions(site):
    finished = finish(start_python(LOAD, PYTHONPATH=site, JITCACHE_EMULATE=70), status=1)
    assert not finished.stdout
    assert "but NOT attention, KV write" in finished.stderr
    assert "could not be refused, so its results could be wrong. This SGLang differs" in finished.stderr
