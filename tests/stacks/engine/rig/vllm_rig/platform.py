import torch
from vllm.platforms.cuda import CudaPlatformBase
from vllm.platforms.interface import DeviceCapability

from jitcache.emulator import machine

MEMORY = 16 << 30
MULTIPROCESSORS = 4

torch.cuda.get_device_capability = lambda device=None: divmod(machine.current().sms[0], 10)


class EmulatedCuda(CudaPlatformBase):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(*torch.cuda.get_device_capability())

    @classmethod
    def get_device_name(cls, device_id=0):
        return f"emulated {machine.current().models[0]}"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm_rig.worker.EmulatedWorker"
        super().check_and_update_config(vllm_config)


for name, answer in {
    "device_count": 1,
    "num_compute_units": MULTIPROCESSORS,
    "get_device_total_memory": MEMORY,
    "get_current_memory_usage": 0,
    "is_pin_memory_available": False,
    "is_integrated_gpu": False,
    "is_current_stream_capturing": False,
    "set_device": None,
    "manual_seed_all": None,
}.items():
    setattr(EmulatedCuda, name, staticmethod(lambda *arguments, answer=answer, **keywords: answer))
