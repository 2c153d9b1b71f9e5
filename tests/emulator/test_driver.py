import threading

import numpy as np
import pytest
from support import FILL
from support.devices import capturing, emulate

import jitcache
from jitcache.driver_api import Error, FunctionAttribute
from jitcache.runtime import devices
from jitcache.runtime.driver import DriverError

EMPTY = 'extern "C" __global__ void k() {}'


def refusal(call, *arguments):
    with pytest.raises(DriverError) as caught:
        call(*arguments)
    return caught.value.code


def load(target, text=EMPTY):
    host, artifact = devices.host(), jitcache.from_source(text).compile(target)
    host.platform.machine.ptx_by_cubin[artifact.cubin] = artifact.ptx
    with host.device().entered():
        return host.driver.query("cuModuleGetFunction", host.driver.query("cuModuleLoadData", artifact.cubin), b"k")


def launch(function, grid=(1, 1, 1), block=(1, 1, 1), shared=0, device=0):
    with devices.host().device(device).entered():
        devices.host().driver.call("cuLaunchKernel", function, *grid, *block, shared, None, None, None)


@pytest.mark.parametrize(("built", "sm"), [("80", 90), ("86", 80), ("90", 120), ("120a", 121), ("75", 61)])
def test_a_cubin_for_another_sm_is_refused(built, sm):
    emulate(sm)
    assert refusal(load, built) == Error.NO_BINARY_FOR_GPU


def test_a_cubin_of_an_earlier_minor_loads(emulator):
    assert load("80")


def test_launch_limits_are_enforced(emulator):
    function = load(89)
    launch(function, block=(32, 32, 1), shared=48 * 1024)
    for wrong in (
        {"block": (33, 32, 1)},
        {"block": (1, 1, 65)},
        {"grid": (1, 65536, 1)},
        {"grid": (0, 1, 1)},
        {"shared": 49153},
    ):
        assert refusal(lambda wrong=wrong: launch(function, **wrong)) == Error.INVALID_VALUE


@pytest.mark.parametrize(("sm", "kib"), [(61, 48), (75, 64), (80, 163), (89, 99), (90, 227), (120, 99)])
def test_shared_memory_can_be_raised_to_the_sms_limit(sm, kib):
    emulate(sm)
    function, call = load(sm), devices.host().driver.call
    attribute = FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert refusal(call, "cuFuncSetAttribute", function, attribute, 1024 * kib + 1) == Error.INVALID_VALUE
    call("cuFuncSetAttribute", function, attribute, 1024 * kib)
    launch(function, shared=1024 * kib)


def test_a_context_belongs_to_one_thread_and_a_function_to_one_context():
    emulate("sm_80,sm_80")
    function, driver, codes = load(80), devices.host().driver, []
    assert refusal(lambda: launch(function, device=1)) == Error.INVALID_HANDLE
    with devices.host().device().entered():
        thread = threading.Thread(target=lambda: codes.append(refusal(driver.call, "cuCtxSynchronize")))
        thread.start()
        thread.join()
    assert codes == [Error.INVALID_CONTEXT]


def test_a_graph_runs_only_when_replayed(emulator):
    out = np.zeros(2, np.int32)
    with capturing() as graph:
        jitcache.from_source(FILL)[1, 2](out, 9)
    assert not out.any()
    graph.replay()
    assert out.tolist() == [9, 9]


def test_synchronising_spoils_a_capture(emulator):
    def capture():
        with capturing():
            assert refusal(devices.host().driver.call, "cuCtxSynchronize") == Error.STREAM_CAPTURE_UNSUPPORTED

    assert refusal(capture) == Error.STREAM_CAPTURE_INVALIDATED


def test_strict_mode_takes_only_placed_arrays(emulator):
    emulator.strict = True
    kernel, out = jitcache.from_source(FILL), np.zeros(4, np.int32)
    with pytest.raises(jitcache.ArgumentError, match="host memory"):
        kernel[1, 2](out[2:], 1)
    assert jitcache.emulator.on_device(out, 0) is out
    kernel[1, 2](out[2:], 1)
    assert out.tolist() == [0, 0, 1, 1]


def test_a_placement_ends_with_its_array(emulator):
    emulator.strict = True
    address = jitcache.emulator.on_device(np.zeros(4), 0).ctypes.data
    assert emulator.device_of(address) is None


def test_operators_allocate_poisoned_buffers(emulator):
    from jitcache.runtime.buffers import empty

    assert np.isnan(empty(np.zeros(5, np.float16), "x")).all()


def test_an_interruption_inside_the_driver_reaches_the_caller(emulator, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("jitcache.emulator.scheduler.run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jitcache.from_source(FILL)[1, 1](np.zeros(1, np.int32), 1)


def test_a_pointer_that_the_host_cannot_read_is_refused(emulator):
    class Foreign:
        __cuda_array_interface__ = {"data": (4096, False), "shape": (1,), "typestr": "<i4"}  # noqa: RUF012

    with pytest.raises(jitcache.ArgumentError, match="real GPU's memory"):
        jitcache.from_source(FILL)[1, 1](Foreign(), 1)
