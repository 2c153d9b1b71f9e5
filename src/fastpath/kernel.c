// The base of `Kernel`: kernel[grid, block](*arguments), checked against the signature.
#include "fastpath.h"

enum { kPerThreadStream = 2 };  // CU_STREAM_PER_THREAD. 0 and 1 are the legacy default stream.
enum { kPlainFields = 4 };      // those of Python's LaunchConfig that come before its modes

typedef struct {
  PyObject_HEAD long generation;
  int last_device;
  bool is_bound;                     // even its plain launches have rules, as with __cluster_dims__
  PyObject* records[kMaxDevices];    // bytes that hold a Loaded
  PyObject* functions[kMaxDevices];  // the Python objects that word the driver's errors
} Kernel;

static bool read_count(PyObject* object, int64_t least, int64_t most, unsigned* count) {
  Number number;
  if (!read_number(object, &number) || number.type != kInt) return false;
  *count = number.integer;
  return least <= number.integer && number.integer <= most;
}

static bool read_dim3(PyObject* object, const int64_t limits[3], unsigned sizes[3]) {
  sizes[1] = sizes[2] = 1;
  if (!PyTuple_CheckExact(object)) return read_count(object, 1, limits[0], sizes);
  const Py_ssize_t rank = PyTuple_Size(object);
  for (Py_ssize_t axis = 0; axis < rank; axis++) {
    if (axis == 3 || !read_count(PyTuple_GetItem(object, axis), 1, limits[axis], sizes + axis)) return false;
  }
  return rank > 0;
}

static bool has_modes(PyObject* given) { return (PyObject*)Py_TYPE(given) == session.config_type; }

// From Python's LaunchConfig, or a tuple of its first two to four fields. `config` has the current stream already.
static bool read_config(PyObject* given, const Loaded* loaded, const Origin* origin, int device, LaunchConfig* config) {
  static const int64_t max_grid[] = {INT32_MAX, 65535, 65535}, max_block[] = {1024, 1024, 64};
  const Py_ssize_t length = has_modes(given) ? kPlainFields : PyTuple_CheckExact(given) ? PyTuple_Size(given) : 0;
  if (length < 2 || length > kPlainFields || !read_dim3(PyTuple_GetItem(given, 0), max_grid, config->grid) ||
      !read_dim3(PyTuple_GetItem(given, 1), max_block, config->block) ||
      config->block[0] * config->block[1] * config->block[2] > loaded->max_threads) {
    return false;
  }
  if (length == kPlainFields &&
      !read_count(PyTuple_GetItem(given, 3), 0, loaded->max_shared_bytes, &config->shared_bytes)) {
    return false;
  }
  // A launch that needs events is left to Python. In torch, whoever names a stream also orders it.
  PyObject* stream = length == 2 ? Py_None : PyTuple_GetItem(given, 2);
  const int64_t handle = stream == Py_None ? 0 : take_int(call1(session.stream_handle, stream));
  const bool is_bare_default = PyLong_CheckExact(stream) && 0 <= handle && handle <= kPerThreadStream;
  if (is_bare_default && (handle == kPerThreadStream || config->stream)) return false;  // it is not the current one
  if (stream == Py_None || is_bare_default) {
    return is_current_in(origin->libraries & ~origin->first.library, device, config->stream);
  }
  config->stream = (void*)handle;
  return handle >= 0 && is_current_in(origin->libraries & kCupy, device, config->stream);
}

// Python must have approved these modes for this block size and shared memory. That leaves the grid to check.
static bool read_modes(PyObject* given, PyObject* function, LaunchConfig* config) {
  const unsigned *grid = config->grid, threads = config->block[0] * config->block[1] * config->block[2];
  PyObject* key =
      Py_BuildValue("NII", PyTuple_GetSlice(given, kPlainFields, PY_SSIZE_T_MAX), threads, config->shared_bytes);
  PyObject* approved = key ? PyObject_GetAttrString(function, "approved") : NULL;
  PyObject* record = approved ? PyDict_GetItemWithError(approved, key) : NULL;
  const Approval approval = record ? *(const Approval*)PyBytes_AsString(record) : (Approval){0};
  Py_XDECREF(key);
  Py_XDECREF(approved);
  config->attributes = approval.attributes;
  config->attribute_count = approval.attribute_count;
  return (int64_t)grid[0] * grid[1] * grid[2] <= approval.max_blocks && grid[0] % approval.multiple[0] == 0 &&
         grid[1] % approval.multiple[1] == 0 && grid[2] % approval.multiple[2] == 0;
}

