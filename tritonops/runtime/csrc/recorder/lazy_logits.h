// Results that stay lazy after their scope has closed. Those are logits, or a matrix of similarities.
//
// A *head* is a matmul that makes logits. When a graph with a head runs, Python's program may leave
// out the calls that nobody has asked for. They stay in the graph, which then *outlives its scope*:
// it reads its inputs through copy-on-write aliases, takes in each later call that reads its results,
// and runs only if their memory is asked for. The calls that a failed run did not reach are kept in
// the same way. A matmul that `widens` becomes a head when a program leaves it out.
//
// All the state that this needs is private to this unit, and is under the `RecorderLock`.
#pragma once
#include "call_info.h"

namespace tritonops {

struct Graph;

// One graph's part of that state.
class LazyLogits : NonCopyable {
 public:
  // One call's part.
  class OfCall {
   public:
    // Whether a barrier has passed while the call was deferred. Other streams may then take its
    // results to be ready.
    bool has_missed_barrier() const { return has_missed_barrier_; }

   private:
    friend class LazyLogits;
    bool has_missed_barrier_ = false;
  };

  explicit LazyLogits(Graph& graph) : graph_(graph) {}

  bool has_head() const { return has_head_; }
  bool outlives_scope() const { return outlives_scope_; }

  // Whether the graph holds logits, and the scope that made them has closed.
  bool has_closed_scope() const;

  // ---- Recording

  // After a call has joined the graph.
  void note_call(const OutputMetadata& metadata, c10::ArrayRef<const Tensor*> inputs);

  // The graph has taken over the calls of `other`'s.
  void merge(LazyLogits& other);

  // From now on the graph runs only if its own memory is asked for, and a write to an input costs a
  // copy instead, which offload.h keeps off the GPU. Call it again whenever the graph has gained
  // inputs.
  void outlive_scope();

  // ---- Running

  // Gives tensors that must stay alive until the run is over.
  [[nodiscard]] Tensors begin_run();

  // Sets the bytes that are not stored while the logits stay lazy. Gives the change, for the report.
  int64_t update_bytes_unstored(int64_t bytes);

  // Whether the graph need not run before a barrier.
  bool may_miss_barrier() const { return outlives_scope_ && !has_new_calls_; }
  void note_missed_barrier();

  // Before a write has one of the graph's inputs copied. Runs the graph where that holds less memory.
  void before_input_is_copied(const c10::StorageImpl* input);

  // Runs the calls that have joined such graphs on this thread, such as a loss. One that waited for
  // good would keep its head's input alive. This function takes the lock itself.
  static void run_new_calls();

 private:
  Graph& graph_;
  bool has_head_ = false;
  bool outlives_scope_ = false;
  bool has_new_calls_ = false;           // that have joined since it last ran
  bool is_smaller_than_weight_ = false;  // so storing the logits costs less than copying the weight
  int64_t bytes_unstored_ = 0;
  Tensors hooked_logits_;  // that have hooks, and that its new calls read
};

// For `logits[mask]`, whose shape cannot be known ahead: replaces the mask on the stack by its indices.
// PyTorch too begins by listing those.
void replace_mask_by_indices(c10::Stack& stack);

}  // namespace tritonops
