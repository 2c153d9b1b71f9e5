// The base of `Kernel`: kernel[grid, block](*arguments), checked against the signature.
#include "fastpath.h"

#include <math.h>

typedef enum { kPointer, kInteger, kFloat, kDouble, kBytes, kOther } Kind;

// These two are packed by fast.py.
typedef struct {
  int32_t kind, size, alignment, offset;
  int32_t dtypes[2];  // for a pointer: those that it takes, or -1 for any
  int64_t least, most;
} Parameter;

typedef struct {
  void *function, *context;
  int64_t device, max_threads, max_shared_bytes, count;
  Parameter parameters[];
} Loaded;

typedef struct {
  PyObject_HEAD long generation;
  int last_device;
  PyObject* loaded[kMaxDevices];     // bytes that hold a Loaded
  PyObject* functions[kMaxDevices];  // the Python objects that word a refusal
} Kernel;

static bool read_count(PyObject* object, int64_t least, int64_t most, unsigned* count) {
  const int64_t value = PyLong_CheckExact(object) ? PyLong_AsLongLong(object) : -1;
  *count = value;
  return least <= value && value <= most;
}

static bool read_sizes(PyObject* object, const int64_t limits[3], unsigned sizes[3]) {
  sizes[1] = sizes[2] = 1;
  if (!PyTuple_CheckExact(object)) return read_count(object, 1, limits[0], sizes);
  const Py_ssize_t rank = PyTuple_Size(object);
  for (Py_ssize_t axis = 0; axis < rank; axis++) {
    if (axis == 3 || !read_count(PyTuple_GetItem(object, axis), 1, limits[axis], sizes + axis)) return false;
  }
  return rank > 0;
}

static bool read_shape(PyObject* configuration, const Loaded* loaded, unsigned sizes[7]) {
  static const int64_t max_grid[] = {INT32_MAX, 65535, 65535}, max_block[] = {1024, 1024, 64};
  const Py_ssize_t length = PyTuple_CheckExact(configuration) ? PyTuple_Size(configuration) : 0;
  sizes[6] = 0;
  return length >= 2 && length <= 4 && read_sizes(PyTuple_GetItem(configuration, 0), max_grid, sizes) &&
         read_sizes(PyTuple_GetItem(configuration, 1), max_block, sizes + 3) &&
         sizes[3] * sizes[4] * sizes[5] <= loaded->max_threads &&
         (length < 4 || read_count(PyTuple_GetItem(configuration, 3), 0, loaded->max_shared_bytes, sizes + 6));
}

static bool pack_pointer(const Parameter* parameter, PyObject* value, Array* first, unsigned* libraries,
                         uint64_t* address) {
  *address = 0;
  if (value == Py_None) return true;
  const bool unchecked = (PyObject*)Py_TYPE(value) == session.pointer_type;
  if (unchecked && PyLong_CheckExact(value = PyTuple_GetItem(value, 0))) {
    *address = PyLong_AsUnsignedLongLong(value);
    return !PyErr_Occurred();
  }
  Array later, *array = first->library ? &later : first;
  if (!read_array(value, library_of(value), false, array) || array->device != first->device) return false;
  *libraries |= array->library;
  *address = array->address;
  const int32_t* dtypes = parameter->dtypes;
  const bool fits = array->contiguous && (dtypes[0] < 0 || array->dtype == dtypes[0] || array->dtype == dtypes[1]);
  return (fits || unchecked) && array->address % parameter->alignment == 0;
}

static bool pack_value(const Parameter* parameter, PyObject* value, char* out) {
  const bool is_integer = PyLong_CheckExact(value) || PyBool_Check(value);
  if (parameter->kind == kInteger && is_integer) {
    int overflow;
    const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    memcpy(out, &number, sizeof number);  // little-endian, into a slot of 16 bytes
    return !overflow && parameter->least <= number && number <= parameter->most;
  }
  if ((parameter->kind == kFloat || parameter->kind == kDouble) && (is_integer || PyFloat_Check(value))) {
    const double wide = PyFloat_AsDouble(value);
    const float narrow = wide;
    parameter->kind == kFloat ? memcpy(out, &narrow, sizeof narrow) : memcpy(out, &wide, sizeof wide);
    return !(wide == -1 && PyErr_Occurred()) && (parameter->kind == kDouble || isfinite(narrow) || !isfinite(wide));
  }
  // What has a length may be an array, which is never passed by value.
  Py_buffer buffer;
  if (parameter->kind != kBytes || (!PyBytes_CheckExact(value) && PySequence_Check(value))) return false;
  if (PyObject_GetBuffer(value, &buffer, PyBUF_SIMPLE)) return false;
  const bool fits = buffer.len == parameter->size;
  if (fits) memcpy(out, buffer.buf, buffer.len);
  PyBuffer_Release(&buffer);
  return fits;
}