// The device is not known until the arguments are read, so they are read for the likeliest one, `expected`.
static Outcome launch_on(Kernel* self, int expected, PyObject* given, PyObject* const* arguments, Py_ssize_t count,
                         int* device) {
  PyObject *record = Py_NewRef(self->records[expected]), *function = Py_NewRef(self->functions[expected]);
  const Loaded* loaded = (const Loaded*)PyBytes_AsString(record);
  Packed packed;
  const Origin* origin = &packed.origin;
  LaunchConfig config = {0};
  const bool fine = pack(loaded, arguments, count, &packed) && !is_traced() &&
                    place(function, arguments, count, origin, device, &config.stream) && *device == expected &&
                    read_config(given, loaded, origin, *device, &config) &&
                    (!(has_modes(given) || self->is_bound) || read_modes(given, function, &config));
  Outcome outcome = fine ? launch(loaded, &config, packed.data, function) : decline();
  if (outcome == kDone && !mark_written(packed.written, packed.written_count)) outcome = kRaised;
  release(&packed);
  Py_DECREF(record);
  Py_DECREF(function);
  return outcome;
}

// `bound` is (kernel, what was in the brackets).
static PyObject* call_configured(PyObject* bound, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  Kernel* self = (Kernel*)PyTuple_GetItem(bound, 0);
  if (keywords && PyTuple_Size(keywords))
    return PyObject_CallMethod((PyObject*)self, "_refuse_keywords", "(O)", keywords);
  PyObject* given = PyTuple_GetItem(bound, 1);
  Outcome outcome = kDeclined;
  int device = self->last_device;
  for (int tried = -1, tries = 0; outcome == kDeclined && device != tried && tries < 2; tries++) {
    if (self->generation != session.generation || device >= kMaxDevices || !self->records[device]) break;
    self->last_device = tried = device;
    outcome = launch_on(self, tried, given, arguments, count, &device);
  }
  if (outcome != kDeclined) return outcome == kDone ? Py_NewRef(Py_None) : NULL;
  return PyObject_CallMethod((PyObject*)self, "_launch_in_python", "ON", given, tuple_of(arguments, count));
}

static PyObject* configure(PyObject* self, PyObject* given) {
  static PyMethodDef method = {"launch", (PyCFunction)(void*)call_configured, METH_FASTCALL | METH_KEYWORDS};
  PyObject* bound = PyTuple_Pack(2, self, given);
  PyObject* callable = bound ? PyCFunction_NewEx(&method, bound, NULL) : NULL;
  Py_XDECREF(bound);
  return callable;
}

static void forget(Kernel* self) {
  for (int device = 0; device < kMaxDevices; device++) {
    Py_CLEAR(self->records[device]);
    Py_CLEAR(self->functions[device]);
  }
}

static PyObject* register_function(Kernel* self, PyObject* arguments) {
  int device, is_bound;
  PyObject *record, *function;
  if (!PyArg_ParseTuple(arguments, "iSOp", &device, &record, &function, &is_bound)) return NULL;
  self->is_bound |= is_bound;
  if (self->generation != session.generation) forget(self);
  self->generation = session.generation;
  if (0 <= device && device < kMaxDevices &&
      self->records[device] != record) {  // a later one may know more of its structs
    replace(self->records + device, record);
    replace(self->functions + device, function);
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

static PyMethodDef methods[] = {{"register_function", (PyCFunction)register_function, METH_VARARGS}, {NULL}};
static PyType_Slot slots[] = {{Py_mp_subscript, configure}, {Py_tp_methods, methods}, {Py_tp_dealloc, destroy}, {0}};
PyType_Spec kernel_spec = {"jitcache._fastpath.KernelBase", sizeof(Kernel), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                           slots};
