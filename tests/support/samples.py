"""For each operator, the arguments and keywords of one small call."""

import torch

from support.numerics import normal


def halves(device, *shapes):
    return [device.put(normal(*shape, dtype=torch.float16, seed=seed)) for seed, shape in enumerate(shapes)]


SAMPLES = {"rmsnorm": lambda device: (halves(device, (3, 64), (64,)), {})}
