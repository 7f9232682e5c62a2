// Invariant: whoever reads a lazy result, or writes or frees an input of one, finds that it has run.
//
// We see a read because the tensor is watched, and a write because its storage has a write hook. See
// base/pytorch_internals.h for both. capture/safety/intercepts.py reports what gets past them. Memory
// whose writes we cannot see is *foreign*: it is copied, or read at once.
//
// A function that is marked "under the lock" needs its caller to have a `RecorderLock`.
#pragma once
#include "../base/pool.h"
#include "../base/pytorch_internals.h"

namespace tritonops {

struct Graph;
struct Operand;
using GraphPointer = std::shared_ptr<Graph>;

// Copying this much costs less than cutting a kernel in two does.
inline constexpr size_t SMALL_BYTES = 1 << 16;

// ---- Lazy tensors

// What we know of a tensor that the user has been given, and whose call has not run.
struct LazyTensor {
  // The graph that has its call now, which is another if two have been merged since.
  const GraphPointer& graph() const;

  GraphPointer recorded_in;
  Operand* operand = nullptr;
};

// These four are under the lock. `find_lazy` gives null for a tensor that is not lazy.
LazyTensor* find_lazy(const Tensor& tensor);
void mark_lazy(const Tensor& tensor, const GraphPointer& graph, Operand& operand);
void mark_materialised(const Tensor& tensor);

// Runs the tensor's graph, if it is lazy. `reader` is the op that wants it, if it is an op.
void materialise(const c10::TensorImpl* tensor, const c10::OperatorHandle* reader = nullptr);

// ---- Read dependencies

enum class DependencyKind {
  GRAPH_INPUT,    // A graph is yet to read the tensor, and runs before a write.
  COPY_ON_WRITE,  // The tensor is an alias of ours, which moves to a copy before a write.
  OWN_ALIAS,      // The tensor is an alias of ours, which a write may change. It is no other owner.
};

// An interest in a storage's present contents. The storage has our write hook while it has any.
class ReadDependency : public Pooled<ReadDependency>, NonCopyable {
 public:
  // The copy that was made last, which aliases of the same elements can share.
  struct LastCopy {
    Tensor source;
    Tensor copy;
  };

  ReadDependency(DependencyKind kind, const Tensor& tensor);
  ~ReadDependency();

  // Ends the dependency. A second call does nothing.
  void withdraw();

  // For COPY_ON_WRITE: moves the alias to a copy, where no write reaches it, and then withdraws.
  void copy_before_write(LastCopy& last);

  bool is_for_alias() const { return kind != DependencyKind::GRAPH_INPUT; }
  bool is_for_live_alias() const { return is_for_alias() && !tensor.expired(); }

 private:
  void move_alias_to_copy(LastCopy& last);
  Tensor copy_on_reading_stream(const Tensor& alias) const;

  WeakStorage storage_;
  int64_t barriers_before_;

 public:
  const DependencyKind kind;
  const WeakTensor tensor;

  Operand* operand = nullptr;  // that has the tensor, if there is a `reader` or a `late_reader`

  // For GRAPH_INPUT.
  std::weak_ptr<Graph> reader;

  // For COPY_ON_WRITE.
  std::weak_ptr<Graph> late_reader;   // the graph that has outlived its scope, if the alias is for one
  int64_t version = 0;                // that the alias had, and keeps in its copy
  std::optional<c10::Stream> stream;  // that an alias on a GPU is read on
  bool in_cuda_graph = false;         // it is a CUDA graph that reads the alias
  bool is_packed = false;             // a saved-tensor hook has been handed the alias
};

using Dependencies = c10::SmallVector<ReadDependency*, 2>;

// Under the lock. It gives a copy of the list, since running a graph changes that.
Dependencies dependencies_on(c10::StorageImpl* storage);

// From now on, the graph runs before the input's memory is written or freed.
void depend_on_input(const GraphPointer& graph, Operand& input);

// Notes that only we and saved-tensor hooks hold this alias.
std::unique_ptr<ReadDependency> register_own_alias(const Tensor& alias);

// What a tensor held at one time. It stays so for as long as the dependency lasts.
struct Snapshot {
  Tensor tensor;
  std::unique_ptr<ReadDependency> dependency;  // null if the tensor is a copy already
};

// Under the lock. The memory is copied now only if we could not see a write to it.
Snapshot copy_on_write(const Tensor& tensor);

// ---- Writes

// This needs no lock, and is quick.
bool is_any_write_hook_set();

// Runs the graphs that read the tensor's storage, and copies its copy-on-write aliases.
void before_write(const Tensor& tensor);

// Under the lock. Only runs the graphs.
void run_readers(c10::StorageImpl* storage);

// Before its memory is freed or shared, or someone else takes over its write hook.
void release_storage(c10::StorageImpl* storage);

// Before another library or process gets the memory, which is foreign from then on.
void export_storage(const c10::Storage& storage);

// Acts as if there were a write to each storage on a GPU that anyone but us holds.
void before_unseen_writes();

// In its block, all that will be written is known, and `before_write` has been called for it. So a
// write hook that fires runs nothing, and is set again at the end. That matters because kernels often
// ask for a mutable pointer only to read.
class KnownWrites : NonCopyable {
 public:
  explicit KnownWrites(bool are_known = true);
  ~KnownWrites();

 private:
  bool were_known_;
};

// ---- What may be read later. All four are under the lock.

bool has_our_write_hook(c10::StorageImpl* storage);

// False if its storage has someone else's hook, as a copy-on-write storage of PyTorch's does.
bool can_hook_writes(const Tensor& tensor);

// Whether others may write its memory with no word to PyTorch.
bool is_foreign(const Tensor& tensor);

// Whether it is a parameter whose storage another tensor may free, as under FSDP.
bool is_shared_parameter(const Tensor& tensor);

// ---- Copies

// For two tensors of one storage.
bool have_same_elements(const Tensor& a, const Tensor& b);

// Under the lock. If the memory is freed, the allocator does not reuse it before this stream has read it.
void keep_memory_for(c10::StorageImpl* storage, c10::Stream stream);

// A copy with the same strides, even those that broadcast. No mode sees it being made. The host does not
// wait for a copy to another `device`, and one on the host is pinned.
Tensor copy_of(const Tensor& tensor, std::optional<c10::Device> device = std::nullopt);

}  // namespace tritonops
