// Who looks at a gradient in the running backward pass. Python cannot see what autograd.grad asks
// for. This is apart from the router, and has no pybind11, so that it builds in a few seconds.
#include <Python.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace {

using torch::autograd::Node;

bool is_observed(Node* node) {
  if (!node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty() ||
      !node->pre_hooks().empty() || !node->post_hooks().empty())
    return true;
  auto* due = torch::autograd::get_current_graph_task_exec_info();
  if (!due || due->empty()) return false;  // a plain backward() runs every node
  auto info = due->find(node);
  return info == due->end() || info->second.captures_ || !info->second.needed_;
}

// Follows a tuple of edge numbers from the running node, and checks each node on the way.
PyObject* is_path_observed(PyObject*, PyObject* edges) {
  Node* node = torch::autograd::get_current_node().get();
  if (!node) Py_RETURN_TRUE;  // a node that is called by hand
  for (Py_ssize_t n = 0; n < PyTuple_GET_SIZE(edges); n++) {
    node = node->next_edge(PyLong_AsLong(PyTuple_GET_ITEM(edges, n))).function.get();
    if (!node) break;
    if (is_observed(node)) Py_RETURN_TRUE;
  }
  Py_RETURN_FALSE;
}

PyMethodDef methods[] = {{"is_path_observed", is_path_observed, METH_O}, {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "tritonops_observers", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_tritonops_observers() { return PyModule_Create(&module); }
