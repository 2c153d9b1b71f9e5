"""The rig's NVML. Servers ask it about the GPUs before they fork, since that does not start CUDA.

The library exports each function that this file names. A device's handle is its index plus one.
"""

import ctypes
from ctypes import POINTER, c_uint, c_uint64, c_void_p

from jitcache.emulator.faults import Fault
from rig import gpus
from rig.exports import OutHandle, OutInt

_INVALID_ARGUMENT, _NOT_SUPPORTED = 2, 3


def _succeed() -> None:
    pass


def _unsupported() -> None:
    raise Fault(_NOT_SUPPORTED, "")


nvmlInit = nvmlInit_v2 = nvmlInitWithFlags = nvmlShutdown = nvmlSystemGetConfComputeState = _succeed

# Once torch finds NVML, it insists that these exist.
nvmlDeviceGetHandleByPciBusId_v2 = nvmlDeviceGetComputeRunningProcesses = _unsupported
nvmlDeviceGetNvLinkRemoteDeviceType = nvmlDeviceGetNvLinkRemotePciInfo_v2 = _unsupported


def nvmlSystemGetCudaDriverVersion_v2(version: OutInt) -> None:
    major, minor = gpus.driver_version()
    version[0] = 1000 * major + 10 * minor


def nvmlDeviceGetCount_v2(count: OutInt) -> None:
    count[0] = len(gpus.sms())


def nvmlDeviceGetHandleByIndex_v2(index: c_uint, device: OutHandle) -> None:
    if index >= len(gpus.sms()):
        raise Fault(_INVALID_ARGUMENT, "")
    device[0] = index + 1


def nvmlDeviceGetName(device: c_void_p, name: c_void_p) -> None:
    ctypes.memmove(name, gpus.NAME.encode(), len(gpus.NAME) + 1)


def nvmlDeviceGetCudaComputeCapability(device: c_void_p, major: OutInt, minor: OutInt) -> None:
    major[0], minor[0] = divmod(gpus.sms()[device - 1], 10)


def nvmlDeviceGetMemoryInfo(device: c_void_p, memory: POINTER(c_uint64)) -> None:
    memory[0], memory[1], memory[2] = gpus.MEMORY_BYTES, gpus.MEMORY_BYTES, 0  # total, free and used
