import numpy as np
import pytest
import torch
from support.devices import Emulated, on
from support.kernels import per_thread

import jitcache

# Each block reads its neighbour's shared memory, and adds to that of its cluster's first block.
RING = """
#include <cooperative_groups.h>
__global__ void __cluster_dims__(2, 2, 1) ring(int* out) {
  __shared__ int numbers[64], total;
  const auto cluster = cooperative_groups::this_cluster();
  const int t = threadIdx.x, block = blockIdx.y * gridDim.x + blockIdx.x, rank = cluster.block_rank();
  numbers[t] = 100 * block + t;
  total = 0;
  cluster.sync();  // first
  const int* next = cluster.map_shared_rank(numbers, (rank + 1) % cluster.num_blocks());
  int* row = out + 4 * (64 * block + t);
  row[0] = next[63 - t];
  row[1] = cluster.query_shared_rank(next);
  row[2] = 10 * __clusterIdx().y + __clusterIdx().x;
  atomicAdd(cluster.map_shared_rank(&total, 0), 1);
  cluster.sync(); row[3] = total;  // last
}
"""


def ring(device, text=RING):
    out = device.put(torch.zeros(4, 6, 64, 4, dtype=torch.int32))
    jitcache.from_source(text)[(6, 4), 64](out)
    return out.cpu().numpy()


@on(90)
def test_the_blocks_of_a_cluster_reach_each_others_shared_memory(device):
    y, x, t = np.indices((4, 6, 64))
    rank = y % 2 * 2 + x % 2
    following = (rank + 1) % 4
    neighbour = (y - y % 2 + following // 2) * 6 + x - x % 2 + following % 2
    expected = [100 * neighbour + 63 - t, following, y // 2 * 10 + x // 2, 256 * (rank == 0)]
    np.testing.assert_array_equal(ring(device), np.stack(expected, axis=-1))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("cluster.sync();  // first", "__syncthreads();", r"race between blocks in a shared read.*cluster.sync"),
        ("cluster.sync(); row[3] = total;", "", "can exit while another accesses its shared memory"),
        ("(rank + 1) % cluster.num_blocks()", "rank + 1", "no block of rank 4 in a cluster of 4"),
        ("cluster.sync();  // first", "cluster.barrier_wait();", "deadlock"),
        ("total = 0;", "total = t;", "race in a shared write"),
    ],
)
def test_a_misused_cluster_is_reported(right, wrong, message):
    with pytest.raises(jitcache.LaunchError, match=message):
        ring(Emulated(90), RING.replace(right, wrong))


@on(90)
def test_a_plain_launch_has_clusters_of_one_block_and_no_grid_to_wait_for(device):
    body = """
        asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
        __cluster_barrier_arrive(), __cluster_barrier_wait();
        out[t] = 10 * __clusterSizeInBlocks() + __clusterDimIsSpecified();
    """
    assert per_thread(device, body) == [10] * 64
