// The part of a do-nothing CUDA runtime that torch and CuPy need answers from. Every other function just succeeds.
#include <cuda_runtime_api.h>
#include <stdlib.h>

int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSetCurrent(void* context);
int cuDeviceGetAttribute(int* value, int attribute, int device);

#define GIVES(value)    \
  {                     \
    *result = value;    \
    return cudaSuccess; \
  }

// clang-format off
cudaError_t cudaGetDeviceCount(int* result) GIVES(1)
cudaError_t cudaGetDevice(int* result) GIVES(0)
cudaError_t cudaDriverGetVersion(int* result) GIVES(CUDART_VERSION)
cudaError_t cudaRuntimeGetVersion(int* result) GIVES(CUDART_VERSION)
cudaError_t cudaMemGetInfo(size_t* result, size_t* total) GIVES(*total = 1ul << 34)
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* result) GIVES(0)
cudaError_t cudaDeviceGetStreamPriorityRange(int* result, int* greatest) GIVES(*greatest = 0)

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}

cudaError_t cudaSetDevice(int device) {
  void* context;
  cuDevicePrimaryCtxRetain(&context, device);
  return cuCtxSetCurrent(context);
}

cudaError_t cudaMalloc(void** address, size_t size) {
  cudaSetDevice(0);
  return posix_memalign(address, 512, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "stand-in",
      .major = 8,
      .minor = 9,
      .multiProcessorCount = 58,
      .warpSize = 32,
      .totalGlobalMem = 1ul << 34,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 1536,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {0x7fffffff, 65535, 65535},
  };
  return cudaSuccess;
}
// clang-format on
