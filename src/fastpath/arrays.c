// Read torch tensors and CuPy arrays, without linking to either library.
#include "fastpath.h"

#include "dlpack.h"

static PyObject* libraries;  // the exact types that Python has vouched for -> Library
static PyTypeObject* last_type;
static Library last_library;

static struct {
  const DLPackExchangeAPI* api;
  PyCFunction is_neg;  // called directly, without the interpreter's dispatch
  PyObject* is_grad_enabled;
} torch;

static struct {
  PyObject *dtypes, *current_stream;
} cupy;

static struct {
  PyObject *data, *ptr, *device_id, *dtype, *contiguous, *shape, *strides, *requires_grad;
} name;

bool arrays_init(void) {
#define INTERN(field, text) (name.field = PyUnicode_InternFromString(text))
  return INTERN(data, "data") && INTERN(ptr, "ptr") && INTERN(device_id, "device_id") && INTERN(dtype, "dtype") &&
         INTERN(contiguous, "_c_contiguous") && INTERN(shape, "shape") && INTERN(strides, "strides") &&
         INTERN(requires_grad, "requires_grad") && (libraries = PyDict_New());
}

static PyObject* learn_type(PyObject* type, Library library) {
  PyObject* code = PyLong_FromLong(library);
  const int failed = PyDict_SetItem(libraries, type, code);
  Py_DECREF(code);
  return failed ? NULL : Py_NewRef(Py_None);
}

// (type, the exchange capsule, some tensor's is_neg, is_grad_enabled). What these replace is kept: a launch may be using it.
PyObject* learn_torch(PyObject* module, PyObject* arguments) {
  PyObject *type, *capsule, *is_neg, *is_grad_enabled;
  if (!PyArg_ParseTuple(arguments, "OOOO", &type, &capsule, &is_neg, &is_grad_enabled)) return NULL;
  const DLPackExchangeAPI* api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (!api) return NULL;
  const bool is_plain_method = PyCFunction_Check(is_neg) && PyCFunction_GetFlags(is_neg) == METH_NOARGS;
  if (api->major != 1 || !api->view || !is_plain_method) Py_RETURN_NONE;
  torch.api = api;
  torch.is_neg = PyCFunction_GetFunction(is_neg);
  torch.is_grad_enabled = Py_NewRef(is_grad_enabled);
  return learn_type(type, kTorch);
}

// (type, {dtype: code}, get_current_stream)
PyObject* learn_cupy(PyObject* module, PyObject* arguments) {
  PyObject *type, *dtypes, *stream;
  if (!PyArg_ParseTuple(arguments, "OO!O", &type, &PyDict_Type, &dtypes, &stream)) return NULL;
  cupy.dtypes = Py_NewRef(dtypes);
  cupy.current_stream = Py_NewRef(stream);
  return learn_type(type, kCupy);
}

Library library_of(PyObject* object) {
  if (Py_TYPE(object) != last_type) {
    PyObject* code = PyDict_GetItem(libraries, (PyObject*)Py_TYPE(object));
    if (!code) return kNoArray;
    last_type = Py_TYPE(object);
    last_library = PyLong_AsLong(code);
  }
  return last_library;
}

static bool read_torch(PyObject* object, Array* array) {
  DLTensor tensor;
  // The view says nothing of lazy negation or conjugation, and a tensor without memory has a null pointer.
  if (!take_is(torch.is_neg(object, NULL), Py_False) || torch.api->view(object, &tensor)) return false;
  if (!tensor.data || tensor.code == kDLComplex || tensor.lanes != 1 || tensor.ndim > kMaxRank) return false;
  if (tensor.device_type != (session.host_is_device ? kDLCPU : kDLCUDA)) return false;
  array->device = session.host_is_device ? 0 : tensor.device_id;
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
  const int itemsize = (array->dtype & 0xff) / 8;
  for (int axis = 0; axis < array->rank; axis++) {
    if (array->strides[axis] % itemsize) return false;
    array->strides[axis] /= itemsize;
  }
  return true;
}

bool read_array(PyObject* object, Library library, bool with_layout, Array* array) {
  array->library = library;
  return library == kTorch ? read_torch(object, array) : library == kCupy && read_cupy(object, with_layout, array);
}

// Also true if asking failed.
bool wants_gradient(PyObject* tensor) {
  if (take_is(PyObject_GetAttr(tensor, name.requires_grad), Py_False)) return false;
  return PyErr_Occurred() || !take_is(PyObject_CallNoArgs(torch.is_grad_enabled), Py_False);
}

bool current_stream(const Array* array, void** stream) {
  if (array->library == kTorch) return torch.api->current_stream(kDLCUDA, array->device, stream) == 0;
  PyObject* device = PyLong_FromLong(array->device);
  PyObject* current = call1(cupy.current_stream, device);
  Py_DECREF(device);
  const int64_t handle = current ? take_int(PyObject_GetAttr(current, name.ptr)) : -1;
  Py_XDECREF(current);
  *stream = (void*)handle;
  return handle >= 0;
}
