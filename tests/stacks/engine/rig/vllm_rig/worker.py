import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  # vLLM's own stand-ins for streams and pinned memory

from types import SimpleNamespace

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment

from jitcache.emulator import on_device
from vllm_rig import healthy_ops
from vllm_rig.platform import MEMORY

FIRST_SM_OF_THE_WHEEL = 75


class EmulatedWorker(Worker):
    def init_device(self):
        self.device, self.localized_resources = torch.device("cpu"), None
        current_platform.check_if_supports_dtype(self.model_config.dtype)
        if current_platform.has_device_capability(FIRST_SM_OF_THE_WHEEL):
            healthy_ops.register()
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.init_snapshot = SimpleNamespace(free_memory=MEMORY, total_memory=MEMORY)
        self._init_workspace_and_model_runner()

    def initialize_from_config(self, config):
        """Triton kernels reach the block tables through raw pointers."""
        super().initialize_from_config(config)
        tables = self.model_runner.block_tables
        for table in (*(each.gpu for each in tables.block_tables), *tables.input_block_tables):
            on_device(table)
