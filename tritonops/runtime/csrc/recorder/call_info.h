// What is known of an ATen call before it is made: whether to defer it, and what it gives.
//
// Python's policy analyses each call that is new to it, and we cache the answer. See
// capture/call_info.py and capture/metadata.py, which describe the fields.
#pragma once
#include "../launch/sizes.h"
#include "../launch/values.h"

namespace tritonops {

// What an op's schema says. Each thread has its own, so it needs no lock.
struct OperatorInfo {
  size_t argument_count() const { return is_variable.size(); }

  // For each argument: whether it is a scalar or a size, as opposed to a dimension or a dtype.
  std::vector<bool> is_variable;
  // For each argument: whether it is a dtype, which the dispatcher holds as an integer.
  std::vector<bool> is_dtype;
  bool writes = false;
  bool obeys_schema = false;  // it writes only what its schema says
  bool is_index = false;      // it is `x[tensor]`

  // What the policy for models has said of all the op's calls, which saves a lookup.
  bool is_never_deferred = false;
  bool always_needs_lazy_input = false;
};

// Null unless the op is ATen's or ours, since no other is ever deferred.
OperatorInfo* operator_info(const c10::OperatorHandle& op);

// All outside its arguments that a call's meaning depends on.
class CallState {
 public:
  // The thread's present state.
  CallState();

  bool has_gradients() const { return has_gradients_; }

  // Makes it the thread's state.
  void apply() const;

  void append_to(Key& key) const;
  py::tuple to_python() const;

 private:
  c10::impl::LocalDispatchKeySet keys_;
  bool has_gradients_;
  at::ScalarType cpu_autocast_dtype_;
  at::ScalarType gpu_autocast_dtype_;
  at::ScalarType default_dtype_;
};

enum class ReturnKind { NONE, TENSOR, LIST };

// One of the values that a schema returns.
struct Return {
  ReturnKind kind;
  int length;  // of a list
};

struct ResultKind {
  at::ScalarType dtype;
  c10::Device device;
  int rank;
  bool requires_grad;
};

// A call's *inputs* are the tensors among its arguments, in order.
struct OutputMetadata {
  // The input whose memory a result takes, if any does.
  std::optional<int> input_overwritten_by(size_t result) const;

  bool overwrites(size_t input) const;
  bool overwrites_any() const { return writes || !updates.empty(); }

  PythonRef python{};
  int64_t serial = 0;  // equal for equal metadata
  std::vector<ResultKind> results{};
  std::vector<Return> returns{};
  std::optional<int> returned_input{};
  bool is_view = false;                                   // of its first input
  std::optional<autograd::CreationMeta> view_creation{};  // if autograd tracks the view
  bool writes = false;                                    // its first input
  bool writes_by_index = false;                           // some of that input's elements
  std::vector<int> updates{};                             // the inputs that its last results overwrite
  bool is_random = false;                                 // then it has two more inputs, for its key
  std::vector<bool> gets_gradient{};                      // for each input
  std::vector<bool> saves_input{};                        // for backward, when PyTorch makes the call
  std::vector<bool> saves_result{};
  bool saves = false;      // any tensor at all
  bool is_head = false;    // a matmul that makes logits
  bool is_matmul = false;  // any other
  bool widens = false;     // such a matmul that may begin a stretch which runs by chunks
};

enum class Action {
  NEVER,  // In a model, PyTorch makes every call of this op.
  RUN,    // PyTorch makes this call.
  QUERY,  // The same, and it needs no tensor's memory.
  RETURN_INPUT,
  DECOMPOSE,  // The calls that it is made of are recorded.
  DEFER,
};

// What a call must read, to be worth deferring.
enum class Needs { ANYTHING, LAZY_INPUT, LAZY_LOGITS, LAZY_WIDE };

// It holds for many sizes. A *label* names a line of the report, and 0 is none.
struct CallInfo {
  explicit CallInfo(py::handle answer);

  Action action;
  int label;  // if PyTorch makes the call
  bool is_autocast;

  // The rest is only for RETURN_INPUT and DEFER.
  OutputMetadata metadata;
  Needs needs = Needs::ANYTHING;
  bool always_needs_lazy_input = false;
  int label_if_state_changed = 0;
  int label_if_recomputed = 0;
};

// A `CallInfo` at one call's sizes.
struct SizedCallInfo {
  SizedCallInfo(std::shared_ptr<const CallInfo> general, const Integers& outputs);

  std::shared_ptr<const CallInfo> info;
  int64_t serial;  // No other has the same, so it stands for the sizes of all that the call touches.
  std::vector<Layout> results;
  c10::SmallVector<int64_t, 1> view_offsets;  // in bytes, from the source's
};

// Whether autograd's own record of the tensor is one that we can carry on.
bool has_usual_history(const Tensor& tensor);

// Roughly what an op moves to read or write these values, for the report.
int64_t bytes_in(c10::ArrayRef<IValue> values);

// A call's arguments, sorted into what its `CallInfo` is specialised on and what may vary.
struct Signature {
  // False if no graph can hold the argument.
  bool add(const IValue& argument, bool is_variable);

  Key key;
  Integers sizes;  // the inputs of the size program
  c10::SmallVector<const Tensor*, 4> tensors;
  c10::SmallVector<Number, 4> scalars;

 private:
  bool add_tensor(const Tensor& tensor);
  void add_scalar(const Number& number);
};

// For the policy's `analyse`: a `TensorSpec` for each tensor, and a constant integer in a tuple of its own.
py::list arguments_to_python(const OperatorInfo& op, c10::ArrayRef<IValue> arguments);

}  // namespace tritonops
