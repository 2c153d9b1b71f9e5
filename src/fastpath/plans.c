// An operator's plans, by the fingerprint of their arguments.
//
// A fingerprint holds all that a plan or its checks can see. So a call with a known one would pass the same checks and
// get the same plan, and needs only its addresses and new workspaces.
#include "fastpath.h"

enum { kMaxOperands = 24, kMaxPlans = 4096, kAlignment = 16 };

typedef struct {
  PyObject_HEAD long generation;
  PyObject* plans;            // a dict from a fingerprint to (launches, what allocates their workspaces or None)
  PyObject* keys[kMaxPlans];  // its keys again, as a ring in the order of their arrival
  int oldest;
  unsigned long written;  // a bit for each argument that the operator writes
} Plans;

typedef struct {
  int64_t low, high;
} Span;

typedef struct {
  int64_t words[kMaxOperands * (1 + 2 * kMaxRank + 2 * kMaxOperands) + 1];
  int length;
  int count;                         // of the arguments, with any new result
  uint64_t addresses[kMaxOperands];  // of those, and then of the workspaces
  Span spans[kMaxOperands];
  Origin origin;
  void* stream;
} Fingerprint;

static void append(Fingerprint* print, int64_t word) { print->words[print->length++] = word; }

static bool append_scalar(Fingerprint* print, PyObject* value) {
  Number number = {0};
  if (value != Py_None && !read_number(value, &number)) return false;
  if (number.type == kReal) memcpy(&number.integer, &number.real, sizeof number.real);
  append(print, (int64_t)Py_TYPE(value));
  append(print, number.integer);
  return true;
}

static void append_array(Fingerprint* print, int position, const Array* array) {
  int64_t low = print->addresses[position] = array->address, high = low + itemsize_of(array);
  append(print, -1 - (array->dtype << 16 | array->rank << 8 | (int)(array->address % kAlignment)));
  for (int axis = 0; axis < array->rank; axis++) {
    append(print, array->shape[axis]);
    append(print, array->strides[axis]);
    const int64_t reach = (array->shape[axis] - 1) * array->strides[axis] * itemsize_of(array);
    *(reach < 0 ? &low : &high) += reach;
  }
  print->spans[position] = (Span){low, high};
  for (int other = 0; other < position; other++) {  // how arrays overlap is checked too
    if (low < print->spans[other].high && print->spans[other].low < high) {
      append(print, other);
      append(print, array->address - print->addresses[other]);
    }
  }
}

// With `result`, a new tensor like the first argument is put there, and counts as one more argument.
static bool take_fingerprint(PyObject* const* arguments, Py_ssize_t count, PyObject** result, Fingerprint* print) {
  Origin* origin = &print->origin;
  Array later;
  *origin = (Origin){0};
  print->length = 0;
  print->count = count + (result != NULL);
  for (Py_ssize_t i = 0; i < count; i++) {
    if (type_of(arguments[i]) & (kTorch | kCupy)) {
      Array* array = origin->first.library ? &later : &origin->first;
      if (!read_array(arguments[i], true, array) || array->device != origin->first.device) return false;
      if (array->library == kTorch && wants_gradient(arguments[i])) return false;
      origin->libraries |= array->library;
      append_array(print, i, array);
    } else {
      print->spans[i] = (Span){0};
      if (i == 0 || !append_scalar(print, arguments[i])) return false;
    }
  }
  if (result) {
    if (!(*result = allocate_like(arguments[0], &origin->first, &later))) return false;
    append_array(print, count, &later);
  }
  int device;
  if (!place(Py_None, arguments, count, origin, &device, &print->stream)) return false;
  append(print, device);
  return is_current_in(origin->libraries & ~origin->first.library, device, print->stream);
}

// The fingerprint as bytes. NULL with no exception set means that the arguments have none.
static PyObject* key_of(PyObject* const* arguments, Py_ssize_t count, PyObject** result, Fingerprint* print) {
  if (session.active && 0 < count && count < kMaxOperands && !is_traced() &&
      take_fingerprint(arguments, count, result, print)) {
    return PyBytes_FromStringAndSize((char*)print->words, print->length * sizeof(int64_t));
  }
  decline();
  return NULL;
}

// A launch is (a Loaded, its Python function, a LaunchConfig, the arguments, pairs of a parameter and its operand).
// All but the function are bytes.
static Outcome replay_launch(PyObject* planned, const Fingerprint* print) {
  const Loaded* loaded = (const Loaded*)PyBytes_AsString(PyTuple_GetItem(planned, 0));
  LaunchConfig config = *(const LaunchConfig*)PyBytes_AsString(PyTuple_GetItem(planned, 2));
  PyObject *relative = PyTuple_GetItem(planned, 3), *references = PyTuple_GetItem(planned, 4);
  const char* pairs = PyBytes_AsString(references);
  _Alignas(16) char data[kMaxBytes];
  memcpy(data, PyBytes_AsString(relative), PyBytes_Size(relative));
  for (const char* end = pairs + PyBytes_Size(references); pairs < end; pairs += 2) {
    *(uint64_t*)(data + loaded->parameters[(int)pairs[0]].offset) += print->addresses[(int)pairs[1]];
  }
  config.stream = print->stream;
  return launch(loaded, &config, data, PyTuple_GetItem(planned, 1));
}

