import itertools

import pytest
import torch
from support import FILL, spy
from support.devices import on
from support.launchers import only_in_c

import jitcache
from jitcache import ArgumentError, LaunchError, UnsupportedDeviceError
from jitcache.runtime import fastpath

GRID_SYNC = """
    #include <cooperative_groups.h>
    __global__ void rotate(int* out) {
      int next = (blockIdx.x + 1) % gridDim.x;
      if (threadIdx.x == 0) out[blockIdx.x] = blockIdx.x;
      cooperative_groups::this_grid().sync();
      if (threadIdx.x == 0) out[gridDim.x + blockIdx.x] = out[next];
    }
"""
CLUSTER = """
    #include <cooperative_groups.h>
    __global__ void %s swap(int* out) {
      __shared__ int mine;
      auto cluster = cooperative_groups::this_cluster();
      mine = blockIdx.x;
      cluster.sync();
      out[blockIdx.x] = *cluster.map_shared_rank(&mine, (cluster.block_rank() + 1) %% cluster.num_blocks());
      cluster.sync();
    }
"""
DEPENDENT = """
    __global__ void bump(int* x) {
      cudaGridDependencySynchronize();
      x[threadIdx.x] += 1;
      cudaTriggerProgrammaticLaunchCompletion();
    }
"""


def zeros(device, count):
    return device.put(torch.zeros(count, dtype=torch.int32))


def needs_hopper(device):
    if device.sm < 90:
        pytest.skip("this needs sm_90")


@on(61, 90)
def test_a_cooperative_launch_lets_blocks_wait_for_each_other(device, either_launcher, caplog):
    out = zeros(device, 8)
    jitcache.from_source(GRID_SYNC).launch(4, 32, out, cooperative=True)
    assert out[4:].tolist() == [1, 2, 3, 0]
    assert not caplog.records


@on(80)
def test_a_cooperative_grid_that_cannot_be_resident_is_refused_also_after_one_that_can(device):
    kernel = jitcache.from_source(FILL)
    most = kernel.occupancy(1024) * jitcache.device().multiprocessors
    out = zeros(device, 1024 * (most + 1))
    for _ in range(2):
        kernel.launch(most, 1024, out, 1, cooperative=True)
    with pytest.raises(LaunchError, match=rf"(?s)resident.*{most:,} fit.*occupancy"):
        kernel.launch(most + 1, 1024, out, 1, cooperative=True)
    kernel[most + 1, 1024](out, 2)
    assert out[-1] == 2


@on(90)
@pytest.mark.parametrize("inlining", ["", "__noinline__"])
def test_a_grid_sync_is_launched_cooperatively_if_its_grid_fits(device, either_launcher, inlining):
    wait = f"__device__ {inlining} void wait() {{ cooperative_groups::this_grid().sync(); }}\n__global__"
    source = GRID_SYNC.replace("cooperative_groups::this_grid().sync()", "wait()").replace("__global__", wait)
    kernel, out = jitcache.from_source(source), zeros(device, 8)
    kernel[4, 32](out)
    assert out[4:].tolist() == [1, 2, 3, 0]
    with pytest.raises(LaunchError, match="synchronises its grid, which must be resident"):
        kernel[kernel.occupancy(32) * jitcache.device().multiprocessors + 1, 32](out)


@on(90)
def test_a_kernel_that_only_asks_its_grid_for_a_rank_may_have_any_grid(device):
    ranked = "__global__ void rank(int* out) { atomicAdd(out, cooperative_groups::this_grid().thread_rank() > 0); }"
    kernel, out = jitcache.from_source(GRID_SYNC + ranked, entry="rank"), zeros(device, 1)
    kernel[blocks := kernel.occupancy(1) * jitcache.device().multiprocessors + 1, 1](out)
    assert out.item() == blocks - 1


@on(90, 120)
def test_a_cluster_comes_from_the_launch_or_from_the_kernel(device, either_launcher):
    needs_hopper(device)
    out, open_size = zeros(device, 4), jitcache.from_source(CLUSTER % "")
    open_size.launch(4, 1, out, cluster=4)
    assert out.tolist() == [1, 2, 3, 0]
    open_size.launch(4, 1, out, cluster=(2, 1))
    assert out.tolist() == [1, 0, 3, 2]
    jitcache.from_source(CLUSTER % "__cluster_dims__(4, 1, 1)")[4, 1](out)
    assert out.tolist() == [1, 2, 3, 0]


