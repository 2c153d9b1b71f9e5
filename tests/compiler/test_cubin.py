import pytest

import jitcache
from jitcache.compiler import cubin, discovery

TEXT = """
struct Big { char bytes[SIZE]; };
extern "C" __global__ void __launch_bounds__(64) k(char c, double* out, Big big) {
  __shared__ double tile[25];
  tile[threadIdx.x] = c + big.bytes[3];
  __syncthreads();
  *out = tile[1];
}"""


@pytest.mark.parametrize("major", [0, 1], ids=["nvrtc12", "nvrtc13"])
@pytest.mark.parametrize(
    ("target", "size"), [("sm_75", 5), ("sm_90", 8000), ("sm_90a", 5), ("sm_120", 5), ("sm_120a", 5)]
)
def test_a_cubin_tells_its_target_and_resources(major, target, size):
    jitcache.configure(nvrtc=discovery.discover().toolchains[major].library)
    image = jitcache.from_source(TEXT, defines={"SIZE": size}).compile(target).cubin
    info = cubin.kernel_info(image, "k")
    assert str(cubin.target_of(image)) == target
    assert info.parameters == ((0, 1), (8, 8), (16, size))
    assert (info.shared_bytes, info.local_bytes, info.max_threads) == (200, 0, 64)
    assert 0 < info.registers < 40
    assert cubin.kernel_info(image, "other") is None
