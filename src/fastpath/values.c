// Read torch tensors, CuPy arrays and NumPy scalars, without linking to any of those types.
#include "fastpath.h"

static PyObject* types;        // a dict from each exact type that Python has registered to its ValueType
static PyObject* tensor_maps;  // a dict from each type of CUtensorMap to a function that gives one's address
static PyTypeObject* last_type;
static ValueType last_value_type;

static struct {
  const DLPackExchangeAPI* api;
  PyCFunction is_neg, is_conj, storage_offset, storage, storage_bytes;  // called without the interpreter's dispatch
  PyObject *is_grad_enabled, *increment_version, *empty_like;
} torch;

static struct {
  PyObject* is_jit_tracing;
  PyCFunction dispatch_modes, function_modes;  // each counts those of this thread
  PyObject* active;                            // tracing.active_tracer
} tracers;

static struct {
  PyObject *dtypes, *current_stream;
} cupy;

static struct {
  PyObject *data, *ptr, *device_id, *dtype, *contiguous, *shape, *strides, *requires_grad;
} name;

bool values_init(void) {
#define INTERN(field, text) (name.field = PyUnicode_InternFromString(text))
  return INTERN(data, "data") && INTERN(ptr, "ptr") && INTERN(device_id, "device_id") && INTERN(dtype, "dtype") &&
         INTERN(contiguous, "_c_contiguous") && INTERN(shape, "shape") && INTERN(strides, "strides") &&
         INTERN(requires_grad, "requires_grad") && (types = PyDict_New()) && (tensor_maps = PyDict_New());
}

static PyObject* register_type(PyObject* type, ValueType value_type) {
  PyObject* code = PyLong_FromLong(value_type);
  const int failed = PyDict_SetItem(types, type, code);
  Py_DECREF(code);
  return failed ? NULL : Py_NewRef(Py_None);
}

static int to_plain_method(PyObject* bound, void* method) {
  if (PyCFunction_Check(bound) && PyCFunction_GetFlags(bound) == METH_NOARGS) {
    *(PyCFunction*)method = PyCFunction_GetFunction(bound);
    return 1;
  }
  PyErr_SetString(PyExc_ValueError, "not a built-in method without arguments");
  return 0;
}

