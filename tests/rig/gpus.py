"""The rig's GPUs and driver, as the variables RIG_GPUS and RIG_DRIVER describe them."""

import importlib.metadata
import os

from jitcache.compiler.target import parse_list

NAME = "rehearsal GPU"
MEMORY_BYTES = 16 << 30


def sms() -> list[int]:
    """The SM of each GPU. By default there are two that differ, so that a launch on the wrong one fails."""
    return [target.sm for target in parse_list(os.environ.get("RIG_GPUS", "90,89"))]


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver knows. By default that is the oldest that can use the PTX of torch's NVRTC."""
    wheels = ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
    installed = (each.version for name in wheels for each in importlib.metadata.distributions(name=name))
    major, minor, *_ = (os.environ.get("RIG_DRIVER") or next(installed)).split(".")
    return int(major), int(minor)