// The device is not known until the arguments are read, so they are read for the likeliest one, `expected`.
static Outcome launch_on(Kernel* self, int expected, PyObject* configuration, PyObject* const* arguments,
                         Py_ssize_t count, int* device) {
  PyObject *bytes = Py_NewRef(self->loaded[expected]), *function = Py_NewRef(self->functions[expected]);
  const Loaded* loaded = (const Loaded*)PyBytes_AsString(bytes);
  _Alignas(16) char data[kMaxBytes];
  void *parameters[kMaxArguments], *stream;
  Launch what = {loaded->function, loaded->context, .device = loaded->device};
  Array first;
  first.library = kNoArray;
  unsigned libraries = 0;

  bool fine = count == loaded->count;
  for (Py_ssize_t i = 0; fine && i < count; i++) {
    const Parameter* parameter = loaded->parameters + i;
    parameters[i] = data + parameter->offset;
    fine = parameter->kind == kPointer ? pack_pointer(parameter, arguments[i], &first, &libraries, parameters[i])
                                       : pack_value(parameter, arguments[i], parameters[i]);
  }
  fine = fine && first.library && place(function, arguments, count, &first, device, &stream) && *device == expected &&
         read_shape(configuration, loaded, what.sizes);
  if (fine && PyTuple_Size(configuration) > 2 && PyTuple_GetItem(configuration, 2) != Py_None) {
    const int64_t handle = take_int(call1(session.stream_of, PyTuple_GetItem(configuration, 2)));
    stream = (void*)handle;
    fine = handle >= 0 && is_current_in(libraries & kCupy, *device, stream);
  } else {
    fine = fine && is_current_in(libraries & ~first.library, *device, stream);
  }
  const Outcome outcome = fine ? launch(&what, stream, parameters, function) : decline();
  Py_DECREF(bytes);
  Py_DECREF(function);
  return outcome;
}

// `bound` is (kernel, configuration).
static PyObject* call_configured(PyObject* bound, PyObject* const* arguments, Py_ssize_t count) {
  Kernel* self = (Kernel*)PyTuple_GetItem(bound, 0);
  PyObject* configuration = PyTuple_GetItem(bound, 1);
  Outcome outcome = kDeclined;
  int device = self->last_device;
  for (int tried = -1, tries = 0; outcome == kDeclined && device != tried && tries < 2; tries++) {
    if (self->generation != session.generation || device >= kMaxDevices || !self->loaded[device]) break;
    self->last_device = tried = device;
    outcome = launch_on(self, tried, configuration, arguments, count, &device);
  }
  if (outcome != kDeclined) return outcome == kDone ? Py_NewRef(Py_None) : NULL;
  return PyObject_CallMethod((PyObject*)self, "_launch_in_python", "ON", configuration, tuple_of(arguments, count));
}

static PyObject* configure(PyObject* self, PyObject* configuration) {
  static PyMethodDef method = {"launch", (PyCFunction)(void*)call_configured, METH_FASTCALL};
  PyObject* bound = PyTuple_Pack(2, self, configuration);
  PyObject* callable = bound ? PyCFunction_NewEx(&method, bound, NULL) : NULL;
  Py_XDECREF(bound);
  return callable;
}

static void forget(Kernel* self) {
  for (int device = 0; device < kMaxDevices; device++) {
    Py_CLEAR(self->loaded[device]);
    Py_CLEAR(self->functions[device]);
  }
}

static PyObject* learn(Kernel* self, PyObject* arguments) {
  int device;
  PyObject *loaded, *function;
  if (!PyArg_ParseTuple(arguments, "iSO", &device, &loaded, &function)) return NULL;
  if (self->generation != session.generation) forget(self);
  self->generation = session.generation;
  if (0 <= device && device < kMaxDevices && !self->loaded[device]) {
    self->loaded[device] = Py_NewRef(loaded);
    self->functions[device] = Py_NewRef(function);
    self->last_device = device;
  }
  Py_RETURN_NONE;
}

static void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  forget((Kernel*)self);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

static PyMethodDef methods[] = {{"_learn", (PyCFunction)learn, METH_VARARGS}, {NULL}};
static PyType_Slot slots[] = {{Py_mp_subscript, configure}, {Py_tp_methods, methods}, {Py_tp_dealloc, destroy}, {0}};
PyType_Spec kernel_spec = {"jitcache._fastpath.KernelBase", sizeof(Kernel), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                           slots};
