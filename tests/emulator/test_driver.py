import ctypes
import threading

import numpy as np
import pytest
from support import FILL
from support.devices import capturing, emulate

import jitcache
from jitcache.driver_api import CUlaunchAttribute, CUlaunchConfig, Error, EventFlag, FunctionAttribute, LaunchAttribute
from jitcache.runtime import devices
from jitcache.runtime.driver import DriverError

EMPTY = 'extern "C" __global__ void k() {}'


def refusal(call, *arguments):
    with pytest.raises(DriverError) as caught:
        call(*arguments)
    return caught.value.code


def load_module(target, text):
    host, artifact = devices.host(), jitcache.from_source(text).compile(target)
    host.platform.machine.ptx_by_cubin[artifact.cubin] = artifact.ptx
    with host.device().entered():
        return host.driver.query("cuModuleLoadData", artifact.cubin)


def load(target, text=EMPTY):
    module = load_module(target, text)
    with devices.host().device().entered():
        return devices.host().driver.query("cuModuleGetFunction", module, b"k")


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


@pytest.mark.parametrize("name", ["cuCtxSynchronize", "cuMemFree_v2"])
def test_synchronising_or_freeing_spoils_a_capture(emulator, name):
    driver = devices.host().driver
    with devices.host().device().entered():
        arguments = [driver.query("cuMemAlloc_v2", 4)] if "Free" in name else []

    def capture():
        with capturing():
            assert refusal(driver.call, name, *arguments) == Error.STREAM_CAPTURE_UNSUPPORTED

    assert refusal(capture) == Error.STREAM_CAPTURE_INVALIDATED


def test_a_grid_sync_in_a_plain_launch_traps(emulator):
    kernel = jitcache.from_source(
        "#include <cooperative_groups.h>\n__global__ void k() { cooperative_groups::this_grid().sync(); }"
    )
    function, driver = kernel.attributes().handle, devices.host().driver
    with devices.host().device().entered(), pytest.raises(jitcache.LaunchError) as caught:
        driver.call("cuLaunchKernel", function, *[1] * 6, 0, None, None, None)
    assert "trapped" in caught.value.fault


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


def launch_with(function, grid, block=32, **attributes):
    table = (CUlaunchAttribute * len(attributes))()
    for entry, (name, value) in zip(table, attributes.items(), strict=True):
        entry.id, entry.value[: len(value)] = LaunchAttribute[name.upper()], value
    config = CUlaunchConfig(grid, 1, 1, block, 1, 1, 0, None, ctypes.addressof(table), len(table))
    with devices.host().device().entered():
        devices.host().driver.call("cuLaunchKernelEx", config, function, None, None)


@pytest.mark.parametrize(
    ("sm", "threads", "shared", "blocks"),
    [(89, 32, 0, 24), (89, 256, 0, 6), (75, 1024, 0, 1), (80, 65, 0, 21), (89, 32, 19456, 5), (89, 32, 19457, 4)],
)
def test_a_cooperative_grid_is_as_large_as_the_occupancy_allows(sm, threads, shared, blocks):
    emulate(sm)
    function = load(sm)
    query = devices.host().driver.query
    assert query("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared) == blocks
    if not shared:
        launch_with(function, 4 * blocks, threads, cooperative=[1])
        too_large = refusal(lambda: launch_with(function, 4 * blocks + 1, threads, cooperative=[1]))
        assert too_large == Error.COOPERATIVE_LAUNCH_TOO_LARGE


def test_clusters_and_dependent_launches_start_at_sm_90(emulator):
    function = load(89)
    assert refusal(lambda: launch_with(function, 2, cluster_dimension=[2, 1, 1])) == Error.INVALID_CLUSTER_SIZE
    assert refusal(lambda: launch_with(function, 2, programmatic_stream_serialization=[1])) == Error.NOT_SUPPORTED


def test_a_cluster_must_suit_the_grid_and_the_kernel():
    emulate(90)
    free, fixed = load(90), load(90, EMPTY.replace("void", "void __cluster_dims__(2)"))
    driver = devices.host().driver
    assert driver.query("cuFuncGetAttribute", FunctionAttribute.REQUIRED_CLUSTER_WIDTH, fixed) == 2
    launch_with(free, 16, cluster_dimension=[8, 1, 1], programmatic_stream_serialization=[1])
    launch_with(fixed, 4)
    for function, grid, size in ((free, 4, 3), (free, 16, 16), (free, 4, 0), (fixed, 4, 4), (fixed, 3, 2)):
        with pytest.raises(DriverError, match="INVALID_CLUSTER_SIZE"):
            launch_with(function, grid, cluster_dimension=[size, 1, 1])
    driver.call("cuFuncSetAttribute", free, FunctionAttribute.NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    launch_with(free, 16, cluster_dimension=[16, 1, 1])


def test_events_count_each_warps_instructions(emulator):
    function, driver = load(89), devices.host().driver
    with devices.host().device().entered():
        start, end, untimed = (driver.query("cuEventCreate", flags) for flags in (0, 0, EventFlag.DISABLE_TIMING))
        assert refusal(driver.query, "cuEventElapsedTime", start, end) == Error.INVALID_HANDLE
        driver.call("cuEventRecord", start, None)
        launch(function, grid=(5, 1, 1), block=(33, 1, 1))  # ten warps, each with only a `ret`
        for event in (end, untimed):
            driver.call("cuEventRecord", event, None)
        driver.call("cuEventSynchronize", end)
        assert driver.query("cuEventElapsedTime", start, end) == pytest.approx(10e-6)
        assert refusal(driver.query, "cuEventElapsedTime", start, untimed) == Error.INVALID_HANDLE


def test_copies_reach_a_modules_variables_and_are_captured(emulator):
    text = '__constant__ int step; __device__ int total = 1; extern "C" __global__ void k() { total += step; }'
    module, driver = load_module(89, text), devices.host().driver
    given, taken, size = np.array([5], np.int32), np.zeros(1, np.int32), ctypes.c_size_t()
    with capturing() as graph:
        step, total = (driver.query("cuModuleGetGlobal_v2", size, module, name) for name in (b"step", b"total"))
        assert size.value == 4
        assert refusal(driver.query, "cuModuleGetGlobal_v2", size, module, b"other") == Error.NOT_FOUND
        assert refusal(driver.call, "cuMemcpyHtoDAsync_v2", step, given.ctypes.data, 5, None) == Error.INVALID_VALUE
        driver.call("cuMemcpyHtoDAsync_v2", step, given.ctypes.data, 4, graph.stream)
        function = driver.query("cuModuleGetFunction", module, b"k")
        driver.call("cuLaunchKernel", function, *[1] * 6, 0, graph.stream, None, None)
        driver.call("cuMemcpyDtoDAsync_v2", step, total, 4, graph.stream)
        driver.call("cuMemcpyDtoHAsync_v2", taken.ctypes.data, step, 4, graph.stream)
    assert taken == 0
    graph.replay()
    assert taken == 6
    given[0] = 10
    graph.replay()
    assert taken == 16


def test_a_device_is_named_for_its_model():
    emulate("L4, sm_89 RTX 4090 8.9")
    names = [devices.host().device(ordinal).name for ordinal in range(4)]
    assert names == ["emulated L4", "emulated GPU", "emulated RTX 4090", "emulated GPU"]
