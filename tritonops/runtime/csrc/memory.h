// Being told when someone wants memory that a deferred call is yet to write, or to read.
#pragma once
#include "graph.h"

namespace {

constexpr size_t SMALL_BYTES = 1 << 16;  // which cost less to copy than a kernel does to cut

struct Promise {
  GraphPointer graph;
  Operand* operand;
};
// Under the lock. They outlive Python, whose last tensors may be in them.
auto& promises = *new PooledMap<const c10::TensorImpl*, Promise>;
auto& claims = *new PooledMap<c10::StorageImpl*, c10::SmallVector<Claim*, 2>>;

std::atomic<size_t> claimed_count;  // to be read without the lock

void on_write(c10::StorageImpl* storage);

// In such a block, all that will be written is known and has been seen to. Kernels often ask for a
// mutable pointer only to read.
class Trusted {
  static inline thread_local std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> disarmed;
  static inline thread_local bool has_disarmed;  // which is quicker to ask
  bool before;

 public:
  static inline thread_local bool is_on;
  explicit Trusted(bool value = true) : before(std::exchange(is_on, value)) {}
  ~Trusted();
  static void arm_later(c10::StorageImpl* storage) {
    has_disarmed = true;
    disarmed.emplace_back(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
  }
};

void set_armed(c10::StorageImpl* storage, bool is_armed) {
#if HAS_MATERIALIZER
  storage->clear_materializer();
  if (is_armed)  // it fires once
    storage->set_materializer([](auto* own) { Trusted::is_on ? Trusted::arm_later(own) : on_write(own); });
#endif
}

Trusted::~Trusted() {
  is_on = before;
  if (!std::exchange(has_disarmed, false)) return;
  Locked locked;
  for (auto& storage : std::exchange(disarmed, {}))
    if (claims.count(storage._unsafe_get_target())) set_armed(storage._unsafe_get_target(), true);
}

c10::StorageImpl* storage_of(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// A tensor's class while a deferred call gives it or reads it. Every way to a data pointer leads
// through these functions. It adds no field, so a plain tensor can turn into one and back.
struct Watched final : c10::TensorImpl {
  using TensorImpl::TensorImpl;

  static void* table_of(const c10::TensorImpl* impl) { return *reinterpret_cast<void* const*>(impl); }
  template <class Impl> static void* table() {
    static void* own =
        table_of(c10::make_intrusive<Impl>(c10::DispatchKeySet(), caffe2::TypeMeta(), std::nullopt).get());
    return own;
  }
  static bool is(const Tensor& tensor) { return table_of(tensor.unsafeGetTensorImpl()) == table<Watched>(); }
  static void set(const c10::TensorImpl* impl, bool is_watched) {
    void *from = is_watched ? table<TensorImpl>() : table<Watched>(),
         *to = is_watched ? table<Watched>() : table<TensorImpl>();
    if (table_of(impl) == from) std::memcpy((void*)impl, &to, sizeof to);
  }
  static Watched& of(const Tensor& tensor) { return *static_cast<Watched*>(tensor.unsafeGetTensorImpl()); }

  void settle() const;
  bool has_storage() const override { return settle(), bool(storage_); }
  const c10::Storage& storage() const override {
    settle();
    TORCH_CHECK(storage_ || !key_set_.has(RECORDER),
                "tritonops: a tensor's memory was asked for during the launch that computes it");
    return storage_;
  }
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& impl) override {
    settle(), TensorImpl::shallow_copy_from(impl);
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    return settle(), TensorImpl::shallow_copy_and_detach(version, may_change);
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return settle(), TensorImpl::shallow_copy_and_detach(std::move(version), may_change);
  }
  void release_resources() override {
    if (key_set_.has(RECORDER)) {
      Locked locked;
      auto dropped = promises.extract(this);  // and its graph only after that
    }
    TensorImpl::release_resources();
  }

  // With the key, its calls reach the recorder from any thread and any place.
  void set_pending(bool is_pending) {
    key_set_ = is_pending ? key_set_.add(RECORDER) : key_set_.remove(RECORDER);
  }
  void set_keys(c10::DispatchKeySet keys) { key_set_ = keys; }
  void set_memory(c10::Storage storage, int64_t offset) {
    storage_ = std::move(storage), storage_offset_ = offset;
  }
};
static_assert(sizeof(Watched) == sizeof(c10::TensorImpl));

Promise* promise_of(const Tensor& tensor) {
  if (!tensor.key_set().has(RECORDER)) return nullptr;
  auto found = promises.find(tensor.unsafeGetTensorImpl());
  return found == promises.end() ? nullptr : &found->second;
}

void fulfil(const c10::TensorImpl* impl, const c10::OperatorHandle* reader = nullptr) {
  if (auto found = promises.find(impl); found != promises.end()) run(found->second.graph, {impl, reader});
}

// Another tensor on the same memory, with no history. Versions are counted together.
Tensor alias_of(const Tensor& x, bool shares_version) {
  c10::InferenceMode normal(false);
  auto keys = c10::DispatchKeySet(c10::computeDispatchKey({}, {}, x.device()));
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(x.unsafeGetTensorImpl()->unsafe_storage()), keys, x.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  if (shares_version && !x.is_inference())
    alias.unsafeGetTensorImpl()->set_version_counter(x.unsafeGetTensorImpl()->version_counter());
  return alias;
}

Tensor with_edge(const Tensor& tensor, const Edge& edge) {
  if (autograd::impl::gradient_edge(tensor) == edge) return tensor;
  Tensor alias = alias_of(tensor);
  if (edge.is_valid()) autograd::impl::set_gradient_edge(alias, edge);
  return alias;
}

// With the same strides, even those that broadcast.
Tensor copy_of(const Tensor& x) {
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  c10::InferenceMode normal(false);
  Trusted reading;
  int64_t span = at::detail::computeStorageNbytes(x.sizes(), x.strides(), 1);
  Tensor flat = alias_of(x, false);
  flat.unsafeGetTensorImpl()->set_sizes_contiguous(span);
  Tensor copy = flat.clone();
  copy.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides());
  return copy;
}

// An interest in a storage's present contents: a graph's that will read it, or an alias's.
class Claim : public Pooled<Claim> {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;