@on(90)
@pytest.mark.parametrize(
    ("attribute", "grid", "cluster", "words"),
    [
        ("", 3, 2, r"the grid \(3, 1, 1\) is not a multiple of the cluster \(2, 1, 1\)"),
        ("", 32, 32, "32 blocks, and the limit is 8"),
        ("__cluster_dims__(2, 1, 1)", 3, None, "not a multiple"),
        ("__cluster_dims__(2, 1, 1)", 4, 4, r"its __cluster_dims__ are \(2, 1, 1\)"),
    ],
)
def test_a_cluster_that_does_not_fit_is_refused_also_after_one_that_does(device, attribute, grid, cluster, words):
    needs_hopper(device)
    kernel, out = jitcache.from_source(CLUSTER % attribute), zeros(device, 32)
    for _ in range(2):
        kernel.launch(4, 1, out, cluster=None if attribute else 2)
    with pytest.raises(LaunchError, match=words):
        kernel.launch(grid, 1, out, cluster=cluster)


@on(90)
def test_dependent_launches_keep_their_order(device, either_launcher):
    needs_hopper(device)
    kernel, x = jitcache.from_source(DEPENDENT), zeros(device, 32)
    for _ in range(3):
        kernel.launch(1, 32, x, pdl=True)
    assert x.tolist() == [3] * 32


@pytest.mark.parametrize("mode", [{"cluster": 2}, {"pdl": True}])
def test_a_gpu_without_a_mode_refuses_it(emulator, lasting_cache, mode):
    with pytest.raises(UnsupportedDeviceError, match=rf"{min(mode)}=\w* needs sm_90"):
        jitcache.from_source(FILL).launch(2, 1, torch.zeros(2, dtype=torch.int32), 1, **mode)


@on(90)
def test_the_driver_gets_each_mode_alike_from_both_launchers(device):
    needs_hopper(device)
    kernel, out, seen = jitcache.from_source(FILL), zeros(device, 8), []

    def note(real, pointer, *rest):
        attributes = (jitcache.driver_api.CUlaunchAttribute * pointer[0].numAttrs).from_address(pointer[0].attrs or 0)
        seen.append({each.id: tuple(each.value[:3]) for each in attributes})
        return 0

    with spy.replacing("cuLaunchKernelEx", note):
        for cooperative, cluster, pdl in itertools.product((False, True), (None, 2, (1, 2)), (False, True)):
            kernel.launch((2, 2), 1, out, 1, cooperative=cooperative, cluster=cluster, pdl=pdl)
            if fastpath.available:
                with only_in_c():
                    kernel.launch((4, 2), 1, out, 1, cooperative=cooperative, cluster=cluster, pdl=pdl)
            # cuda.h's numbers
            expected = {2: cooperative and (1, 0, 0), 4: {2: (2, 1, 1), (1, 2): (1, 2, 1)}.get(cluster)}
            expected[6] = pdl and (1, 0, 0)
            assert seen[-1] == seen[-2 if fastpath.available else -1] == {k: v for k, v in expected.items() if v}


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (lambda k, x: k[1, 1, 1024](x, 1), r"kernel\[grid, block, None, 1024\]"),
        (lambda k, x: k[1, 1](x, value=1), "'value', but a kernel's arguments go by position"),
        (lambda k, x: k[1, 1](x, 1, cooperative=True), r"keywords of kernel.launch"),
        (lambda k, x: k[1, 1, None, 0, True](x, 1), "write kernel"),
        (lambda k, x: k.launch(1, 1, x, 1, cooperative="no"), "True or False"),
        (lambda k, x: k.launch(1, 1, x, 1, cluster=0), "None means no cluster"),
    ],
)
def test_a_misspelled_launch_is_refused_also_after_a_good_one(emulator, lasting_cache, launch, words):
    kernel, x = jitcache.from_source(FILL), torch.zeros(1, dtype=torch.int32)
    kernel[1, 1](x, 5)
    with pytest.raises(ArgumentError, match=words):
        launch(kernel, x)
    assert x == 5


@on(75, 90)
def test_attributes_occupancy_and_the_device(device):
    kernel = jitcache.from_source("""
        __global__ void __launch_bounds__(128) k(float* x) {
          __shared__ float tile[1024];
          tile[threadIdx.x] = x[0];
          __syncthreads();
          x[1] = tile[(int)x[2]];
        }""")
    attributes, gpu = kernel.attributes(), jitcache.device()
    assert (attributes.shared_bytes, attributes.local_bytes, attributes.max_threads) == (4096, 0, 128)
    assert (attributes.symbol, gpu.sm) == ("_Z1kPf", device.sm)
    assert 0 < attributes.registers <= 255
    assert kernel.occupancy(128) > kernel.occupancy(128, gpu.shared_limit - 4096) == 1
    assert kernel.occupancy(256) == kernel.occupancy(128, gpu.shared_limit) == 0