// (type, the exchange capsule, five bound methods, three functions). What these replace is kept: a launch may be using it.
PyObject* register_torch(PyObject* module, PyObject* arguments) {
  PyObject *type, *capsule;
  __typeof__(torch) given;
  if (!PyArg_ParseTuple(arguments, "OO(O&O&O&O&O&)(OOO)", &type, &capsule, to_plain_method, &given.is_neg,
                        to_plain_method, &given.is_conj, to_plain_method, &given.storage_offset, to_plain_method,
                        &given.storage, to_plain_method, &given.storage_bytes, &given.is_grad_enabled,
                        &given.increment_version, &given.empty_like)) {
    return NULL;
  }
  if (!(given.api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api"))) return NULL;
  if (given.api->major != 1 || !given.api->view) return PyErr_Format(PyExc_ValueError, "another DLPack");
  Py_INCREF(given.is_grad_enabled);
  Py_INCREF(given.increment_version);
  Py_INCREF(given.empty_like);
  torch = given;
  return register_type(type, kTorch);
}

// ((torch's three functions), active_tracer)
PyObject* register_tracers(PyObject* module, PyObject* arguments) {
  __typeof__(tracers) given;
  if (!PyArg_ParseTuple(arguments, "(OO&O&)O", &given.is_jit_tracing, to_plain_method, &given.dispatch_modes,
                        to_plain_method, &given.function_modes, &given.active)) {
    return NULL;
  }
  Py_INCREF(given.is_jit_tracing);
  Py_INCREF(given.active);
  tracers = given;
  Py_RETURN_NONE;
}

// (type, {dtype: code}, get_current_stream)
PyObject* register_cupy(PyObject* module, PyObject* arguments) {
  PyObject *type, *dtypes, *stream;
  if (!PyArg_ParseTuple(arguments, "OO!O", &type, &PyDict_Type, &dtypes, &stream)) return NULL;
  cupy.dtypes = Py_NewRef(dtypes);
  cupy.current_stream = Py_NewRef(stream);
  return register_type(type, kCupy);
}

// (type, its ValueType)
PyObject* register_value(PyObject* module, PyObject* arguments) {
  PyObject* type;
  int value_type;
  return PyArg_ParseTuple(arguments, "Oi", &type, &value_type) ? register_type(type, value_type) : NULL;
}

// (type, address_of)
PyObject* register_tensor_map(PyObject* module, PyObject* arguments) {
  PyObject *type, *address_of;
  if (!PyArg_ParseTuple(arguments, "OO", &type, &address_of)) return NULL;
  return PyDict_SetItem(tensor_maps, type, address_of) ? NULL : Py_NewRef(Py_None);
}

// Its bytes, or NULL.
const void* tensor_map_of(PyObject* object) {
  PyObject* address_of = PyDict_GetItem(tensor_maps, (PyObject*)Py_TYPE(object));
  const int64_t address = address_of ? take_int(call1(address_of, object)) : -1;
  return address > 0 ? (const void*)address : NULL;
}

ValueType type_of(PyObject* object) {
  if (Py_TYPE(object) != last_type) {
    PyObject* code = PyDict_GetItem(types, (PyObject*)Py_TYPE(object));
    if (!code) return kUnknown;
    last_type = Py_TYPE(object);
    last_value_type = PyLong_AsLong(code);
  }
  return last_value_type;
}

// Python's own bool, int or float, or NumPy's. An integer must fit in 64 signed bits.
bool read_number(PyObject* object, Number* number) {
  const bool is_own = PyLong_CheckExact(object) || PyFloat_CheckExact(object) || PyBool_Check(object);
  const ValueType type = is_own ? kUnknown : type_of(object);
  if (PyFloat_CheckExact(object) || type == kNumpyFloat) {
    *number = (Number){kReal, 0, PyFloat_AsDouble(object)};
    return !(number->real == -1 && PyErr_Occurred());
  }
  if (PyBool_Check(object) || type == kNumpyBool) {
    const int truth = PyObject_IsTrue(object);
    *number = (Number){kBool, truth, truth};
    return true;
  }
  if (!is_own && type != kNumpyInteger) return false;
  const int64_t integer = PyLong_AsLongLong(object);
  *number = (Number){kInt, integer, integer};
  return !(integer == -1 && PyErr_Occurred());
}

static bool fits_its_storage(PyObject* tensor, const Array* array) {
  int64_t extent = 1;
  for (int axis = 0; axis < array->rank; axis++) extent += (array->shape[axis] - 1) * array->strides[axis];
  const int64_t offset = take_int(torch.storage_offset(tensor, NULL));
  PyObject* storage = offset >= 0 ? torch.storage(tensor, NULL) : NULL;
  const int64_t available = storage ? take_int(torch.storage_bytes(storage, NULL)) : -1;
  Py_XDECREF(storage);
  return available > 0 && (offset + extent) * itemsize_of(array) <= available;
}

// What DLPack tells. It is enough for a tensor that has just been allocated.
static bool view_torch(PyObject* object, Array* array) {
  DLTensor tensor;
  if (torch.api->view(object, &tensor)) return false;
  // A tensor without memory has a null pointer.
  if (!tensor.data || tensor.lanes != 1 || tensor.ndim > kMaxRank) return false;
  if (tensor.device_type != kDLCUDA && session.place == Py_None) return false;
  array->device = tensor.device_type == kDLCUDA ? tensor.device_id : -1;
  array->dtype = tensor.code << 8 | tensor.bits;
  array->address = (uint64_t)tensor.data + tensor.byte_offset;
  array->rank = tensor.ndim;
  array->contiguous = true;
  int64_t dense = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; dense *= tensor.shape[axis--]) {
    array->shape[axis] = tensor.shape[axis];
    array->strides[axis] = tensor.strides ? tensor.strides[axis] : dense;
    array->contiguous &= tensor.shape[axis] == 1 || array->strides[axis] == dense;
  }
  return true;
}

static bool read_torch(PyObject* object, Array* array) {
  return take_is(torch.is_neg(object, NULL), Py_False) && view_torch(object, array) &&
         (!is_complex(array) || take_is(torch.is_conj(object, NULL), Py_False)) && fits_its_storage(object, array);
}

// A new tensor like `object`, which `like` describes, or NULL. Only a dense one on a GPU is this simple.
PyObject* allocate_like(PyObject* object, const Array* like, Array* array) {
  if (like->library != kTorch || !like->contiguous || like->device < 0) return NULL;
  PyObject* result = call1(torch.empty_like, object);
  if (result && (array->library = type_of(result)) == kTorch && view_torch(result, array)) return result;
  Py_XDECREF(result);
  return NULL;
}

static int read_sizes(PyObject* object, PyObject* attribute, int64_t* sizes) {
  PyObject* tuple = PyObject_GetAttr(object, attribute);
  const int rank = tuple ? PyTuple_Size(tuple) : -1;
  for (int axis = 0; axis < rank && axis < kMaxRank; axis++)
    sizes[axis] = PyLong_AsLongLong(PyTuple_GetItem(tuple, axis));
  Py_XDECREF(tuple);
  return rank;
}

static bool read_cupy(PyObject* object, bool with_layout, Array* array) {
  PyObject* data = PyObject_GetAttr(object, name.data);
  if (!data) return false;
  const int64_t address = take_int(PyObject_GetAttr(data, name.ptr));
  array->device = address > 0 ? take_int(PyObject_GetAttr(data, name.device_id)) : -1;
  array->address = address;
  Py_DECREF(data);
  if (array->device < 0) return false;

  PyObject* dtype = PyObject_GetAttr(object, name.dtype);
  PyObject* code = dtype ? PyDict_GetItem(cupy.dtypes, dtype) : NULL;
  Py_XDECREF(dtype);
  if (!code) return false;
  array->dtype = PyLong_AsLong(code);
  array->contiguous = take_is(PyObject_GetAttr(object, name.contiguous), Py_True);
  if (PyErr_Occurred()) return false;
  if (array->contiguous && !with_layout) return true;

  array->rank = read_sizes(object, name.shape, array->shape);
  if (array->rank < 0 || array->rank > kMaxRank || read_sizes(object, name.strides, array->strides) < 0) return false;
  const int itemsize = itemsize_of(array);
  for (int axis = 0; axis < array->rank; axis++) {
    if (array->strides[axis] % itemsize) return false;
    array->strides[axis] /= itemsize;
  }
  return true;
}

bool read_array(PyObject* object, bool with_layout, Array* array) {
  const ValueType type = array->library = type_of(object);
  return type == kTorch ? read_torch(object, array) : type == kCupy && read_cupy(object, with_layout, array);
}

// Also true if asking failed.
bool wants_gradient(PyObject* tensor) {
  if (take_is(PyObject_GetAttr(tensor, name.requires_grad), Py_False)) return false;
  return PyErr_Occurred() || !take_is(PyObject_CallNoArgs(torch.is_grad_enabled), Py_False);
}

// Whether a tracer would miss a launch. Also true if asking failed.
bool is_traced(void) {
  if (!tracers.active) return false;
  if (take_int(tracers.dispatch_modes(NULL, NULL)) || take_int(tracers.function_modes(NULL, NULL))) {
    return PyErr_Occurred() || !take_is(PyObject_CallNoArgs(tracers.active), Py_None);
  }
  return !take_is(PyObject_CallNoArgs(tracers.is_jit_tracing), Py_False);
}

// So that autograd notices if it had saved one of them.
bool mark_written(PyObject* const* values, Py_ssize_t count) {
  PyObject* tensors[kMaxPointers];
  Py_ssize_t found = 0;
  for (Py_ssize_t i = 0; i < count; i++) {
    if (type_of(values[i]) == kTorch) tensors[found++] = values[i];
  }
  if (!found) return true;
  PyObject* tuple = tuple_of(tensors, found);
  const bool marked = tuple && take_is(call1(torch.increment_version, tuple), Py_None);
  Py_XDECREF(tuple);
  return marked;
}

bool current_stream(ValueType library, int ordinal, void** stream) {
  if (library == kTorch) return torch.api->current_stream(kDLCUDA, ordinal, stream) == 0;
  PyObject* device = PyLong_FromLong(ordinal);
  PyObject* current = call1(cupy.current_stream, device);
  Py_DECREF(device);
  const int64_t handle = current ? take_int(PyObject_GetAttr(current, name.ptr)) : -1;
  Py_XDECREF(current);
  *stream = (void*)handle;
  return handle >= 0;
}

// Whether a launch on `stream` needs no events to order it with those libraries' current ones.
bool is_current_in(unsigned libraries, int ordinal, void* stream) {
  for (ValueType library = kTorch; library <= kCupy; library++) {
    void* current;
    if (libraries & library && !(current_stream(library, ordinal, &current) && current == stream)) return false;
  }
  return true;
}
