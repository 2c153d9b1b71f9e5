// The structs through which a kernel indexes a strided tensor.
#pragma once

#include <cstdint>

namespace at {

template <class Scalar>
struct DefaultPtrTraits {
  using PtrType = Scalar*;
};

template <class Scalar>
struct RestrictPtrTraits {
  using PtrType = Scalar* __restrict__;
};

// What indexing a packed accessor gives. It borrows that accessor's sizes and strides.
template <class Scalar, size_t Rank, template <class> class PtrTraits = DefaultPtrTraits, class Index = int64_t>
class TensorAccessor {
 public:
  using PtrType = typename PtrTraits<Scalar>::PtrType;

  __device__ TensorAccessor(PtrType data, const Index* sizes, const Index* strides)
      : data_(data), sizes_(sizes), strides_(strides) {}

  __device__ Scalar* data() const { return data_; }
  __device__ Index size(Index dim) const { return sizes_[dim]; }
  __device__ Index stride(Index dim) const { return strides_[dim]; }

  // An element, or else an accessor of the remaining dimensions.
  __device__ decltype(auto) operator[](Index index) const {
    if constexpr (Rank == 1) {
      return data_[index * strides_[0]];
    } else {
      return TensorAccessor<Scalar, Rank - 1, PtrTraits, Index>(data_ + index * strides_[0], sizes_ + 1, strides_ + 1);
    }
  }

 protected:
  PtrType data_;
  const Index* sizes_;
  const Index* strides_;
};

template <class Scalar, size_t Rank, template <class> class PtrTraits = DefaultPtrTraits, class Index = int64_t>
class GenericPackedTensorAccessor {
 public:
  using PtrType = typename PtrTraits<Scalar>::PtrType;

  __device__ Scalar* data() const { return data_; }
  __device__ Index size(Index dim) const { return sizes_[dim]; }
  __device__ Index stride(Index dim) const { return strides_[dim]; }

  __device__ decltype(auto) operator[](Index index) const {
    return TensorAccessor<Scalar, Rank, PtrTraits, Index>(data_, sizes_, strides_)[index];
  }

 protected:
  PtrType data_;
  Index sizes_[Rank];
  Index strides_[Rank];
};

template <class Scalar, size_t Rank, template <class> class PtrTraits = DefaultPtrTraits, class Index = int64_t>
using PackedTensorAccessor = GenericPackedTensorAccessor<Scalar, Rank, PtrTraits, Index>;

template <class Scalar, size_t Rank, template <class> class PtrTraits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<Scalar, Rank, PtrTraits, int32_t>;

template <class Scalar, size_t Rank, template <class> class PtrTraits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<Scalar, Rank, PtrTraits, int64_t>;

}  // namespace at

#define MAX_TENSORINFO_DIMS 25

namespace at::cuda::detail {

template <class Scalar, class Index>
struct TensorInfo {
  __device__ bool isContiguous() const { return dims == 1 && strides[0] == 1; }

  Scalar* data;
  Index sizes[MAX_TENSORINFO_DIMS];
  Index strides[MAX_TENSORINFO_DIMS];
  int dims;
};

// Finds an element by its place in row-major order. A rank of -1 is read from the tensor.
template <class Scalar, class Index, int Rank>
struct IndexToOffset {
  static __device__ Index get(Index place, const TensorInfo<Scalar, Index>& tensor) {
    Index offset = 0;
    for (int dim = (Rank == -1 ? tensor.dims : Rank) - 1; dim > 0; place /= tensor.sizes[dim--]) {
      offset += place % tensor.sizes[dim] * tensor.strides[dim];
    }
    return offset + place * tensor.strides[0];
  }
};

}  // namespace at::cuda::detail
