// The C launcher: it makes launches like those that the Python launcher has already checked once.
//
// It words no error. Whatever it does not fully recognise, right or wrong, it leaves to Python.
// src/jitcache/runtime/fastpath.py is its other half.
#pragma once

#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "dlpack.h"

enum { kVersion = 2 };  // of all that fastpath.py passes in. Raise it in both when that changes.
enum { kMaxArguments = 64, kMaxBytes = 4096, kMaxRank = 8, kMaxDevices = 64, kTensorMapBytes = 128 };
enum { kMaxPointers = kMaxBytes / 8 };

// The result of an attempt. kDeclined leaves no exception set, and nothing launched.
typedef enum { kRaised = -1, kDeclined, kDone } Outcome;

static inline Outcome decline(void) {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return kRaised;  // such as Ctrl-C
  PyErr_Clear();
  return kDeclined;
}

static inline PyObject* call1(PyObject* function, PyObject* argument) {
  return PyObject_CallFunctionObjArgs(function, argument, NULL);
}

static inline void replace(PyObject** slot, PyObject* object) {
  PyObject* old = *slot;
  *slot = Py_NewRef(object);
  Py_XDECREF(old);
}

// These two steal the reference. NULL, from a call that failed, gives -1 or false.
static inline int64_t take_int(PyObject* object) {
  const int64_t value = object ? PyLong_AsLongLong(object) : -1;
  Py_XDECREF(object);
  return value;
}

static inline bool take_is(PyObject* object, PyObject* expected) {
  Py_XDECREF(object);
  return object == expected;
}

// values.c

// What Python has registered an exact type as. Each is a bit, so that the libraries in a call make a mask.
typedef enum {
  kUnknown = 0,
  kTorch = 1,
  kCupy = 2,
  kNumpyInteger = 4,
  kNumpyFloat = 8,
  kNumpyBool = 16,
  kStruct = 32
} ValueType;

typedef struct {
  ValueType library;
  int device;
  int dtype;  // DLPack's code << 8 | bits
  int rank;
  bool contiguous;
  uint64_t address;
  int64_t shape[kMaxRank], strides[kMaxRank];  // in elements; of a CuPy array only if asked for
} Array;

typedef struct {
  enum { kBool, kInt, kReal } type;
  int64_t integer;  // unless it is kReal
  double real;      // always
} Number;

static inline int itemsize_of(const Array* array) { return (array->dtype & 0xff) / 8; }
static inline bool is_complex(const Array* array) { return array->dtype >> 8 == kDLComplex; }

// As `_dtype_bit` in fastpath.py. Each dtype that it has no code for gets the last bit.
static inline uint64_t dtype_bit(const Array* array) {
  const int code = array->dtype >> 8, itemsize = itemsize_of(array) >> is_complex(array);
  return 1ull << (code < 15 && 0 < itemsize && itemsize <= 8 ? 4 * code + __builtin_ctz(itemsize) : 63);
}

bool values_init(void);
ValueType type_of(PyObject* object);
bool read_number(PyObject* object, Number* number);
bool read_array(PyObject* object, bool with_layout, Array* array);
PyObject* allocate_like(PyObject* object, const Array* like, Array* array);
bool wants_gradient(PyObject* tensor);
bool mark_written(PyObject* const* values, Py_ssize_t count);
bool is_traced(void);
bool current_stream(ValueType library, int ordinal, void** stream);
bool is_current_in(unsigned libraries, int ordinal, void* stream);
const void* tensor_map_of(PyObject* object);
PyObject* register_tensor_map(PyObject* module, PyObject* arguments);
PyObject* register_torch(PyObject* module, PyObject* arguments);
PyObject* register_tracers(PyObject* module, PyObject* arguments);
PyObject* register_cupy(PyObject* module, PyObject* arguments);
PyObject* register_value(PyObject* module, PyObject* arguments);

// driver.c

typedef struct {
  int (*get_context)(void**);
  int (*get_device)(int*);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*get_pointer_attribute)(void*, int, uint64_t);
  int (*launch)(const void*, void*, void**, void**);
} Driver;

// A session lasts until jitcache is configured anew, or the process forks.
typedef struct {
  long generation;  // what was registered in an earlier one is void
  bool active;
  int device_count;
  Driver driver;
  PyObject* functions;       // keeps the driver's alive
  PyObject* place;           // the platform's; None where arrays tell their own device and stream
  PyObject* default_stream;  // the platform's
  PyObject* stream_handle;   // from a stream that the caller named
  PyObject* pointer_type;
  PyObject* config_type;  // Python's LaunchConfig
} Session;
extern Session session;

// CUlaunchConfig.
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
} LaunchConfig;

typedef enum { kPointer, kInteger, kHalf, kBfloat16, kFloat, kDouble, kBytes } Kind;

// What a parameter of kBytes takes apart from bytes. All but the last two are as `Layout.form` says.
typedef enum { kLeaf, kFields, kItems, kVector, kDim3, kWrapper, kAccessor, kComplex64, kComplex128 } Form;

// These three are packed by fastpath.py.
typedef struct {
  void* attributes;
  int64_t max_blocks;
  uint32_t attribute_count, multiple[3];
} Approval;

// A kernel's parameter, or a field of one.
typedef struct {
  int32_t kind, size, alignment, offset;
  uint64_t dtypes;  // those that a pointer or an accessor takes, each as its dtype_bit
  int64_t least, most;
  PyObject* name;
  int32_t form;
  int32_t to_fields, field_count;  // its fields start this many Parameters after it
  int32_t length;                  // of a C array, whose one field is its element
} Parameter;

typedef struct {
  void *function, *context;
  int32_t device;  // the driver's handle
  int32_t max_threads, max_shared_bytes, count;
  uint8_t written[kMaxPointers / 8];  // a bit for each 8 bytes of arguments: the kernel may write through that pointer
  Parameter parameters[];             // `count` of the kernel's, and then their fields
} Loaded;

// What a call's arguments tell of where it runs.
typedef struct {
  Array first;           // its library is kUnknown while there has been no array
  unsigned libraries;    // of all the arrays
  const Loaded* loaded;  // with `data`, a kernel's packed arguments
  const char* data;
  bool has_fields;  // a struct was given field by field
} Origin;

PyObject* start_session(PyObject* module, PyObject* arguments);
PyObject* has_session(PyObject* module, PyObject* unused);
PyObject* end_session(PyObject* module, PyObject* unused);
bool place(PyObject* function, PyObject* const* arguments, Py_ssize_t count, const Origin* origin, int* device,
           void** stream);
Outcome launch(const Loaded* loaded, const LaunchConfig* config, char* data, PyObject* function);
PyObject* tuple_of(PyObject* const* items, Py_ssize_t count);

// arguments.c

// A kernel's arguments, as the driver takes them.
typedef struct {
  _Alignas(16) char data[kMaxBytes];
  Origin origin;
  int written_count;
  PyObject* written[kMaxPointers];  // owned, since another thread may take one out of its dict during the launch
} Packed;

bool pack(const Loaded* loaded, PyObject* const* arguments, Py_ssize_t count, Packed* packed);
void release(Packed* packed);

// kernel.c and plans.c

extern PyType_Spec kernel_spec, plans_spec;
