// A libcuda.so.1 that does nothing but remember its last launch. Host memory plays device memory.
//
// Benchmarks time launchers against it, and tests drive the real binding through it. It is compiled
// against NVIDIA's cuda.h, so its prototypes are the real driver's.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

enum { kMaxArguments = 16, kMaxArgumentBytes = 256 };

// Mirrored by standin.py.
struct {
  int init_result, load_result, launch_result, synchronize_result;  // what those calls return
  int sizes[kMaxArguments];                                         // the bytes to keep of each argument
  unsigned shape[7];                                                // grid, block, shared bytes
  unsigned waits;
  long launches;
  void* stream;
  char arguments[kMaxArguments][kMaxArgumentBytes];
} standin;

int standin_sm = 89;

static char object;          // the one context, module, function and event
static char variable[4096];  // every variable of every module
static __thread CUcontext current, pushed_over;

#define GIVES(value) \
  {                  \
    *result = value; \
    return 0;        \
  }
#define SUCCEEDS \
  {              \
    return 0;    \
  }
#define COPIES                                   \
  {                                              \
    memmove((void*)to, (const void*)from, size); \
    return 0;                                    \
  }

static int device_attribute(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return standin_sm / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return standin_sm % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return 99 * 1024;
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
      return 1;
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
      return 0;
    default:
      return 32;
  }
}

static CUresult remember(const unsigned* shape, CUstream stream, void** arguments) {
  memcpy(standin.shape, shape, sizeof standin.shape);
  standin.stream = stream;
  standin.launches++;
  for (int i = 0; standin.sizes[i]; i++) memcpy(standin.arguments[i], arguments[i], standin.sizes[i]);
  return standin.launch_result;
}

// clang-format off
CUresult cuInit(unsigned flags) { return standin.init_result; }
CUresult cuDriverGetVersion(int* result) GIVES(13000)
CUresult cuGetErrorName(CUresult error, const char** result) GIVES("STANDIN_ERROR")
CUresult cuGetErrorString(CUresult error, const char** result) GIVES("as the test asked")
CUresult cuDeviceGetCount(int* result) GIVES(1)
CUresult cuDeviceGet(CUdevice* result, int ordinal) GIVES(ordinal)
CUresult cuDeviceGetName(char* name, int size, CUdevice device) { return snprintf(name, size, "stand-in") < 0; }
CUresult cuDeviceGetAttribute(int* result, CUdevice_attribute what, CUdevice device) GIVES(device_attribute(what))
CUresult cuDevicePrimaryCtxRetain(CUcontext* result, CUdevice device) GIVES((void*)&object)
CUresult cuCtxGetCurrent(CUcontext* result) GIVES(current)
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { pushed_over = current; current = context; return 0; }
CUresult cuCtxPopCurrent(CUcontext* result) { if (result) *result = current; current = pushed_over; return 0; }
CUresult cuCtxGetDevice(CUdevice* result) GIVES(0)
CUresult cuCtxGetDevice_v2(CUdevice* result, CUcontext context) GIVES(0)
CUresult cuCtxGetId(CUcontext context, unsigned long long* result) GIVES((size_t)context)
CUresult cuCtxSynchronize(void) SUCCEEDS
CUresult cuModuleLoadData(CUmodule* result, const void* image) { *result = (void*)&object; return standin.load_result; }
CUresult cuModuleUnload(CUmodule module) SUCCEEDS
CUresult cuModuleGetFunction(CUfunction* result, CUmodule module, const char* name) GIVES((void*)&object)
CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
  if (address) *address = (CUdeviceptr)variable;
  if (size) *size = sizeof variable;
  return 0;
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* result, CUfunction function, int threads, size_t shared)
    GIVES(threads > 64 ? 1536 / threads : 24)
CUresult cuFuncGetAttribute(int* result, CUfunction_attribute what, CUfunction function)
    GIVES(what == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute what, int value) SUCCEEDS
CUresult cuPointerGetAttribute(void* result, CUpointer_attribute what, CUdeviceptr address) {
  if (what == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr*)result = address; else *(int*)result = 0;
  return 0;
}
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* what, void** results, CUdeviceptr address) {
  for (unsigned i = 0; i < count; i++) *(int*)results[i] = what[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
  return 0;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) COPIES
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) COPIES
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) COPIES
CUresult cuStreamSynchronize(CUstream stream) { return standin.launches ? standin.synchronize_result : 0; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* result) GIVES(CU_STREAM_CAPTURE_STATUS_NONE)
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { standin.waits++; return 0; }
CUresult cuEventCreate(CUevent* result, unsigned flags) GIVES((void*)&object)
CUresult cuEventRecord(CUevent event, CUstream stream) SUCCEEDS
CUresult cuEventSynchronize(CUevent event) SUCCEEDS
#undef cuEventElapsedTime  // CUDA 13 selects a version that the first drivers of CUDA 12 lack
CUresult cuEventElapsedTime(float* result, CUevent start, CUevent end) GIVES(1)
CUresult cuEventDestroy(CUevent event) SUCCEEDS
CUresult cuCtxGetLimit(size_t* result, CUlimit limit) GIVES(1 << 30)
CUresult cuKernelGetFunction(CUfunction* result, CUkernel kernel) GIVES((void*)&object)
CUresult cuLibraryGetKernel(CUkernel* result, CUlibrary library, const char* name) GIVES((void*)&object)
CUresult cuLibraryLoadData(CUlibrary* result, const void* code, CUjit_option* a, void** b, unsigned c,
                           CUlibraryOption* d, void** e, unsigned f) GIVES((void*)&object)
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* result) GIVES(1)

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void** arguments, void** extra) {
  return remember((unsigned[]){gx, gy, gz, bx, by, bz, shared}, stream, arguments);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                        c->sharedMemBytes, c->hStream, arguments, extra);
}

// A map holds the tensor's address and then a count, so that a test can recognise it.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave a, CUtensorMapSwizzle b,
                                CUtensorMapL2promotion c, CUtensorMapFloatOOBfill d) {
  for (int i = 0; i < 16; i++) map->opaque[i] = (size_t)address + i;
  return 0;
}

CUresult cuGetProcAddress(const char* name, void** result, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  char newer[128];
  snprintf(newer, sizeof newer, "%s_v2", name);
  *result = dlsym(self, newer) ?: dlsym(self, name);
  if (status) *status = *result ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return 0;
}
// clang-format on
