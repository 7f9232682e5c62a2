// The launches for one graph of the IR, at any sizes. See dispatch/sized.py.
#pragma once
#include "native_plan.h"
#include "sizes.h"

namespace tritonops {

class Kernels {
 public:
  // `op` is a `SizedOp`.
  explicit Kernels(py::handle op);

  // What the plan returns, or nothing if there is no plan. `options` are passed to the planner.
  std::optional<Tensors> run(Values& values, c10::IntArrayRef options = {});

  // The same for Python, whose values are tensors, `TensorSpec`s, numbers and None.
  py::object run_for_python(const py::tuple& given, const std::vector<int64_t>& options);

 private:
  // As `SizedPlan` in Python.
  struct PlanForManySizes {
    explicit PlanForManySizes(py::handle answer);

    bool is_refused;
    std::shared_ptr<NativePlan> native_plan;  // null if only Python can launch it
  };

  struct PlanForOneSize {
    PlanForOneSize(const std::shared_ptr<const PlanForManySizes>& general, const Integers& outputs);

    bool is_refused;
    mutable std::optional<NativePlan> native_plan;
  };

  PythonRef op_;
  SizedCache<PlanForManySizes, PlanForOneSize> plans_;
};

}  // namespace tritonops
