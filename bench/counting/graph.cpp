// A Python module that reads and changes MLX's lazy graph, which MLX's own Python API keeps hidden.

#include <Python.h>

#include <cstring>

#include "mlx/fast_primitives.h"
#include "mlx/primitives.h"

namespace mx = mlx::core;

namespace {

// Takes the place of a primitive that MLX has only on a GPU. It is never evaluated.
class Placeholder : public mx::Primitive {
 public:
  explicit Placeholder(const char* name) : Primitive(mx::default_stream(mx::Device::cpu)), name_(name) {}
  void eval_cpu(const std::vector<mx::array>&, std::vector<mx::array>&) override { refuse(); }
  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override { refuse(); }
  std::vector<mx::Shape> output_shapes(const std::vector<mx::array>& inputs) override { return {inputs[0].shape()}; }
  const char* name() const override { return name_.c_str(); }

 private:
  void refuse() { throw std::runtime_error("An array was read in a way that the simulated GPU does not intercept."); }
  std::string name_;
};

// MLX's Python arrays are nanobind objects. In those, the offset of the C++ object follows Python's own header.
mx::array& unwrap(PyObject* object) {
  char* begin = reinterpret_cast<char*>(object);
  int32_t offset;
  std::memcpy(&offset, begin + sizeof(PyObject), sizeof offset);
  return *reinterpret_cast<mx::array*>(begin + offset);
}

// Returns a list of new Python arrays that refer to `arrays`. They start as copies of `example`, any Python array.
PyObject* wrap(const std::vector<mx::array>& arrays, PyObject* example) {
  PyObject* list = PyList_New(arrays.size());
  for (size_t i = 0; i < arrays.size(); i++) {
    PyObject* object = PyObject_CallMethod(example, "__copy__", nullptr);
    unwrap(object).overwrite_descriptor(arrays[i]);
    PyList_SET_ITEM(list, i, object);
  }
  return list;
}

std::vector<mx::array> unwrap_list(PyObject* list) {
  std::vector<mx::array> arrays;
  for (Py_ssize_t i = 0; i < PyList_Size(list); i++) arrays.push_back(unwrap(PyList_GetItem(list, i)));
  return arrays;
}

PyObject* identity(PyObject*, PyObject* array) { return PyLong_FromSize_t(unwrap(array).id()); }

PyObject* is_lazy(PyObject*, PyObject* array) {
  return PyBool_FromLong(unwrap(array).status() == mx::array::Status::unscheduled);
}

PyObject* producer(PyObject*, PyObject* object) {
  mx::array& array = unwrap(object);
  return Py_BuildValue("sNN", array.primitive().name(), wrap(array.inputs(), object), wrap(array.outputs(), object));
}

PyObject* custom_kernel(PyObject*, PyObject* array) {
  auto state = static_cast<mx::fast::CustomKernel&>(unwrap(array).primitive()).state();
  auto [grid_x, grid_y, grid_z] = std::get<3>(state);
  auto [group_x, group_y, group_z] = std::get<4>(state);
  bool copies_inputs = std::get<6>(state);
  bool fills_outputs = std::get<7>(state).has_value();
  return Py_BuildValue("ss(iii)(iii)ii", std::get<0>(state).c_str(), std::get<1>(state).c_str(), grid_x, grid_y, grid_z,
                       group_x, group_y, group_z, copies_inputs, fills_outputs);
}

PyObject* layout(PyObject*, PyObject* object) {
  mx::array& array = unwrap(object);
  PyObject* strides = PyTuple_New(array.ndim());
  for (size_t axis = 0; axis < array.ndim(); axis++)
    PyTuple_SET_ITEM(strides, axis, PyLong_FromLong(array.strides()[axis]));
  auto flags = array.flags();
  return Py_BuildValue("Niin", strides, int(flags.row_contiguous), int(flags.contiguous), array.buffer().ptr());
}

PyObject* set_outputs(PyObject*, PyObject* arguments) {
  std::vector<mx::array> outputs = unwrap_list(PyTuple_GetItem(arguments, 0));
  std::vector<mx::array> values = unwrap_list(PyTuple_GetItem(arguments, 1));
  for (size_t i = 0; i < outputs.size(); i++) {
    outputs[i].copy_shared_buffer(values[i]);
    outputs[i].set_status(mx::array::Status::available);
  }
  outputs[0].detach();
  Py_RETURN_NONE;
}

PyObject* placeholder(PyObject*, PyObject* arguments) {
  auto primitive = std::make_shared<Placeholder>(PyUnicode_AsUTF8(PyTuple_GetItem(arguments, 0)));
  PyObject* inputs = PyTuple_GetItem(arguments, 1);
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (const mx::array& like : unwrap_list(PyTuple_GetItem(arguments, 2))) {
    shapes.push_back(like.shape());
    dtypes.push_back(like.dtype());
  }
  return wrap(mx::array::make_arrays(shapes, dtypes, primitive, unwrap_list(inputs)), PyList_GetItem(inputs, 0));
}

PyMethodDef methods[] = {
    {"identity", identity, METH_O, "Return a number that all Python objects for one array share while it lives."},
    {"is_lazy", is_lazy, METH_O, "Return whether an array has yet to be evaluated."},
    {"producer", producer, METH_O, "Return the name, the inputs and the outputs of a lazy array's primitive."},
    {"custom_kernel", custom_kernel, METH_O, "Return the fields of `Launch` for the lazy output of a custom kernel."},
    {"layout", layout, METH_O, "Return the fields of `Layout` for an evaluated array."},
    {"set_outputs", set_outputs, METH_VARARGS, "Evaluate the list of a primitive's outputs to a list of given values."},
    {"placeholder", placeholder, METH_VARARGS, "Add a primitive: a name, its inputs, and arrays like its outputs."},
    {},
};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_graph", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__graph() { return PyModule_Create(&module); }
