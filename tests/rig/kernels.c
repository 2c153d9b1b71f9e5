// Remember the kernels that libraries register as they load, so that runtime.py can judge each launch.
#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "forward.h"

// What nvcc registers for each translation unit.
struct Unit {
  int magic, version;
  const void* fatbin;
};

struct Kernel {
  const void* stub;  // the host function that stands for it
  const char* name;
  const struct Unit* unit;
  const struct Kernel* next;
};

static const struct Kernel* kernels;  // the newest first, since an unloaded library's addresses may be used again
static __thread cudaError_t last_error;

const struct Unit* __cudaRegisterFatBinary(const struct Unit* unit) { return unit; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaRegisterVar(void) {}
void __cudaUnregisterFatBinary(void) {}

void __cudaRegisterFunction(const struct Unit* unit, const void* stub, const char* name) {
  struct Kernel* kernel = malloc(sizeof *kernel);
  *kernel = (struct Kernel){stub, name, unit, kernels};
  kernels = kernel;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

static cudaError_t launch(const void* stub) {
  static Function judge;
  const struct Kernel* kernel = kernels;
  while (kernel && kernel->stub != stub) kernel = kernel->next;
  if (!kernel) return last_error = cudaErrorInvalidDeviceFunction;
  const long fatbin = (long)kernel->unit->fatbin, name = (long)kernel->name;
  const cudaError_t error = forward(&judge, "launch_registered", fatbin, name, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
  return error ? last_error = error : cudaSuccess;
}

// `kernel<<<...>>>` becomes these calls. No machine code runs here, so the configuration is dropped.
int __cudaPushCallConfiguration(void) { return cudaSuccess; }
int __cudaPopCallConfiguration(void) { return cudaSuccess; }
cudaError_t __cudaLaunchKernel(const void* stub) { return launch(stub); }
cudaError_t __cudaLaunchKernel_ptsz(const void* stub) { return launch(stub); }

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return launch(stub);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  return launch(stub);
}

cudaError_t cudaLaunchKernel_ptsz(const void* stub) { return launch(stub); }
cudaError_t cudaLaunchKernelExC_ptsz(const void* config, const void* stub) { return launch(stub); }
