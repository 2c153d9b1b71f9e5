"""The driver's functions for itself, its devices and their contexts."""

import ctypes

from jitcache.compiler import gpus
from jitcache.driver_api import DeviceAttribute, Error
from jitcache.emulator import limits
from jitcache.emulator.driver.state import Context, DriverState, Out


class DeviceCalls(DriverState):
    def cuInit(self, flags: int) -> None:
        self._initialised = True

    def cuDriverGetVersion(self, version: Out) -> None:
        major, minor = self.machine.driver_version
        version[0] = 1000 * major + 10 * minor

    def cuGetErrorName(self, code: int, name: Out) -> None:
        name[0] = self._text = f"CUDA_ERROR_{Error(code).name}".encode()

    def cuGetErrorString(self, code: int, text: Out) -> None:
        text[0] = self._text = Error(code).name.lower().replace("_", " ").encode()

    def cuDeviceGetCount(self, count: Out) -> None:
        count[0] = len(self.machine.sms)

    def cuDeviceGet(self, device: Out, ordinal: int) -> None:
        self._sm(ordinal)
        device[0] = ordinal

    def cuDeviceGetName(self, name: Out, size: int, device: int) -> None:
        self._sm(device)
        text = f"emulated {self.machine.models[device]}".encode()[: size - 1] + b"\0"
        ctypes.memmove(name, text, len(text))

    def cuDeviceGetAttribute(self, value: Out, attribute: int, device: int) -> None:
        sm = self._sm(device)
        value[0] = {
            DeviceAttribute.COMPUTE_CAPABILITY_MAJOR: sm // 10,
            DeviceAttribute.COMPUTE_CAPABILITY_MINOR: sm % 10,
            DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: gpus.shared_memory_limit(sm),
            DeviceAttribute.MULTIPROCESSOR_COUNT: limits.MULTIPROCESSORS,
            DeviceAttribute.COOPERATIVE_LAUNCH: sm >= limits.FIRST_COOPERATIVE_SM,
            DeviceAttribute.CLUSTER_LAUNCH: sm >= limits.FIRST_CLUSTER_SM,
        }[DeviceAttribute(attribute)]

    # Contexts

    def cuDevicePrimaryCtxRetain(self, context: Out, device: int) -> None:
        self._sm(device)
        context[0] = self._primary[device]

    def cuCtxGetCurrent(self, context: Out) -> None:
        context[0] = self._context() if self.machine.thread.contexts else None

    def cuCtxGetDevice(self, device: Out) -> None:
        device[0] = self._device()

    def cuCtxGetId(self, context: int, identity: Out) -> None:
        self._get(context, Context)
        identity[0] = context

    def cuCtxPushCurrent_v2(self, context: int) -> None:
        self._get(context, Context)
        self.machine.thread.contexts.append(context)

    def cuCtxPopCurrent_v2(self, context: Out) -> None:
        popped = self._context()
        self.machine.thread.contexts.pop()
        if context:
            context[0] = popped

    def cuCtxSynchronize(self) -> None:
        self._context()
        self._forbid_during_capture()
