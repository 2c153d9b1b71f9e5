// The parts of DLPack 1.x's C exchange interface that are read here.
#pragma once

#include <stdint.h>

enum { kDLCUDA = 2 };
enum { kDLComplex = 5 };

typedef struct {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

typedef struct {
  uint32_t major, minor;
  void *previous, *allocate, *export_managed, *import_managed;
  int (*view)(void* object, DLTensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
} DLPackExchangeAPI;
