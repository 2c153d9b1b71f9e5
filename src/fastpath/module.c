// The module jitcache._fastpath.
#include "fastpath.h"

static PyMethodDef functions[] = {
    {"start_session", start_session, METH_VARARGS},
    {"has_session", has_session, METH_NOARGS},
    {"end_session", end_session, METH_NOARGS},
    {"register_torch", register_torch, METH_VARARGS},
    {"register_tracers", register_tracers, METH_VARARGS},
    {"register_cupy", register_cupy, METH_VARARGS},
    {"register_value", register_value, METH_VARARGS},
    {"register_tensor_map", register_tensor_map, METH_VARARGS},
    {NULL},
};

static bool add_type(PyObject* module, PyType_Spec* spec) {
  PyObject* type = PyType_FromSpec(spec);
  const bool added = type && PyModule_AddType(module, (PyTypeObject*)type) == 0;
  Py_XDECREF(type);
  return added;
}

PyMODINIT_FUNC PyInit__fastpath(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "jitcache._fastpath", NULL, -1, functions};
  PyObject* module = PyModule_Create(&definition);
  if (module && values_init() && add_type(module, &kernel_spec) && add_type(module, &plans_spec) &&
      !PyModule_AddIntConstant(module, "VERSION", kVersion) &&
      !PyModule_AddIntConstant(module, "MAX_ARGUMENTS", kMaxArguments) &&
      !PyModule_AddIntConstant(module, "MAX_BYTES", kMaxBytes)) {
    return module;
  }
  Py_XDECREF(module);
  return NULL;
}
