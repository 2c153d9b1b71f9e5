// C = A B^T on tensor cores, with A (M, K), B (N, K) and C (M, N) row-major. Sizes are multiples of the tile's.
#include <cute/tensor.hpp>

using namespace cute;

using BlockM = _64;
using BlockN = _32;
using BlockK = _32;

template <class Atom, class Input, class Output>
__global__ void cute_gemm(void* c, const void* a, const void* b, int m, int n, int k) {
  const auto whole_a = make_tensor(make_gmem_ptr((const Input*)a), make_shape(m, k), LayoutRight{});
  const auto whole_b = make_tensor(make_gmem_ptr((const Input*)b), make_shape(n, k), LayoutRight{});
  const auto whole_c = make_tensor(make_gmem_ptr((Output*)c), make_shape(m, n), LayoutRight{});
  const auto global_a = local_tile(whole_a, Shape<BlockM, BlockK>{}, make_coord(blockIdx.x, _));
  const auto global_b = local_tile(whole_b, Shape<BlockN, BlockK>{}, make_coord(blockIdx.y, _));
  auto global_c = local_tile(whole_c, Shape<BlockM, BlockN>{}, make_coord(blockIdx.x, blockIdx.y));

  __shared__ alignas(16) Input tile_a[BlockM{} * BlockK{}], tile_b[BlockN{} * BlockK{}];
  auto shared_a = make_tensor(make_smem_ptr(tile_a), Shape<BlockM, BlockK>{}, LayoutRight{});
  auto shared_b = make_tensor(make_smem_ptr(tile_b), Shape<BlockN, BlockK>{}, LayoutRight{});

  // 128 threads each copy 8 neighbours along K at a time.
  using Vector = uint_bit_t<8 * sizeof_bits_v<Input>>;
  const auto loader = make_tiled_copy(Copy_Atom<SM80_CP_ASYNC_CACHEALWAYS<Vector>, Input>{},
                                      Layout<Shape<_32, _4>, Stride<_4, _1>>{}, Layout<Shape<_1, _8>>{});
  const auto my_loads = loader.get_slice(threadIdx.x);

  const auto mma = make_tiled_mma(Atom{}, Layout<Shape<_2, _2>>{});
  const auto my_mma = mma.get_slice(threadIdx.x);
  auto fragment_a = my_mma.partition_fragment_A(shared_a);
  auto fragment_b = my_mma.partition_fragment_B(shared_b);
  auto accumulator = my_mma.partition_fragment_C(global_c);
  clear(accumulator);

  const auto ldmatrix_a = make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, Input>{}, mma);
  const auto my_ldmatrix = ldmatrix_a.get_slice(threadIdx.x);

  for (int step = 0; step < size<2>(global_a); ++step) {
    copy(loader, my_loads.partition_S(global_a(_, _, step)), my_loads.partition_D(shared_a));
    copy(loader, my_loads.partition_S(global_b(_, _, step)), my_loads.partition_D(shared_b));
    cp_async_fence();
    cp_async_wait<0>();
    __syncthreads();
    copy(ldmatrix_a, my_ldmatrix.partition_S(shared_a), my_ldmatrix.retile_D(fragment_a));
    copy(my_mma.partition_B(shared_b), fragment_b);
    gemm(mma, fragment_a, fragment_b, accumulator);
    __syncthreads();
  }
  copy(accumulator, my_mma.partition_C(global_c));
}
