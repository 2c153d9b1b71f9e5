// An operator's remembered plans. A plan is a pure function of its arguments' fingerprint, so a call whose
// fingerprint has been seen has passed the same checks, and needs only its addresses filled in.
#include "fastpath.h"

enum { kMaxOperands = 24, kMaxPlans = 4096, kAlignment = 16 };

// Packed by fast.py. A step is a tuple of its header, its parameters' bytes, and its Python function.
typedef struct {
  Launch launch;
  int32_t count;
  struct {
    int32_t offset;
    int32_t operand;  // the array whose address is added to the parameter, or -1
  } parameters[];
} Step;

typedef struct {
  PyObject_HEAD long generation;
  PyObject* plans;        // fingerprint -> a tuple of steps
  PyObject* in_python;    // (*arguments) -> the steps that it took, or None if they cannot be repeated
  unsigned long written;  // a bit for each argument that the operator writes
} Memo;

typedef struct {
  int64_t words[kMaxOperands * (4 + 2 * kMaxRank + 2 * kMaxOperands) + 1];
  int length;
  uint64_t addresses[kMaxOperands];
  void* stream;
} Fingerprint;

static void add(Fingerprint* print, int64_t word) { print->words[print->length++] = word; }

static bool add_scalar(Fingerprint* print, PyObject* value) {
  union {
    double real;
    int64_t bits;
  } number = {0};
  if (PyFloat_CheckExact(value)) {
    number.real = PyFloat_AsDouble(value);
  } else if (PyLong_CheckExact(value) || PyBool_Check(value)) {
    if ((number.bits = PyLong_AsLongLong(value)) == -1 && PyErr_Occurred()) return false;
  } else if (value != Py_None) {
    return false;
  }
  add(print, (int64_t)Py_TYPE(value));
  add(print, number.bits);
  return true;
}

static bool take_fingerprint(PyObject* const* arguments, Py_ssize_t count, Fingerprint* print) {
  Array first, later;
  first.library = kNoArray;
  int64_t low[kMaxOperands], high[kMaxOperands];
  unsigned libraries = 0;
  print->length = 0;
  for (Py_ssize_t i = 0; i < count; i++) {
    const Library library = library_of(arguments[i]);
    low[i] = high[i] = 0;
    if (!library) {
      if (!add_scalar(print, arguments[i])) return false;
      continue;
    }
    Array* array = first.library ? &later : &first;
    if (!read_array(arguments[i], library, true, array) || array->device != first.device) return false;
    if (library == kTorch && wants_gradient(arguments[i])) return false;
    libraries |= library;
    const int itemsize = (array->dtype & 0xff) / 8;
    low[i] = print->addresses[i] = array->address;
    high[i] = low[i] + itemsize;
    add(print, -1 - (array->dtype << 16 | array->rank << 8 | (int)(array->address % kAlignment)));
    for (int axis = 0; axis < array->rank; axis++) {
      add(print, array->shape[axis]);
      add(print, array->strides[axis]);
      const int64_t reach = (array->shape[axis] - 1) * array->strides[axis] * itemsize;
      *(reach < 0 ? &low[i] : &high[i]) += reach;
    }
    for (Py_ssize_t j = 0; j < i; j++) {  // how arrays overlap is checked too
      if (low[i] < high[j] && low[j] < high[i]) {
        add(print, j);
        add(print, print->addresses[i] - print->addresses[j]);
      }
    }
  }
  int device;
  if (!first.library || !place(Py_None, arguments, count, &first, &device, &print->stream)) return false;
  add(print, device);
  return is_current_in(libraries & ~first.library, device, print->stream);
}

static Outcome repeat(PyObject* steps, const Fingerprint* print) {
  for (Py_ssize_t index = 0; index < PyTuple_Size(steps); index++) {
    PyObject *each = PyTuple_GetItem(steps, index), *bytes = PyTuple_GetItem(each, 1);
    const Step* step = (const Step*)PyBytes_AsString(PyTuple_GetItem(each, 0));
    _Alignas(16) char data[kMaxBytes];
    void* parameters[kMaxArguments];
    memcpy(data, PyBytes_AsString(bytes), PyBytes_Size(bytes));
    for (int i = 0; i < step->count; i++) {
      parameters[i] = data + step->parameters[i].offset;
      if (step->parameters[i].operand >= 0) *(uint64_t*)parameters[i] += print->addresses[step->parameters[i].operand];
    }
    // All steps share a context, so only the first can decline.
    const Outcome outcome = launch(&step->launch, print->stream, parameters, PyTuple_GetItem(each, 2));
    if (outcome != kDone) return outcome;
  }
  return kDone;
}

// The fingerprint as bytes. NULL with no exception set means that the arguments have none.
static PyObject* key_of(PyObject* const* arguments, Py_ssize_t count, Fingerprint* print) {
  if (count <= kMaxOperands && take_fingerprint(arguments, count, print)) {
    return PyBytes_FromStringAndSize((char*)print->words, print->length * sizeof(int64_t));
  }
  decline();
  return NULL;
}

static Outcome run_in_python(Memo* self, PyObject* const* arguments, Py_ssize_t count) {
  PyObject* tuple = tuple_of(arguments, count);
  PyObject* steps = tuple ? PyObject_CallObject(self->in_python, tuple) : NULL;
  Py_XDECREF(tuple);
  if (steps && PyTuple_CheckExact(steps) && self->generation == session.generation) {
    Fingerprint print;  // taken now, since the call may have been the first to show these arrays' type
    PyObject* key = key_of(arguments, count, &print);
    if (key) PyDict_SetItem(self->plans, key, steps);
    Py_XDECREF(key);
  }
  Py_XDECREF(steps);
  return PyErr_Occurred() ? kRaised : kDone;
}

static PyObject* run(Memo* self, PyObject* const* arguments, Py_ssize_t count) {
  if (self->generation != session.generation || PyDict_Size(self->plans) >= kMaxPlans) PyDict_Clear(self->plans);
  self->generation = session.generation;

  Fingerprint print;
  PyObject* key = key_of(arguments, count, &print);
  if (!key && PyErr_Occurred()) return NULL;
  PyObject* steps = key ? Py_XNewRef(PyDict_GetItem(self->plans, key)) : NULL;
  Outcome outcome = steps ? repeat(steps, &print) : kDeclined;
  Py_XDECREF(steps);
  Py_XDECREF(key);
  if (outcome == kDone && !mark_written(arguments, count, self->written)) return NULL;
  if (outcome == kDeclined) outcome = run_in_python(self, arguments, count);
  return outcome == kDone ? Py_NewRef(Py_None) : NULL;
}

// A memo belongs to an operator, and lives as long as the process.
static PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  PyObject* in_python;
  unsigned long written;
  if (!PyArg_ParseTuple(arguments, "Ok", &in_python, &written)) return NULL;
  Memo* self = (Memo*)PyType_GenericAlloc(type, 0);
  if (!self || !(self->plans = PyDict_New())) return NULL;
  self->in_python = Py_NewRef(in_python);
  self->written = written;
  return (PyObject*)self;
}

static PyMethodDef methods[] = {{"run", (PyCFunction)(void*)run, METH_FASTCALL}, {NULL}};
static PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_methods, methods}, {0}};
PyType_Spec memo_spec = {"jitcache._fastpath.Memo", sizeof(Memo), 0, Py_TPFLAGS_DEFAULT, slots};
