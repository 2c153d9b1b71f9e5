"""Every built-in variant compiles under the releases of NVRTC that torch 2.4 to 2.7 pin."""

import pytest
from support import pinned_nvrtc

import jitcache
from jitcache.compiler import choice, discovery, pool, toolchain

pytestmark = pytest.mark.timeout(1800)

SMS = sorted(sm for sm in toolchain.listed_sms(toolchain.OLDEST_RELEASE) if sm >= 60)


@pytest.fixture(params=["12.1", "12.4", "12.6"])
def release(request, tmp_path):
    jitcache.configure(nvrtc=pinned_nvrtc(request.param), dir=tmp_path, local_dir="off")
    return request.param


def test_the_table_of_sms_is_what_it_says(release):
    (nvrtc,) = discovery.discover().toolchains
    assert choice.known_sms(nvrtc) == set(pool.ask(nvrtc, ("architectures",), "asking"))


@pytest.mark.parametrize("sm", SMS)
def test_every_variant_compiles(release, sm, caplog):
    artifacts = jitcache.warmup(arch=sm)
    assert {(each.target.sm, bool(each.cubin), f"release {release}," in each.ptx) for each in artifacts} == {
        (sm, True, True)
    }
    assert caplog.messages == []


def test_every_variant_for_blackwell_compiles_to_hoppers_ptx(release):
    assert {(each.target.sm, each.cubin) for each in jitcache.warmup(arch=120)} == {(90, b"")}
