// Check a kernel's arguments and lay them out, as arguments.py and packer.py do. False leaves the launch to Python.
#include "fastpath.h"

#include <math.h>

static bool pack_value(const Parameter* parameter, PyObject* value, Packed* packed, char* out);

static const Parameter* fields_of(const Parameter* parameter) { return parameter + parameter->to_fields; }

static bool is_wrapped(PyObject* value) { return (PyObject*)Py_TYPE(value) == session.pointer_type; }

// Read the array behind a pointer, and store its address. The caller checks its dtype and its strides.
static bool pack_array(const Parameter* pointer, PyObject* value, bool with_layout, Packed* packed, char* out,
                       Array* array) {
  Origin* origin = &packed->origin;
  if (!read_array(value, with_layout, array)) return false;
  if (!origin->first.library) origin->first = *array;
  origin->libraries |= array->library;
  const size_t word = (out - packed->data) / 8;
  if (origin->loaded->written[word / 8] >> word % 8 & 1) {
    if (packed->written_count == kMaxPointers) return false;
    packed->written[packed->written_count++] = Py_NewRef(value);
  }
  memcpy(out, &array->address, sizeof array->address);
  return array->device == origin->first.device && array->address % pointer->alignment == 0;
}

static bool pack_pointer(const Parameter* parameter, PyObject* value, Packed* packed, char* out) {
  const bool any_strides = is_wrapped(value), any_dtype = any_strides && PyTuple_GetItem(value, 1) == Py_False;
  if (value == Py_None || (any_strides && PyLong_CheckExact(value = PyTuple_GetItem(value, 0)))) {
    const uint64_t address = value == Py_None ? 0 : PyLong_AsUnsignedLongLong(value);
    memcpy(out, &address, sizeof address);
    return !PyErr_Occurred();
  }
  Array array;
  return pack_array(parameter, value, false, packed, out, &array) &&
         (any_dtype || parameter->dtypes & dtype_bit(&array)) && (any_strides || array.contiguous);
}

// These two round to the nearest even, and return whether a finite value stayed finite.
static bool to_half(double value, uint16_t* bits) {
  const double magnitude = fmin(fabs(value), 0x1p16);
  const int exponent = magnitude < 0x1p-14 ? -14 : ilogb(magnitude);
  const int rounded = ((exponent + 14) << 10) + (int)nearbyint(ldexp(magnitude, 10 - exponent));  // with the leading 1
  *bits = (signbit(value) ? 0x8000 : 0) | rounded;
  return rounded < 0x7c00 || isinf(value);
}

static bool to_bfloat16(double value, uint16_t* bits) {
  const float single = value;
  uint32_t word;
  memcpy(&word, &single, sizeof word);
  *bits = (word + 0x7fff + (word >> 16 & 1)) >> 16;
  return (*bits & 0x7fff) < 0x7f80 || isinf(value);
}

static bool fits(const Parameter* parameter, int64_t integer) {
  return parameter->least <= integer && integer <= parameter->most;
}

static bool pack_integer(const Parameter* parameter, int64_t integer, char* out) {
  memcpy(out, &integer, parameter->size);  // little-endian
  return fits(parameter, integer);
}

// A field of a packed struct may have any alignment.
static bool pack_real(Kind kind, double real, char* out) {
  if (kind == kDouble) return memcpy(out, &real, sizeof real);
  const float single = real;
  if (kind == kFloat) return memcpy(out, &single, sizeof single) && (isfinite(single) || !isfinite(real));
  uint16_t bits;
  return !isnan(real) && (kind == kHalf ? to_half : to_bfloat16)(real, &bits) && memcpy(out, &bits, sizeof bits);
}

static bool pack_number(const Parameter* parameter, PyObject* value, char* out) {
  Number number;
  if (!read_number(value, &number)) return false;
  if (parameter->kind != kInteger) return pack_real(parameter->kind, number.real, out);
  return number.type != kReal && pack_integer(parameter, number.integer, out);
}

static bool pack_complex(const Parameter* parameter, PyObject* value, char* out) {
  const Kind half = parameter->form == kComplex64 ? kFloat : kDouble;
  const double real = PyComplex_RealAsDouble(value);
  return !PyErr_Occurred() && pack_real(half, real, out) &&
         pack_real(half, PyComplex_ImagAsDouble(value), out + parameter->size / 2);
}

static bool pack_bytes(const Parameter* parameter, PyObject* value, void* out) {
  const void* tensor_map = parameter->size == kTensorMapBytes ? tensor_map_of(value) : NULL;
  if (tensor_map) return memcpy(out, tensor_map, kTensorMapBytes);
  if (PyErr_Occurred()) return false;
  Py_buffer buffer;
  if (!PyBytes_CheckExact(value) && type_of(value) != kStruct) return false;
  if (PyObject_GetBuffer(value, &buffer, PyBUF_SIMPLE)) return false;
  const bool is_right = buffer.len == parameter->size;
  if (is_right) memcpy(out, buffer.buf, buffer.len);
  PyBuffer_Release(&buffer);
  return is_right;
}

// The item is borrowed from a container that Python code, such as CuPy's, could change while it is read.
static bool pack_item(const Parameter* field, PyObject* item, Packed* packed, char* out) {
  if (!item) return false;
  Py_INCREF(item);
  const bool done = pack_value(field, item, packed, out + field->offset);
  Py_DECREF(item);
  return done;
}

