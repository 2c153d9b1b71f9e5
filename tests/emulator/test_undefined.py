"""A shuffle from a lane that takes no part is a fault only if its value is used."""

import numpy as np
import pytest

import jitcache
from jitcache import LaunchError

pytestmark = pytest.mark.usefixtures("emulator")
SUM = "for (int d = FIRST; d; d /= 2) v += __shfl_down_sync(0xf, v, d);"
GOOD, BAD = SUM.replace("FIRST", "2"), SUM.replace("FIRST", "16")
OTHER = "const T o = __shfl_down_sync(0xf, v, 1);"  # undefined in lane 3


def run(body, kind):
    """Lanes 0 to 3 of a warp run `body`, with `v` from 1 to 4."""
    x = np.arange(1, 5, dtype={"int": "i4", "float": "f4", "double": "f8"}[kind])
    start = "__shared__ T s[4]; const int t = threadIdx.x; if (t >= 4) return; T v = x[t];"
    jitcache.from_source(f"using T = {kind}; __global__ void k(T* x) {{ {start} {body} }}")[1, 32](x)
    return x.tolist()


@pytest.mark.parametrize("kind", ["int", "float", "double"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{GOOD} if (t == 0) x[0] = v;", [10, 2, 3, 4]),
        (f"{GOOD} x[t] = __shfl_sync(0xf, v, 0);", [10] * 4),
        (f"{GOOD} s[t] = v; __syncwarp(0xf); x[t] = s[0];", [10] * 4),
        (f"{OTHER} x[t] = t < 3 ? o : 0;", [2, 3, 4, 0]),
        (f"{OTHER} x[t] = (t < 3) & (o > v);", [1, 1, 1, 0]),
        (f"{OTHER} x[t] = (t == 3) | (o < v);", [0, 0, 0, 1]),
        (
            "for (int d = 16; d; d /= 2) { T o = __shfl_down_sync(0xf, v, d); if (t + d < 4) v += o; } x[t] = v;",
            [10, 9, 7, 4],
        ),
    ],
    ids=["first lane", "broadcast", "unread in shared", "select", "and", "or", "guarded"],
)
def test_a_value_that_is_dropped_is_no_fault(body, expected, kind):
    assert run(body, kind) == expected


@pytest.mark.parametrize("kind", ["int", "float", "double"])
@pytest.mark.parametrize(
    ("body", "thread"),
    [
        (f"{BAD} if (t == 0) x[0] = v;", 0),
        (f"{GOOD} x[t] = v;", 1),
        (f"{GOOD} x[t] = __shfl_sync(0xf, v, 1);", 0),
        (f"{BAD} if (t == 0) atomicAdd(x, v);", 0),
        (f"{GOOD} s[t] = v; __syncwarp(0xf); x[t] = s[t / 2];", 2),
        (f"{OTHER} x[(int)o & 3] = 1;", 3),
        ("x[t] = __shfl_down_sync(~0u, v, 1);", 3),
    ],
    ids=["first lane", "other lanes", "broadcast", "atomic", "through shared", "address", "exited"],
)
def test_a_value_that_is_used_is_a_fault(body, thread, kind):
    with pytest.raises(LaunchError, match=rf"(?s)shuffle.* outside its mask.*in thread \({thread}, 0, 0\)"):
        run(body, kind)
