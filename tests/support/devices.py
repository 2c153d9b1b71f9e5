"""One face for an emulated device and a real GPU, so that the same test runs on both."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import tempfile

import pytest
import torch

import jitcache
from jitcache.artifacts.artifact import Artifact
from jitcache.emulator import machine
from jitcache.runtime import devices
from support import CARRIED, standin

SMS = (60, 61, 75, 80, 89, 90, 120)
STANDIN = "stand-in"
prebuilt = None  # from the option --prebuilt

_PROBE = """
import ctypes
driver, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
if driver.cuInit(0) == 0:
    driver.cuDeviceGetAttribute(ctypes.byref(major), 75, 0), driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, 0)
print(10 * major.value + minor.value)
"""


@functools.cache
def gpu_sm():
    """0 without a GPU. Asked in another process, since some tests fork."""
    return int(subprocess.run([sys.executable, "-c", _PROBE], capture_output=True).stdout or 0)


def on(*sms):
    """Run a test on these emulated SMs, and on the GPU if there is one."""
    params = [pytest.param(sm, id=sm if sm == STANDIN else f"sm_{sm}") for sm in sms]
    if gpu_sm() and not prebuilt:
        params.append(pytest.param(Real, id="gpu", marks=pytest.mark.gpu))
    elif gpu_sm():
        carried = sorted(int(folder.name.removeprefix("sm_")) for folder in CARRIED.glob("sm_*"))
        older = [sm for sm in carried if sm < gpu_sm()]
        for sm in [gpu_sm()] if prebuilt == "own" else older or [61]:
            params.append(pytest.param(functools.partial(Prebuilt, sm), id=f"gpu as sm_{sm}", marks=pytest.mark.gpu))
    return pytest.mark.parametrize("device", params, indirect=True)


def emulate(described):
    jitcache.configure(emulate=described)
    return machine.current()


class Real:
    def __init__(self, monkeypatch):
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


class Prebuilt(Real):
    """The GPU, frozen on a cache that the kit carries. For an older SM, it selects as that would and loads the PTX."""

    def __init__(self, sm, monkeypatch):
        if not (CARRIED / f"sm_{sm}").exists():
            pytest.skip(f"`make gpu-kit` builds the cache for sm_{sm}")
        empty = tempfile.mkdtemp(dir=os.environ["TMPDIR"])  # the test's own folder, which pytest removes
        jitcache.configure(dir=empty, prebuilt=CARRIED / f"sm_{sm}", on_miss="error")
        if sm != gpu_sm():
            devices.host().device().sm = sm
            monkeypatch.setattr(Artifact, "cubin", b"")
        super().__init__(monkeypatch)


class StandIn:
    """A driver that runs nothing. Unlike on the emulator, the C launcher must judge each array for itself."""

    def __init__(self, library):
        standin.use_host_memory(str(library))

    def put(self, tensor):
        return tensor.clone(memory_format=torch.contiguous_format)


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
        host.platform.machine.thread.stream = graph.stream
        try:
            yield graph
        finally:
            host.platform.machine.thread.stream = 0
        host.driver.call("cuStreamEndCapture", graph.stream, ctypes.byref(graph.handle))
