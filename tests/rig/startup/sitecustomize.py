"""On the PYTHONPATH under the rig: connect the preloaded library to Python, and adapt libraries as they load."""

import atexit
import ctypes
import importlib
import importlib.machinery
import os
import sys

sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))

ADAPTERS = {
    "torch": "rig.aten",
    "cupy_backends.cuda.api.runtime": "support.static_runtime",
    "vllm._C_stable_libtorch": "rig.vllm_ops",
    "vllm._moe_C_stable_libtorch": "rig.vllm_ops",
}


class AfterImport:
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in ADAPTERS else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_adapt(module):
                execute(module)
                importlib.import_module(ADAPTERS[name]).adapt(module)

            spec.loader.exec_module = execute_and_adapt
        return spec


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def resolve(name):
    from rig.exports import address_of

    if name.startswith(b"nvml"):
        return address_of(importlib.import_module("rig.nvml"), name.decode())
    return address_of(importlib.import_module("rig.runtime").RUNTIME, name.decode())


slot = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "rig_resolve")
slot.value = ctypes.cast(resolve, ctypes.c_void_p).value
atexit.register(setattr, slot, "value", None)
sys.meta_path.insert(0, AfterImport())
