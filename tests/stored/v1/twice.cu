// /// kernel
// entry = "twice<T>"
// [params]
// T = ["int", "float"]
// ///
#include "factor.h"

template <typename T>
__global__ void twice(T* x) {
  x[threadIdx.x] *= kFactor;
}
