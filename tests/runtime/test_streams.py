"""The order of a launch and the other streams. The emulator runs all work at once, so these tests watch the driver."""

import numpy as np
import pytest
import torch
from support import FILL, spy
from support.devices import capturing

import jitcache
from jitcache.runtime import devices

pytestmark = pytest.mark.usefixtures("emulator", "lasting_cache", "either_launcher")

LEGACY, PER_THREAD = 1, 2


def new_stream():
    with devices.host().device().entered():
        return devices.host().driver.query("cuStreamCreate", 0)


def order_of(launch):
    """Each ("launch", stream) and ("wait", waiter, awaited) that reaches the driver, in order."""
    calls, recorded_on = [], {}

    def record(real, event, stream):
        recorded_on[event] = stream or LEGACY
        return real(event, stream)

    def wait(real, stream, event, flags):
        calls.append(("wait", stream or LEGACY, recorded_on[event]))
        return real(stream, event, flags)

    def launched(real, config, *rest):
        calls.append(("launch", config[0].hStream or LEGACY))
        return real(config, *rest)

    with (
        spy.replacing("cuEventRecord", record),
        spy.replacing("cuStreamWaitEvent", wait),
        spy.replacing("cuLaunchKernelEx", launched),
    ):
        launch()
    return calls


def test_a_launch_waits_for_an_arrays_stream_which_then_waits_for_the_launch():
    class Produced:
        def __init__(self, stream):
            self.array = np.zeros(1, np.int32)
            self.__cuda_array_interface__ = self.array.__array_interface__ | {"stream": stream}

    kernel, ours, theirs = jitcache.from_source(FILL), new_stream(), new_stream()
    calls = order_of(lambda: kernel[1, 1, ours](Produced(theirs), 1))
    assert calls == [("wait", ours, theirs), ("launch", ours), ("wait", theirs, ours)]


@pytest.mark.parametrize(("given", "default"), [(0, LEGACY), (1, LEGACY), (2, PER_THREAD)])
def test_a_default_streams_number_is_ordered_both_ways_with_the_current_stream(emulator, given, default):
    kernel, out = jitcache.from_source(FILL), torch.zeros(1, dtype=torch.int32)
    assert order_of(lambda: kernel[1, 1, 0](out, 1)) == [("launch", LEGACY)]
    emulator.thread.stream = current = new_stream()
    calls = order_of(lambda: kernel[1, 1, given](out, 1))
    assert calls == [("wait", current, default), ("launch", current), ("wait", default, current)]


def test_a_zero_in_the_third_place_stays_in_a_graph():
    kernel, out = jitcache.from_source(FILL), torch.zeros(1, dtype=torch.int32)
    kernel[1, 1, 0](out, 1)
    with capturing() as graph:
        kernel[1, 1, 0](out, 2)
    assert out == 1
    graph.replay()
    assert out == 2
