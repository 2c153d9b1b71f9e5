import pytest
import torch
from support.asm import check
from support.devices import on
from support.kernels import per_thread

import jitcache


@on(61, 120)
@pytest.mark.parametrize("kind", ["char", "short", "int", "double", "char2", "short4", "float2", "int4", "double2"])
def test_a_copy_through_shared_memory_keeps_every_byte(device, kind):
    kernel = jitcache.from_source(f"""
        __global__ void k(void* out, const void* in, int* size) {{
          __shared__ {kind} tile[64];
          tile[threadIdx.x] = (({kind}*)in)[threadIdx.x];
          __syncthreads();
          (({kind}*)out)[threadIdx.x] = tile[63 - threadIdx.x];
          *size = sizeof({kind});
        }}""")
    data = torch.randint(256, (1024,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    out, size = device.put(torch.zeros_like(data)), device.put(torch.zeros(1, dtype=torch.int32))
    kernel[1, 64](out, device.put(data), size)
    assert torch.equal(out.cpu()[: 64 * size.item()].view(64, -1), data[: 64 * size.item()].view(64, -1).flip(0))


@on(90)
def test_a_narrow_load_is_extended_by_its_sign(device):
    body = (
        "out[t] = -3; out[t] = ((volatile signed char*)(out + t))[0] * 1000 + ((volatile unsigned char*)(out + t))[0];"
    )
    assert per_thread(device, body) == [-3000 + 253] * 64


@on(90)
def test_one_generic_access_reaches_a_different_space_in_each_lane(device):
    before = "__device__ __noinline__ void add(long long* p, int n) { *p += n; }"
    body = """
        __shared__ long long s[64];
        long long own = 200;
        s[t] = 100;
        add(t % 3 == 0 ? out + t : t % 3 == 1 ? s + t : &own, t);
        if (t % 3) out[t] = t % 3 == 1 ? s[t] : own;
        out[t] += 1000 * __isShared(s) + 5000 * __isGlobal(s);
    """
    assert per_thread(device, body, before) == [1000 + t % 3 * 100 + t for t in range(64)]


@on(61, 120)
def test_variables_start_with_their_values_and_keep_them_between_launches(device):
    kernel = jitcache.from_source("""
        __constant__ float table[3] = {1.5f, 2.5f};
        __device__ int calls[2] = {0, 10};
        __device__ int* counter = &calls[1];
        __global__ void k(float* out) { *out = table[*counter % 3] + *counter; ++*counter; }""")
    out = device.put(torch.zeros(3))
    for index in range(3):
        kernel[1, 1](out[index:])
    assert out.tolist() == [12.5, 11, 13.5]


@on(90)
def test_mov_packs_and_unpacks(device):
    check(device, "{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, a}; }", "rr", lambda a: a << 16 | a >> 16)
    check(device, "mov.b64 %0, {%1, %2};", "lrr", lambda a, b: b << 32 | a)


@on(90)
def test_special_registers_follow_a_three_dimensional_launch(device):
    kernel = jitcache.from_source("""
        __global__ void k(int* out) {
          int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
          int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, lane, below;
          asm("mov.u32 %0, %%laneid; mov.u32 %1, %%lanemask_lt;" : "=r"(lane), "=r"(below));
          out[block * blockDim.x * blockDim.y * blockDim.z + thread] = 100 * lane + __popc(below) + warpSize;
        }""")
    out = device.put(torch.zeros(24 * 105, dtype=torch.int32))
    kernel[(2, 3, 4), (3, 5, 7)](out)
    assert out.tolist() == [101 * (thread % 32) + 32 for thread in range(105)] * 24


@on(90)
def test_a_load_takes_the_cache_policy_that_triton_gives_it(device):
    body = """
        long long policy, value;
        out[t] = t;
        asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
        asm volatile("ld.L2::cache_hint.b64 %0, [%1], %2;" : "=l"(value) : "l"(out + t), "l"(policy) : "memory");
        out[t] = 2 * value;
    """
    assert per_thread(device, body, threads=4) == [0, 2, 4, 6]
