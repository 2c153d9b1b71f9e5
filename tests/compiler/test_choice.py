import re

import numpy as np
import pytest
from support import FILL, pinned_nvrtc, python
from support.devices import emulate

import jitcache
from jitcache import ToolchainError
from jitcache.compiler import choice, discovery, pool, toolchain
from jitcache.compiler.target import Target


def chosen(target, driver=None):
    result = choice.choose(Target.parse(target), driver, "it")
    return result.toolchain.release, str(result.target), result.ptx_only


def filled():
    out = np.zeros(4, np.int32)
    jitcache.from_source(FILL)[1, 4](out, 7)
    return out.tolist()


def test_the_oldest_major_that_knows_the_sm_is_chosen():
    assert [chosen(sm)[0][0] for sm in (61, 90, 121, 110, 88)] == [12, 12, 12, 13, 13]


def test_within_a_major_the_newest_release_is_chosen():
    code = "from jitcache.compiler import discovery; print([list(t.release) for t in discovery.discover().toolchains])"
    releases = python(code, PYTHONPATH=f"{pinned_nvrtc('12.8')}:{pinned_nvrtc('13.0')}:{pinned_nvrtc('13.5')}")
    assert releases[:2] == [[12, 9], [12, 8]]
    assert releases[2] > releases[3] == [13, 0]


@pytest.mark.parametrize("pinned", ["12.1", "12.8", "13.0", "13.5", None])
def test_the_table_of_sms_is_what_each_release_says(pinned):
    jitcache.configure(nvrtc=pinned and pinned_nvrtc(pinned))
    for each in discovery.discover().toolchains:
        told = set(pool.ask(each, ("architectures",), "asking"))
        assert choice.known_sms(each) == told
        assert toolchain.listed_sms(each.release) <= told


@pytest.mark.parametrize("pinned", ["12.1", "12.8", "13.0"])
def test_each_release_that_torch_pins_compiles_and_runs(emulator, pinned):
    jitcache.configure(nvrtc=pinned_nvrtc(pinned))
    assert filled() == [7] * 4
    assert f"release {pinned}" in jitcache.from_source(FILL).compile().ptx


def test_an_unknown_gpu_gets_a_cubin_of_its_major_and_one_warning(caplog):
    jitcache.configure(nvrtc=pinned_nvrtc("12.8"))
    emulate("sm_121")
    assert filled() == filled() == [7] * 4
    (message,) = caplog.messages
    assert message.startswith("no usable NVRTC knows sm_121, so it gets a cubin for sm_120. Install one")
    assert "'nvidia-cuda-nvrtc-cu12>=12.9'" in message


def test_an_unknown_major_gets_ptx(caplog):
    jitcache.configure(nvrtc=pinned_nvrtc("12.8"))
    emulate("sm_130")
    assert filled() == [7] * 4
    assert jitcache.from_source(FILL).compile().cubin == b""
    assert "PTX" in caplog.text


def test_a_kernel_is_never_built_for_an_sm_below_its_min_sm(write):
    def needing(sm):
        return jitcache.get(write(f"k{sm}.cu", f"// /// kernel\n// min_sm = {sm}\n// ///\n{FILL}"))

    jitcache.configure(nvrtc=pinned_nvrtc("12.1"))
    assert needing(90).compile(120).target.sm == 90
    with pytest.raises(ToolchainError, match=r"nvidia-cuda-nvrtc-cu12>=12\.8"):
        needing(100).compile(120)


def test_a_compiler_newer_than_the_driver_is_passed_over():
    assert chosen(88, driver=(12, 8)) == ((12, 9), "sm_86", False)


def test_ptx_newer_than_the_driver_is_refused():
    with pytest.raises(ToolchainError, match=r"(?s)PTX that is too new.*update the driver to 580"):
        chosen(110, driver=(12, 8))


@pytest.mark.parametrize(
    ("pinned", "sm", "driver", "message"),
    [
        ("13.0", 61, (12, 2), r"cuda:0 \(.*sm_61, driver CUDA 12.2\).*NVRTC 13.0.*pip install nvidia-cuda-nvrtc-cu12"),
        ("13.0", 61, (13, 0), "starts at sm_75.*pip install nvidia-cuda-nvrtc-cu12"),
        ("13.0", 90, (12, 8), "needs a driver for CUDA 13.*pip install nvidia-cuda-nvrtc-cu12"),
    ],
)
def test_a_compiler_that_cannot_reach_the_gpu_names_the_one_to_install(pinned, sm, driver, message):
    jitcache.configure(nvrtc=pinned_nvrtc(pinned))
    emulate(sm).driver_version = driver
    with pytest.raises(ToolchainError, match="(?s)" + message):
        filled()


def test_a_family_target_needs_12_9():
    jitcache.configure(nvrtc=pinned_nvrtc("12.8"))
    with pytest.raises(ToolchainError, match=r"nvidia-cuda-nvrtc-cu12>=12\.9"):
        chosen("100f")


@pytest.mark.parametrize(("target", "min_sm"), [("120a", 0), ("120", 100)])
def test_what_torchs_old_nvrtc_cannot_build_gets_a_command_that_leaves_its_pin_alone(target, min_sm):
    jitcache.configure(nvrtc=pinned_nvrtc("12.1"))
    command = (
        "pip install --upgrade --target ~/nvrtc 'nvidia-cuda-nvrtc-cu12>=12.8' nvidia-cuda-runtime-cu12 "
        "&& export JITCACHE_NVRTC=~/nvrtc"
    )
    with pytest.raises(ToolchainError, match=re.escape(command)):
        choice.choose(Target.parse(target), (12, 8), "it", min_sm)


def test_a_specific_target_has_no_fall_back():
    with pytest.raises(ToolchainError, match="knows no NVRTC release with sm_130a"):
        chosen("130a")
