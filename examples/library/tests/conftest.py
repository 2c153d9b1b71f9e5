import pytest
import torch

import jitcache

GPUS = ["sm_75", "sm_89", "sm_120"] + (["gpu"] if torch.cuda.is_available() else [])


@pytest.fixture(params=GPUS)
def device(request):
    """Where to put tensors. An emulated GPU takes CPU tensors as its memory."""
    is_real = request.param == "gpu"
    jitcache.configure(emulate="off" if is_real else request.param)
    yield "cuda" if is_real else "cpu"
    jitcache.configure(emulate=None)