// Note the addresses of the workspaces, which follow the arguments. The platform is shown them too.
static bool add_workspaces(PyObject* workspaces, PyObject* const* arguments, Py_ssize_t count, Fingerprint* print) {
  PyObject* all[kMaxOperands];
  const Py_ssize_t added = PyTuple_Size(workspaces);
  if (print->count + added > kMaxOperands) return false;
  memcpy(all, arguments, count * sizeof *all);
  for (Py_ssize_t i = 0; i < added; i++) {
    Array array;
    if (!read_array(all[count + i] = PyTuple_GetItem(workspaces, i), false, &array)) return false;
    print->addresses[print->count + i] = array.address;
  }
  int device;
  return !added || place(Py_None, all, count + added, &print->origin, &device, &print->stream);
}

// `workspaces` is a tuple, or NULL.
static Outcome replay_launches(Plans* self, PyObject* plan, PyObject* workspaces, Fingerprint* print,
                               PyObject* const* arguments, Py_ssize_t count) {
  if (workspaces && !add_workspaces(workspaces, arguments, count, print)) return decline();
  PyObject* launches = PyTuple_GetItem(plan, 0);
  Outcome outcome = kDone;  // all launches share a context, so only the first can decline
  for (Py_ssize_t i = 0; outcome == kDone && i < PyTuple_Size(launches); i++) {
    outcome = replay_launch(PyTuple_GetItem(launches, i), print);
  }
  PyObject* written[kMaxOperands];
  Py_ssize_t found = 0;
  for (Py_ssize_t i = 0; i < count; i++) {
    if (self->written >> i & 1) written[found++] = arguments[i];
  }
  return outcome == kDone && !mark_written(written, found) ? kRaised : outcome;
}

static Outcome replay_plan(Plans* self, PyObject* const* arguments, Py_ssize_t count, PyObject** result) {
  if (self->generation != session.generation) return kDeclined;
  Fingerprint print;
  PyObject* key = key_of(arguments, count, result, &print);
  if (!key) return PyErr_Occurred() ? kRaised : kDeclined;
  PyObject* plan = Py_XNewRef(PyDict_GetItem(self->plans, key));  // another thread may evict it during a launch
  Py_DECREF(key);
  if (!plan) return kDeclined;
  PyObject* allocate = PyTuple_GetItem(plan, 1);
  PyObject* workspaces = allocate == Py_None ? NULL : call1(allocate, arguments[0]);
  const bool is_ready = workspaces || allocate == Py_None;
  const Outcome outcome = is_ready ? replay_launches(self, plan, workspaces, &print, arguments, count) : kRaised;
  Py_XDECREF(workspaces);  // their library reuses the memory in the order of the stream
  Py_DECREF(plan);
  return outcome;
}

// (*arguments) -> whether their plan was known, and so has been launched.
static PyObject* replay(Plans* self, PyObject* const* arguments, Py_ssize_t count) {
  const Outcome outcome = replay_plan(self, arguments, count, NULL);
  return outcome == kRaised ? NULL : PyBool_FromLong(outcome == kDone);
}

// (*all but the last argument) -> (whether it has been launched, the last argument or None if it was not allocated).
static PyObject* replay_into_new(Plans* self, PyObject* const* arguments, Py_ssize_t count) {
  PyObject* result = NULL;
  const Outcome outcome = replay_plan(self, arguments, count, &result);
  PyObject* both = outcome == kRaised ? NULL : PyTuple_Pack(2, outcome ? Py_True : Py_False, result ? result : Py_None);
  Py_XDECREF(result);
  return both;
}

// (plan, workspaces, *arguments) -> whether it has been launched. When the table is full, its oldest plan goes.
static PyObject* add_and_replay(Plans* self, PyObject* const* arguments, Py_ssize_t count) {
  if (self->generation != session.generation) PyDict_Clear(self->plans);
  self->generation = session.generation;
  Fingerprint print;
  PyObject* key = key_of(arguments + 2, count - 2, NULL, &print);
  if (key && !PyDict_GetItem(self->plans, key)) {
    PyObject* evicted = self->keys[self->oldest];
    self->keys[self->oldest] = Py_NewRef(key);
    self->oldest = (self->oldest + 1) % kMaxPlans;
    if (evicted && PyDict_Size(self->plans) == kMaxPlans) PyDict_DelItem(self->plans, evicted);
    if (!PyErr_Occurred()) PyDict_SetItem(self->plans, key, arguments[0]);
    Py_XDECREF(evicted);
  }
  Py_XDECREF(key);
  if (PyErr_Occurred()) return NULL;
  const Outcome outcome =
      key ? replay_launches(self, arguments[0], arguments[1], &print, arguments + 2, count - 2) : kDeclined;
  return outcome == kRaised ? NULL : PyBool_FromLong(outcome == kDone);
}

// It belongs to an operator, and lives as long as the process.
static PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  unsigned long written;
  if (!PyArg_ParseTuple(arguments, "k", &written)) return NULL;
  Plans* self = (Plans*)PyType_GenericAlloc(type, 0);
  if (!self || !(self->plans = PyDict_New())) return NULL;
  self->written = written;
  return (PyObject*)self;
}

static PyMethodDef methods[] = {
    {"replay", (PyCFunction)(void*)replay, METH_FASTCALL},
    {"replay_into_new", (PyCFunction)(void*)replay_into_new, METH_FASTCALL},
    {"add_and_replay", (PyCFunction)(void*)add_and_replay, METH_FASTCALL},
    {NULL},
};
static PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_methods, methods}, {0}};
PyType_Spec plans_spec = {"jitcache._fastpath.Plans", sizeof(Plans), 0, Py_TPFLAGS_DEFAULT, slots};
