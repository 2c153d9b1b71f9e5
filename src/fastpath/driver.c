// The session, and the calls into the driver, by the addresses that Python bound.
#include "fastpath.h"

enum { kDeviceOrdinal = 9 };  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL

Session session;

PyObject* start_session(PyObject* module, PyObject* arguments) {
  unsigned long long at[sizeof(Driver) / sizeof(void*)];
  PyObject *functions, *place, *default_stream, *stream_handle, *pointer_type, *config_type;
  if (!PyArg_ParseTuple(arguments, "(KKKKKK)iOOOOOO", at, at + 1, at + 2, at + 3, at + 4, at + 5, &session.device_count,
                        &functions, &place, &default_stream, &stream_handle, &pointer_type, &config_type)) {
    return NULL;
  }
  memcpy(&session.driver, at, sizeof at);
  replace(&session.functions, functions);
  replace(&session.place, place);
  replace(&session.default_stream, default_stream);
  replace(&session.stream_handle, stream_handle);
  replace(&session.pointer_type, pointer_type);
  replace(&session.config_type, config_type);
  session.active = true;
  Py_RETURN_NONE;
}

PyObject* has_session(PyObject* module, PyObject* unused) { return PyBool_FromLong(session.active); }

PyObject* end_session(PyObject* module, PyObject* unused) {
  session.generation++;
  session.active = false;
  Py_RETURN_NONE;
}

PyObject* tuple_of(PyObject* const* items, Py_ssize_t count) {
  PyObject* tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(items[i]));
  return tuple;
}

// The device that has the address in these eight bytes, or -1. The launch reports a driver that is failing.
static int holder_of(const char* word) {
  uint64_t address;
  int device;
  memcpy(&address, word, sizeof address);
  if (address < 1 << 16 || address >> 57) return -1;
  return session.driver.get_pointer_attribute(&device, kDeviceOrdinal, address) ? -1 : device;
}

// As `Host.device_for`. A device's handle is its ordinal.
static bool device_without_arrays(const Origin* origin, int* device) {
  *device = 0;
  if (session.device_count == 1) return true;
  const Parameter *first = origin->loaded->parameters, *end = first + origin->loaded->count;
  for (const Parameter* each = first; each < end; each++) {
    if (each->kind == kPointer && (*device = holder_of(origin->data + each->offset)) >= 0) return true;
  }
  if (origin->has_fields) return false;  // Python tells their addresses from their numbers
  void* context;
  int current = 0;
  if (session.driver.get_context(&context) || (context && session.driver.get_device(&current))) return false;
  *device = current;
  bool is_settled = true;
  for (const Parameter* each = first; each < end; each++) {
    for (int at = 0; each->kind == kBytes && each->size % 8 == 0 && at < each->size; at += 8) {
      const int holder = holder_of(origin->data + each->offset + at);
      if (holder < 0) continue;
      is_settled &= *device == current || *device == holder;
      if ((*device = holder) == current) return true;
    }
  }
  return is_settled;
}

// The device of a call, and its current stream.
bool place(PyObject* function, PyObject* const* arguments, Py_ssize_t count, const Origin* origin, int* device,
           void** stream) {
  if (session.place != Py_None) {
    PyObject* found = PyObject_CallFunction(session.place, "ON", function, tuple_of(arguments, count));
    unsigned long long handle = 0;
    const bool placed = found && found != Py_None && PyArg_ParseTuple(found, "iK", device, &handle);
    Py_XDECREF(found);
    *stream = (void*)handle;
    return placed;
  }
  if (origin->first.library) {
    *device = origin->first.device;
    return current_stream(origin->first.library, *device, stream);
  }
  if (!device_without_arrays(origin, device)) return false;
  const int64_t handle = take_int(PyObject_CallFunction(session.default_stream, "i", *device));
  *stream = (void*)handle;
  return handle >= 0;
}

// Declines under a context that the caller made on the same device, since the kernel must be loaded there.
Outcome launch(const Loaded* loaded, const LaunchConfig* config, char* data, PyObject* function) {
  const Driver driver = session.driver;
  void *current, *parameters[kMaxArguments];
  int device;
  for (int i = 0; i < loaded->count; i++) parameters[i] = data + loaded->parameters[i].offset;
  if (driver.get_context(&current)) return kDeclined;
  const bool away = current != loaded->context;
  if (away && current && (driver.get_device(&device) || device == loaded->device)) return kDeclined;
  if (away && driver.push_context(loaded->context)) return kDeclined;
  PyThreadState* thread = PyEval_SaveThread();  // a launch blocks when the GPU's queue is full
  const int code = driver.launch(config, loaded->function, parameters, NULL);
  PyEval_RestoreThread(thread);
  if (away) driver.pop_context(&current);
  if (code == 0) return kDone;
  Py_XDECREF(PyObject_CallMethod(function, "raise_launch_error", "i", code));
  return kRaised;
}