 public:
  std::weak_ptr<Graph> reader, lingerer;
  Operand* operand = nullptr;
  WeakTensor borrower;
  int64_t version = 0;
  bool is_passive = false;  // it only says that the alias is ours

  explicit Claim(const Tensor& x)
      : storage(x.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl()),
        borrower(x.getIntrusivePtr()) {
    Locked locked;
    claims[storage._unsafe_get_target()].push_back(this);
    set_armed(storage._unsafe_get_target(), true);
    claimed_count.store(claims.size(), std::memory_order_relaxed);
  }
  ~Claim() { withdraw(); }

  void withdraw() {
    Locked locked;
    auto found = claims.find(storage._unsafe_get_target());
    if (found == claims.end()) return;
    auto& all = found->second;
    all.erase(std::remove(all.begin(), all.end(), this), all.end());
    if (all.empty()) set_armed(found->first, false), claims.erase(found);
    claimed_count.store(claims.size(), std::memory_order_relaxed);
  }

  // The borrower moves to a copy, where no write reaches it. Those of the same elements share the `last`.
  void repay(std::pair<Tensor, Tensor>& last) {
    if (Tensor alias(borrower.lock()); alias.defined()) {
      auto& [source, copy] = last;
      bool is_same = source.defined() && source.dtype() == alias.dtype() && source.sizes() == alias.sizes() &&
                     source.strides() == alias.strides() && source.storage_offset() == alias.storage_offset();
      if (!is_same) last = {alias_of(alias), copy_of(alias)};
      alias.unsafeGetTensorImpl()->set_storage_keep_dtype(copy.storage());
      alias.unsafeGetTensorImpl()->set_storage_offset(0);
      alias.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(version));
    }
    withdraw();
  }
};

