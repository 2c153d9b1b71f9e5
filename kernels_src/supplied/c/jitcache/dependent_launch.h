#pragma once

// Programmatic dependent launch, from sm_90. nvcc declares these in cuda_device_runtime_api.h, which NVRTC lacks.
static __device__ __forceinline__ void cudaGridDependencySynchronize() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

static __device__ __forceinline__ void cudaTriggerProgrammaticLaunchCompletion() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}
