"""Turn methods into the C functions that the preloaded library forwards to."""

import ctypes
import inspect
import sys
import traceback
from ctypes import POINTER, c_int, c_size_t, c_void_p

from jitcache import driver_api
from jitcache.emulator.faults import Fault
from jitcache.tracing import outside_graphs

OutInt, OutHandle, OutSize = POINTER(c_int), POINTER(c_void_p), POINTER(c_size_t)

_callbacks: list[object] = []  # C holds only their addresses


def address_of(library: object, name: str) -> int | None:
    """Make a C function of the method `name`, or say that there is none and return None.

    The types of its parameters are those in `driver_api`, or else its annotations.
    """
    if not (method := getattr(library, name, None)):
        print(f"rig: {name} is not implemented", file=sys.stderr)
        return None
    types = driver_api.PROTOTYPES.get(name)
    if types is None:
        types = [parameter.annotation for parameter in inspect.signature(method).parameters.values()]

    def call(*arguments: object) -> int:
        try:
            method(*arguments)
        except Fault as fault:
            if str(fault):
                print(f"rig: {fault}", file=sys.stderr)
            return fault.code
        except Exception:
            traceback.print_exc()
            return driver_api.Error.LAUNCH_FAILED
        return 0

    _callbacks.append(ctypes.CFUNCTYPE(c_int, *types)(outside_graphs(call)))
    return ctypes.cast(_callbacks[-1], c_void_p).value
