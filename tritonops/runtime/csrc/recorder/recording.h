// Adds one call to a graph, and gives the caller lazy tensors for its results.
#pragma once
#include "graph.h"

namespace tritonops {

// One call on its way into a graph. It is used under the `RecorderLock`, while the arguments are still
// on the dispatcher's stack.
class Recording {
 public:
  Recording(Scope& scope, const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments)
      : scope_(scope), op_(op), arguments_(arguments) {}

  // Finds the call's info, from the cache or else from Python. False if no graph can hold its
  // arguments. All else needs this to have succeeded.
  bool look_up(const OperatorInfo& op_info);

  const CallInfo& info() const { return *sized_->info; }
  const OutputMetadata& metadata() const { return info().metadata; }
  const Tensor& input(size_t index) const { return *signature_.tensors[index]; }
  c10::Device device() const { return sized_->results[0].device; }

  // Whether one of its inputs is of that kind.
  bool has_input_for(Needs needs) const;

  // The call's results, or nothing if PyTorch must make it now.
  std::optional<Tensors> defer(Slot slot);

  // Makes a random op now, with the numbers that it would have had if it had been deferred.
  Tensors make_with_own_key(Slot slot);

 private:
  size_t input_count() const { return signature_.tensors.size(); }

  // Whether it can be deferred.
  c10::Stream choose_stream();
  void materialise_unusable_inputs(c10::Stream stream);
  bool can_read_lazily(const Tensor& tensor, const LazyTensor& lazy, c10::Stream stream) const;
  bool is_worth_deferring() const;
  bool can_read_inputs() const;
  bool can_write_wait() const;
  bool prepare_to_write_at_once();
  bool can_write_targets() const;
  bool can_overwrite(const Tensor& target) const;

  // Deferring it.
  void choose_graph(c10::Stream stream);
  void join(const GraphPointer& other);
  void add_inputs(Call& call);
  OperandPointer operand_for(const Tensor& tensor);
  void add_node(Call& call) const;
  Tensors add_results(Call& call);
  Tensor new_result(size_t index) const;
  Tensor overwrite(const Tensor& target) const;

  Scope& scope_;
  const c10::OperatorHandle& op_;
  c10::ArrayRef<IValue> arguments_;
  CallState state_;
  Signature signature_;
  GraphPointer graph_;
  bool must_run_at_once_ = false;
  std::shared_ptr<const SizedCallInfo> sized_;
};

}  // namespace tritonops
