"""An artifact loaded in one context, and its launch."""

import ctypes
import itertools
import math
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

from jitcache import counters, driver_api
from jitcache.artifacts.artifact import Artifact, entry_of
from jitcache.driver_api import FunctionAttribute
from jitcache.errors import LaunchError
from jitcache.runtime import explain, streams
from jitcache.runtime.devices import Context
from jitcache.runtime.driver import DriverError


class Shape(NamedTuple):
    grid: tuple[int, ...]  # three sizes each
    block: tuple[int, ...]
    shared_bytes: int


class Function:
    """Never unloaded: a captured graph may still hold it, and a finalizer could run during a capture."""

    def __init__(self, artifact: Artifact, context: Context, stream: int) -> None:
        metadata = entry_of(artifact).metadata
        self.artifact, self.context, self.device = artifact, context, context.device
        self.name: str = metadata["entry"]
        self.signature = artifact.signature
        driver = self.device.driver
        if driver.version < driver_api.FIRST_TO_LOAD_DURING_CAPTURE and streams.is_capturing(driver, stream):
            raise self._refuse(
                "load",
                "this driver cannot load a kernel while a CUDA graph is being captured. The capture is intact.\n"
                "  Call jitcache.warmup(), or launch once, before it",
            )
        static = metadata["resources"].get("shared_bytes", 0)
        if static > driver_api.DEFAULT_SHARED_BYTES and not artifact.target.suffix:
            raise self._refuse(
                "load",
                f"it declares {static:,} bytes of static shared memory, and the limit is "
                f"{driver_api.DEFAULT_SHARED_BYTES:,}. Use `extern __shared__` and shared_bytes for more",
            )
        if driver.machine and artifact.cubin:
            driver.machine.ptx_by_cubin[artifact.cubin] = artifact.ptx
        try:
            module = driver.query("cuModuleLoadData", artifact.cubin or artifact.ptx.encode())
            self.handle = driver.query("cuModuleGetFunction", module, metadata["symbol"].encode())
            self.max_threads = self._attribute(FunctionAttribute.MAX_THREADS_PER_BLOCK)
            self.max_shared_bytes = self.device.shared_limit - self._attribute(FunctionAttribute.SHARED_SIZE_BYTES)
            if self.device.shared_limit > driver_api.DEFAULT_SHARED_BYTES:
                opt_in = FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.call("cuFuncSetAttribute", self.handle, opt_in, self.max_shared_bytes)
        except DriverError as error:
            raise explain.refusal(error, "load", artifact, self.device) from None
        counters.add("loads")

    def launch(self, shape: Shape, stream: int, packed: Sequence[bytes], sync: bool) -> None:
        self.check(shape)
        driver = self.device.driver
        data = ctypes.create_string_buffer(b"".join(each.ljust(slot_size(len(each)), b"\0") for each in packed))
        starts = itertools.accumulate((slot_size(len(each)) for each in packed), initial=ctypes.addressof(data))
        pointers = (ctypes.c_void_p * (len(packed) + 1))(*starts)
        sync = sync and not streams.is_capturing(driver, stream)
        ran = False
        try:
            if sync:  # so that a fault in earlier work is not blamed on this kernel
                driver.call("cuStreamSynchronize", stream)
            driver.call(
                "cuLaunchKernel",
                self.handle,
                *shape.grid,
                *shape.block,
                shape.shared_bytes,
                stream,
                pointers,
                None,
            )
            ran = True
            if sync:
                driver.call("cuStreamSynchronize", stream)
        except DriverError as error:
            raise explain.refusal(error, "launch", self.artifact, self.device, ran) from None

    def raise_refusal(self, code: int) -> None:
        """For the fast path, when the driver has refused its launch."""
        raise explain.refusal(self.device.driver.failure("cuLaunchKernel", code), "launch", self.artifact, self.device)

    def check(self, shape: Shape) -> None:
        """The driver would refuse these too, but only as "invalid argument"."""
        if (threads := math.prod(shape.block)) > self.max_threads:
            why = ""
            if self.max_threads < driver_api.MAX_THREADS:
                registers = self._attribute(FunctionAttribute.NUM_REGS)
                why = f", set by its __launch_bounds__ or by its {registers} registers a thread"
            raise self._refuse("launch", f"the block has {threads:,} threads, and the limit is {self.max_threads}{why}")
        for what, sizes, limits in (
            ("grid", shape.grid, driver_api.MAX_GRID),
            ("block", shape.block, driver_api.MAX_BLOCK),
        ):
            for axis, size, limit in zip("xyz", sizes, limits, strict=True):
                if size > limit:
                    raise self._refuse("launch", f"{what}.{axis} is {size}, and the limit is {limit}")
        if shape.shared_bytes > self.max_shared_bytes:
            limit = self.device.shared_limit
            need = shape.shared_bytes + limit - self.max_shared_bytes
            raise self._refuse(
                "launch",
                f"it needs {need} bytes of shared memory ({shape.shared_bytes} dynamic), "
                f"and this GPU's limit is {limit} for a block",
            )

    def _attribute(self, attribute: FunctionAttribute) -> int:
        return self.device.driver.query("cuFuncGetAttribute", attribute, self.handle)

    def _refuse(self, verb: str, why: str) -> LaunchError:
        return LaunchError(f"cannot {verb} {self.name} on {self.device}: {why}.")


def slot_size(size: int) -> int:
    """Each argument is kept at an address that suits any type."""
    return -(-size // 16) * 16


_loaded: dict[tuple[Context, str], Function] = {}
_lock = threading.Lock()


def load(artifact: Artifact, context: Context, stream: int) -> Function:
    """Once for each context, which must be current."""
    with _lock:
        if (context, artifact.key) not in _loaded:
            _loaded[context, artifact.key] = Function(artifact, context, stream)
        return _loaded[context, artifact.key]


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
