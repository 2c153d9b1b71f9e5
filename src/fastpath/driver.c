// The driver's functions that a launch needs, by the addresses that Python bound.
#include "fastpath.h"

Session session;

static struct {
  int (*get_context)(void**);
  int (*get_device)(int*);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
} driver;

static void replace(PyObject** slot, PyObject* object) {
  PyObject* old = *slot;
  *slot = Py_NewRef(object);
  Py_XDECREF(old);
}

PyObject* start_session(PyObject* module, PyObject* arguments) {
  unsigned long long get, device, push, pop, launch;
  int host_is_device;
  PyObject *emulate, *stream_of, *pointer_type;
  if (!PyArg_ParseTuple(arguments, "(KKKKK)pOOO", &get, &device, &push, &pop, &launch, &host_is_device, &emulate,
                        &stream_of, &pointer_type)) {
    return NULL;
  }
  driver.get_context = (void*)get;
  driver.get_device = (void*)device;
  driver.push_context = (void*)push;
  driver.pop_context = (void*)pop;
  driver.launch = (void*)launch;
  session.host_is_device = host_is_device;
  replace(&session.emulate, emulate);
  replace(&session.stream_of, stream_of);
  replace(&session.pointer_type, pointer_type);
  Py_RETURN_NONE;
}

PyObject* end_session(PyObject* module, PyObject* unused) {
  session.generation++;
  Py_RETURN_NONE;
}

PyObject* tuple_of(PyObject* const* items, Py_ssize_t count) {
  PyObject* tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(items[i]));
  return tuple;
}

// The device of a call whose first array is `first`, and its current stream.
bool place(PyObject* owner, PyObject* const* arguments, Py_ssize_t count, const Array* first, int* device,
           void** stream) {
  if (session.emulate == Py_None) {
    *device = first->device;
    return current_stream(first->library, first->device, stream);
  }
  unsigned long long handle = 0;
  PyObject* found = PyObject_CallFunction(session.emulate, "ON", owner, tuple_of(arguments, count));
  const bool placed = found && found != Py_None && PyArg_ParseTuple(found, "iK", device, &handle);
  Py_XDECREF(found);
  *stream = (void*)handle;
  return placed;
}

// Declines under a context that the caller made on the same device, since the kernel must be loaded there.
Outcome launch(const Launch* what, void* stream, void** parameters, PyObject* function) {
  void* current;
  int device;
  if (driver.get_context(&current)) return kDeclined;
  const bool away = current != what->context;
  if (away && current && (driver.get_device(&device) || device == what->device)) return kDeclined;
  if (away && driver.push_context(what->context)) return kDeclined;
  const unsigned* n = what->sizes;
  PyThreadState* thread = PyEval_SaveThread();  // a launch blocks when the GPU's queue is full
  const int code = driver.launch(what->function, n[0], n[1], n[2], n[3], n[4], n[5], n[6], stream, parameters, NULL);
  PyEval_RestoreThread(thread);
  if (away) driver.pop_context(&current);
  if (code == 0) return kDone;
  Py_XDECREF(PyObject_CallMethod(function, "raise_refusal", "i", code));
  return kRaised;
}
