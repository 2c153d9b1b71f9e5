"""What a GPU offers a kernel. Variants are chosen by this, and never by an SM's number."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jitcache.compiler import gpus

_TURING = 75


class Feature(NamedTuple):
    found_on: str  # for messages
    is_on: Callable[[int], bool]  # of an SM


F16_MMA = Feature("tensor cores", lambda sm: sm >= 70)  # float16, in Volta's m8n8k4 at least
TURING_MMA = Feature("tensor cores of sm_75 or later", lambda sm: sm >= 75)  # float16 m16n8k8, fed by ldmatrix
MMA = Feature("sm_80 or later", lambda sm: sm >= 80)  # m16n8k16 on tensor cores, fed by ldmatrix and cp.async
# On sm_90 and sm_100, FP8 `mma.sync` is only conversions and a 16-bit one.
FP8_MMA = Feature("sm_89 or sm_120 or sm_121", lambda sm: sm in (89, 120, 121))
HOPPER = Feature("sm_90", lambda sm: sm == 90)


class DeviceCaps(NamedTuple):
    features: frozenset[Feature]
    shared_limit: int  # the most bytes of shared memory for one block

    @staticmethod
    @functools.cache
    def of(sm: int, name: str = "") -> "DeviceCaps":
        """Those of the GPU with this name, or else what is usual for its SM."""
        features = frozenset(each for each in (F16_MMA, TURING_MMA, MMA, FP8_MMA, HOPPER) if each.is_on(sm))
        if sm == _TURING and gpus.lacks_tensor_cores(name):
            features -= {F16_MMA, TURING_MMA}
        return DeviceCaps(features, gpus.shared_memory_limit(sm))

    @staticmethod
    @functools.cache
    def all_of(sm: int) -> tuple["DeviceCaps", ...]:
        """Those of each kind of GPU with this SM, the usual first. A build host must serve them all."""
        names = [name for name, own in gpus.SM_BY_NAME.items() if own == sm]
        return tuple(dict.fromkeys(DeviceCaps.of(sm, name) for name in ("", *names)))
