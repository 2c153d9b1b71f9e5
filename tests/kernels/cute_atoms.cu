// C += A B^T by one warp, on 16 x 16 row-major matrices. CuTe alone decides which lane holds which element.
#include <cute/tensor.hpp>

using namespace cute;

using Square = Shape<_16, _16>;

template <class T>
__device__ auto matrix(T* elements) {
  return make_tensor(make_gmem_ptr(elements), Square{}, LayoutRight{});
}

// `Load` brings A from shared memory, where it lies in the order `Major`.
template <class Op, class Load = DefaultCopy, class Major = LayoutRight>
__global__ void warp_gemm(void* c, const void* a, const void* b) {
  using Atom = MMA_Atom<Op>;
  using Input = typename Atom::ValTypeA;
  using Atoms = conditional_t<size(typename Atom::ThrID{}) == 8, Shape<_2, _2>, Shape<_1, _1>>;  // Volta's take 8 lanes
  const auto mma = make_tiled_mma(Atom{}, Layout<Atoms>{}, Tile<_16, _16, _16>{});
  const auto mine = mma.get_slice(threadIdx.x);

  __shared__ alignas(16) Input staged[size(Square{})];
  auto shared_a = make_tensor(make_smem_ptr(staged), Square{}, Major{});
  for (int i = threadIdx.x; i < size(shared_a); i += 32) shared_a(i) = matrix((const Input*)a)(i);
  __syncwarp();

  auto fragment_a = mine.partition_fragment_A(matrix((const Input*)a));
  const auto load = make_tiled_copy_A(Copy_Atom<Load, Input>{}, mma);
  const auto my_load = load.get_slice(threadIdx.x);
  copy(load, my_load.partition_S(shared_a), my_load.retile_D(fragment_a));

  auto fragment_b = mine.partition_fragment_B(matrix((const Input*)b));
  copy(mine.partition_B(matrix((const Input*)b)), fragment_b);

  auto my_c = mine.partition_C(matrix((typename Atom::ValTypeC*)c));
  auto accumulator = mine.make_fragment_C(my_c);
  copy(my_c, accumulator);
  gemm(mma, fragment_a, fragment_b, accumulator);
  copy(accumulator, my_c);
}
