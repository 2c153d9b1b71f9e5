"""One face for an emulated device and a real GPU, so that the same test runs on both."""

import contextlib
import ctypes
import functools
import subprocess
import sys

import pytest
import torch

import jitcache
from jitcache.emulator import machine
from jitcache.runtime import devices

SMS = (60, 61, 75, 80, 89, 90, 120)


@functools.cache
def has_gpu():
    """Asked in another process, since some tests fork."""
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def on(*sms):
    """Run a test on these emulated SMs, and on the GPU if there is one."""
    params = [pytest.param(sm, id=f"sm_{sm}") for sm in sms]
    if has_gpu():
        params.append(pytest.param(None, id="gpu", marks=pytest.mark.gpu))
    return pytest.mark.parametrize("device", params, indirect=True)


def emulate(described):
    jitcache.configure(emulate=described)
    return machine.current()


class Real:
    def __init__(self):
        self.sm = devices.host().device().sm
        self.variables = {}

    def put(self, tensor):
        """A dense copy in device memory. Take views of the result."""
        return tensor.contiguous().cuda()

    def capture(self, work):
        """Capture `work` in a graph, and return what replays it."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    @contextlib.contextmanager
    def counting_launches(self):
        """Gives a list that holds, afterwards, the name of each kernel that was launched."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield (names := [])
            torch.cuda.synchronize()
        names += [event.name for event in profile.events() if "jitcache" in event.name]


class Emulated:
    def __init__(self, sm):
        self.sm = sm
        self.machine = emulate(f"sm_{sm}")
        self.machine.strict = True
        self.variables = {"JITCACHE_EMULATE": sm}  # for another process

    def put(self, tensor):
        return jitcache.emulator.on_device(tensor.clone(memory_format=torch.contiguous_format), 0)

    def capture(self, work):
        with capturing() as graph:
            work()
        return graph.replay

    @contextlib.contextmanager
    def counting_launches(self):
        with self.machine.profiling() as launches:
            yield (names := [])
        names += [launch.kernel for launch in launches]


class Graph:
    def __init__(self, device, stream):
        self.device, self.stream, self.handle = device, stream, ctypes.c_void_p()

    def replay(self):
        driver = self.device.driver
        with self.device.entered():
            driver.call("cuGraphLaunch", driver.query("cuGraphInstantiateWithFlags", self.handle, 0), self.stream)


@contextlib.contextmanager
def capturing():
    """Capture on a new emulated stream, which is the current one meanwhile."""
    host = devices.host()
    with host.device().entered():
        graph = Graph(host.device(), host.driver.query("cuStreamCreate", 0))
        host.driver.call("cuStreamBeginCapture_v2", graph.stream, 0)
        host.machine.thread.stream = graph.stream
        try:
            yield graph
        finally:
            host.machine.thread.stream = 0
        host.driver.call("cuStreamEndCapture", graph.stream, ctypes.byref(graph.handle))
