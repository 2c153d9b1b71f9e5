// The fast path: repeat in C the launches that the Python launcher has already made once.
//
// It words no error. Whatever it does not fully recognise, right or wrong, it hands to Python untouched.
// src/jitcache/runtime/fast.py is its other half.
#pragma once

#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { kMaxArguments = 64, kMaxBytes = 4096, kMaxRank = 8, kMaxDevices = 64 };

// What a step came to. kDeclined leaves no exception set, and nothing launched.
typedef enum { kRaised = -1, kDeclined, kDone } Outcome;

static inline Outcome decline(void) {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return kRaised;  // such as Ctrl-C
  PyErr_Clear();
  return kDeclined;
}

static inline PyObject* call1(PyObject* function, PyObject* argument) {
  return PyObject_CallFunctionObjArgs(function, argument, NULL);
}

// These two take over the reference, and pass on the failure that NULL stands for.
static inline int64_t take_int(PyObject* object) {
  const int64_t value = object ? PyLong_AsLongLong(object) : -1;
  Py_XDECREF(object);
  return value;
}

static inline bool take_is(PyObject* object, PyObject* expected) {
  Py_XDECREF(object);
  return object == expected;
}

// arrays.c

typedef enum { kNoArray, kTorch, kCupy } Library;  // also the bits of a mask

typedef struct {
  Library library;
  int device;
  int dtype;  // DLPack's code << 8 | bits
  int rank;
  bool contiguous;
  uint64_t address;
  int64_t shape[kMaxRank], strides[kMaxRank];  // in elements; of a CuPy array only if asked for
} Array;

bool arrays_init(void);
Library library_of(PyObject* object);
bool read_array(PyObject* object, Library library, bool with_layout, Array* array);
bool wants_gradient(PyObject* tensor);
bool mark_written(PyObject* const* arguments, Py_ssize_t count, unsigned long written);
bool current_stream(Library library, int ordinal, void** stream);
bool is_current_in(unsigned mask, int ordinal, void* stream);
PyObject* learn_torch(PyObject* module, PyObject* arguments);
PyObject* learn_cupy(PyObject* module, PyObject* arguments);

// driver.c

typedef struct {
  long generation;      // what was learned in an earlier one is void
  bool host_is_device;  // on the emulator, and against a stand-in driver
  PyObject* emulate;    // (owner, arguments) -> (device, stream); None on hardware
  PyObject* stream_of;  // an explicit stream -> its handle
  PyObject* pointer_type;
} Session;
extern Session session;

typedef struct {
  void *function, *context;
  unsigned sizes[7];  // grid, block, shared bytes
  int device;         // the driver's handle
} Launch;

PyObject* start_session(PyObject* module, PyObject* arguments);
PyObject* end_session(PyObject* module, PyObject* unused);
bool place(PyObject* owner, PyObject* const* arguments, Py_ssize_t count, const Array* first, int* device,
           void** stream);
Outcome launch(const Launch* what, void* stream, void** parameters, PyObject* function);
PyObject* tuple_of(PyObject* const* items, Py_ssize_t count);

// kernel.c and memo.c

extern PyType_Spec kernel_spec, memo_spec;