static bool pack_fields(const Parameter* parameter, PyObject* dict, Packed* packed, char* out) {
  Py_ssize_t used = 0;
  bool is_complete = true;
  for (const Parameter *field = fields_of(parameter), *end = field + parameter->field_count; field < end; field++) {
    PyObject* item = PyDict_GetItemWithError(dict, field->name);
    if (item ? !pack_item(field, item, packed, out) : PyErr_Occurred() != NULL) return false;
    used += item != NULL;
    is_complete &= item || !field->size;
  }
  if (used == PyDict_Size(dict)) return is_complete;
  PyObject* rest = PyDict_GetItemWithError(dict, Py_Ellipsis);  // `...: 0`
  return rest && PyLong_CheckExact(rest) && !PyObject_IsTrue(rest) && used + 1 == PyDict_Size(dict);
}

static bool pack_items(const Parameter* parameter, PyObject* items, Packed* packed, char* out) {
  const Parameter* first = fields_of(parameter);
  if (parameter->form == kWrapper)
    return first->form == kItems && pack_items(first, items, packed, out + first->offset);
  const bool is_list = PyList_CheckExact(items), is_array = parameter->form == kItems;
  const Py_ssize_t given = is_list ? PyList_Size(items) : PyTuple_Size(items);
  const Py_ssize_t length = is_array ? parameter->length : parameter->field_count;
  if (given != length && !(parameter->form == kDim3 && 0 < given && given < length)) return false;
  for (Py_ssize_t i = 0; i < given; i++) {
    PyObject* item = is_list ? PyList_GetItem(items, i) : PyTuple_GetItem(items, i);
    if (!pack_item(is_array ? first : first + i, item, packed, is_array ? out + i * first->size : out)) return false;
  }
  for (const Parameter* axis = first + given; given < length && axis < first + length; axis++) {
    if (axis->kind != kInteger || !pack_integer(axis, 1, out + axis->offset)) return false;
  }
  return true;
}

// Fill a packed accessor, or a TensorInfo, whose fourth field is its rank.
static bool pack_tensor(const Parameter* parameter, PyObject* value, Packed* packed, char* out) {
  const Parameter *data = fields_of(parameter), *sizes = data + 1, *strides = data + 2, *index = fields_of(sizes);
  Array array;
  if (!pack_array(data, is_wrapped(value) ? PyTuple_GetItem(value, 0) : value, true, packed, out + data->offset,
                  &array) ||
      !(parameter->dtypes & dtype_bit(&array)) || array.rank > sizes->length) {
    return false;
  }
  int64_t count = 1, lowest = 0, highest = 0;
  for (int axis = 0; axis < array.rank; axis++) {
    const int64_t size = array.shape[axis], stride = array.strides[axis];
    if (!size || __builtin_mul_overflow(count, size, &count) ||
        !pack_integer(index, size, out + sizes->offset + axis * index->size) ||
        !pack_integer(fields_of(strides), stride, out + strides->offset + axis * fields_of(strides)->size)) {
      return false;
    }
    *(stride < 0 ? &lowest : &highest) += (size - 1) * stride;
  }
  const Parameter* rank = parameter->field_count == 4 ? data + 3 : NULL;
  return fits(index, count) && fits(index, lowest) && fits(index, highest) &&
         (rank ? pack_integer(rank, array.rank, out + rank->offset) : array.rank == sizes->length);
}

// A named tuple goes by its names, which is left to Python. torch.Size has none.
static bool is_sequence(PyObject* value) {
  return PyTuple_CheckExact(value) || PyList_CheckExact(value) ||
         (PyTuple_Check(value) && !PyObject_HasAttrString(value, "_fields"));
}

static bool pack_struct(const Parameter* parameter, PyObject* value, Packed* packed, char* out) {
  const Form form = parameter->form;
  if (form == kLeaf) return pack_bytes(parameter, value, out);
  if (PyDict_CheckExact(value)) {
    packed->origin.has_fields = true;
    return form != kItems && form < kComplex64 && pack_fields(parameter, value, packed, out);
  }
  if (form == kAccessor && (is_wrapped(value) || type_of(value) & (kTorch | kCupy))) {
    return pack_tensor(parameter, value, packed, out);
  }
  if (form >= kComplex64 && (PyComplex_CheckExact(value) || PyFloat_CheckExact(value) || PyLong_CheckExact(value))) {
    return pack_complex(parameter, value, out);
  }
  if (kItems <= form && form <= kWrapper && is_sequence(value)) {
    packed->origin.has_fields = true;
    return pack_items(parameter, value, packed, out);
  }
  return pack_bytes(parameter, value, out);
}

static bool pack_value(const Parameter* parameter, PyObject* value, Packed* packed, char* out) {
  return parameter->kind == kPointer ? pack_pointer(parameter, value, packed, out)
         : parameter->kind == kBytes ? pack_struct(parameter, value, packed, out)
                                     : pack_number(parameter, value, out);
}

// Whatever this returns, `release` must follow.
bool pack(const Loaded* loaded, PyObject* const* arguments, Py_ssize_t count, Packed* packed) {
  packed->origin = (Origin){.loaded = loaded, .data = packed->data};
  packed->written_count = 0;
  if (count != loaded->count) return false;
  for (Py_ssize_t i = 0; i < count; i++) {
    const Parameter* parameter = loaded->parameters + i;
    char* out = packed->data + parameter->offset;
    if (parameter->form != kLeaf) memset(out, 0, parameter->size);  // for its padding, and the fields that are left out
    if (!pack_value(parameter, arguments[i], packed, out)) return false;
  }
  return true;
}

void release(Packed* packed) {
  for (int i = 0; i < packed->written_count; i++) Py_DECREF(packed->written[i]);
}