c10::SmallVector<Claim*, 2> claims_on(c10::StorageImpl* storage) {
  auto found = claims.find(storage);
  return found == claims.end() ? c10::SmallVector<Claim*, 2>() : found->second;
}

void run_readers(c10::StorageImpl* storage) {
  c10::SmallVector<GraphPointer, 2> readers;
  for (Claim* claim : claims_on(storage)) readers.push_back(whole(claim->reader.lock()));
  for (auto& graph : readers)
    if (graph && !graph->is_running) run(graph);
}

void on_write(c10::StorageImpl* storage) {
  Locked locked;
  run_readers(storage);
  // What lingers is to hold no more than eager would.
  c10::SmallVector<GraphPointer, 2> lingerers;
  for (Claim* claim : claims_on(storage)) lingerers.push_back(whole(claim->lingerer.lock()));
  for (auto& graph : lingerers) {
    if (graph && graph->has_news) run(graph);
    if (graph && graph->is_cheaper_to_run && storage->nbytes() > SMALL_BYTES) run(graph, EVERYTHING);
  }
  std::pair<Tensor, Tensor> last;
  for (Claim* claim : claims_on(storage))
    if (!claim->operand && !claim->is_passive) claim->repay(last);
}

void before_write(const Tensor& tensor) {
  if (claimed_count.load(std::memory_order_relaxed)) on_write(storage_of(tensor));
}

void Watched::settle() const {
  if (Trusted::is_on && !key_set_.has(RECORDER)) return;
  Locked locked;
  fulfil(this);
  auto* own = storage_.unsafeGetStorageImpl();
  if (!Trusted::is_on) HAS_MATERIALIZER ? run_readers(own) : on_write(own);
  if (!promises.count(this) && !claims.count(own)) set(this, false);
}

// Of tensors, that is. Python's object for a storage lasts as long as the storage.
int64_t owner_count(const Tensor& x) {
  return x.unsafeGetTensorImpl()->unsafe_storage().use_count() -
         bool(storage_of(x)->pyobj_slot()->load_pyobj());
}

const at::TensorBase& base_of(const Tensor& x) { return x.is_view() ? x._base() : x; }

// Not if it has another's materializer, as a copy-on-write storage does.
bool can_be_claimed(const Tensor& x) {
#if HAS_MATERIALIZER
  if (storage_of(x)->has_materializer()) return claims.count(storage_of(x));
#endif
  return true;
}

// Others may write such memory with no word to PyTorch, as to a NumPy array.
bool is_foreign(const Tensor& x) { return !storage_of(x)->resizable() || !can_be_claimed(x); }

// Or free it, as FSDP does through another tensor on a parameter's storage.
bool is_shared_parameter(const Tensor& x) {
  PyObject* object = base_of(x).unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (!object || Py_TYPE(object) == (PyTypeObject*)THPVariableClass || owner_count(x) == 1) return false;
  int64_t loans = 0;
  for (Claim* claim : claims_on(storage_of(x))) loans += !claim->operand && !claim->borrower.expired();
  return owner_count(x) - loans > 1 + x.is_view();
}

// What the tensor holds now, for as long as the claim lasts. It is copied only if it must be.
std::pair<Tensor, std::unique_ptr<Claim>> borrowed(const Tensor& x) {
  if (is_foreign(x) || is_shared_parameter(x)) return {copy_of(x), nullptr};
  Tensor alias = alias_of(x);
  auto claim = std::make_unique<Claim>(alias);
  claim->version = alias._version();
  // With no materializer, any request for a leaf's memory is taken for a write.
  if (!HAS_MATERIALIZER && base_of(x).is_leaf()) Watched::set(base_of(x).unsafeGetTensorImpl(), true);
  return {alias, std::move(claim)};
}

}  // namespace
