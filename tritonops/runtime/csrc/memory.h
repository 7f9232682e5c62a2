// Invariant: whoever reads a lazy result, or writes or frees an input of one, finds that it has run.
//
// Reads are seen by the tensor's class, `Watched`, and writes by a trap on its storage. intercepts.py
// reports what gets past both. Memory whose writes we cannot see is *foreign*: it is copied or read at once.
#pragma once
#include "write_trap.h"

namespace {

constexpr size_t SMALL_BYTES = 1 << 16;  // which cost less to copy than a kernel does to cut

struct Promise {
  GraphPointer graph;
  Operand* operand;
};
// Under the lock. They outlive Python, whose last tensors may be in them.
auto& promises = *new PooledMap<const c10::TensorImpl*, Promise>;
auto& claims = *new PooledMap<c10::StorageImpl*, c10::SmallVector<Claim*, 2>>;

std::atomic<size_t> trapped_count;  // to be read without the lock

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
auto& exported = *new std::unordered_map<c10::StorageImpl*, WeakStorage>;  // to another library or process

// We read a borrowed storage later than eager would have. If a barrier has passed meanwhile, its owner
// may take that read to be over, and write on another stream. Such a write must wait for this one.
struct LateRead {
  WeakStorage storage;
  c10::Stream stream;
};
auto& late_reads = *new std::unordered_map<c10::StorageImpl*, LateRead>;
std::atomic<int64_t> barrier_count;

void on_write(c10::StorageImpl* storage);

bool has_our_trap(c10::StorageImpl* storage) { return claims.count(storage) || late_reads.count(storage); }

// Sets or clears a storage's trap, after its claims or its late read have changed.
void update_trap(c10::StorageImpl* storage) {
  has_our_trap(storage) ? set_trap(storage) : clear_trap(storage);
  trapped_count.store(claims.size() + late_reads.size(), std::memory_order_relaxed);
}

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

void on_trap(c10::StorageImpl* storage) { Trusted::is_on ? Trusted::arm_later(storage) : on_write(storage); }

Trusted::~Trusted() {
  is_on = before;
  if (!std::exchange(has_disarmed, false)) return;
  Locked locked;
  for (auto& storage : std::exchange(disarmed, {})) {
    if (has_our_trap(storage._unsafe_get_target())) set_trap(storage._unsafe_get_target());
  }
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
  void release_resources() override;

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
  HiddenModes hidden_modes;
  Trusted reading;
  int64_t span = at::detail::computeStorageNbytes(x.sizes(), x.strides(), 1);
  Tensor flat = alias_of(x, false);
  flat.unsafeGetTensorImpl()->set_sizes_contiguous(span);
  Tensor copy = flat.clone();
  copy.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides());
  return copy;
}

// The tensors that share a storage. Python's object for it is left out: that lasts as long as the storage.
int64_t owner_count(c10::StorageImpl* storage) {
  return c10::raw::intrusive_ptr::use_count(storage) - bool(storage->pyobj_slot()->load_pyobj());
}
int64_t owner_count(const Tensor& x) { return owner_count(storage_of(x)); }

void forget_late_read(c10::StorageImpl* storage) {
  if (auto entry = late_reads.extract(storage)) update_trap(storage);
}

// `is_shared` says that someone else holds the storage, and so may write it.
void note_late_read(const c10::intrusive_ptr<c10::StorageImpl>& storage, c10::Stream stream, bool is_shared) {
  // Nor may the allocator hand the memory to another stream before the read.
  clear_trap(storage.get());
  c10::impl::getDeviceGuardImpl(stream.device_type())->recordDataPtrOnStream(storage->data_ptr(), stream);
  if (!is_shared) return;
  std::vector<c10::StorageImpl*> freed;
  for (auto& [address, read] : late_reads) {
    if (read.storage.expired()) freed.push_back(address);
  }
  std::ranges::for_each(freed, forget_late_read);
  late_reads.insert_or_assign(storage.get(), LateRead{WeakStorage(storage), stream});
}

// An interest in a storage's present contents: a graph's that will read it, or an alias's.
class Claim : public Pooled<Claim> {
  WeakStorage storage;

 public:
  std::weak_ptr<Graph> reader, lingerer;
  Operand* operand = nullptr;
  WeakTensor borrower;
  int64_t version = 0;
  bool is_passive = false;            // it only says that the alias is ours
  std::optional<c10::Stream> stream;  // that a borrower on a GPU is read on
  int64_t barriers_before = barrier_count;
  bool is_captured = false;  // it is a CUDA graph that reads the borrower
  bool is_packed = false;    // a saved-tensor hook has been handed the borrower

  explicit Claim(const Tensor& x)
      : storage(x.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl()),
        borrower(x.getIntrusivePtr()) {
    Locked locked;
    claims[storage._unsafe_get_target()].push_back(this);
    update_trap(storage._unsafe_get_target());
  }
  ~Claim() { withdraw(); }

  bool is_loan() const { return !operand && !is_passive; }

  void withdraw() {
    Locked locked;
    auto found = claims.find(storage._unsafe_get_target());
    if (found == claims.end() || !std::ranges::count(found->second, this)) return;
    bool is_late = stream && !is_captured && barriers_before != barrier_count;
    if (auto own = is_late ? storage.lock() : nullptr) {
      bool has_alias = borrower._unsafe_get_target()->unsafe_storage().unsafeGetStorageImpl() == own.get();
      note_late_read(own, *stream, owner_count(own.get()) > 1 + has_alias);
    }
    auto& all = found->second;
    all.erase(std::remove(all.begin(), all.end(), this), all.end());
    if (all.empty()) claims.erase(found);
    update_trap(storage._unsafe_get_target());
  }

  // The borrower moves to a copy, where no write reaches it. Those of the same elements share the `last`.
  void repay(std::pair<Tensor, Tensor>& last) {
    if (Tensor alias(borrower.lock()); alias.defined()) {
      auto& [source, copy] = last;
      bool is_same = source.defined() && source.dtype() == alias.dtype() && source.sizes() == alias.sizes() &&
                     source.strides() == alias.strides() && source.storage_offset() == alias.storage_offset();
      if (!is_same) last = {alias_of(alias), copy_on_own_stream(alias)};
      alias.unsafeGetTensorImpl()->set_storage_keep_dtype(copy.storage());
      alias.unsafeGetTensorImpl()->set_storage_offset(0);
      alias.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(version));
    }
    withdraw();
  }

 private:
  // The write that is about to be made, on the current stream, then waits for the copy.
  Tensor copy_on_own_stream(const Tensor& alias) const {
    if (!stream || is_captured) return copy_of(alias);
    c10::Stream writer = current_stream(stream->device());
    c10::StreamGuard on_own(*stream);
    Tensor copy = copy_of(alias);
    wait_for(writer, *stream);
    // An offloading hook may be reading the memory on a stream that we do not know.
    if (is_packed)
      c10::impl::getDeviceGuardImpl(stream->device_type())->synchronizeDevice(stream->device_index());
    return copy;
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
    if (claim->is_loan()) claim->repay(last);
  if (auto found = late_reads.find(storage); found != late_reads.end()) {
    c10::Stream reader = found->second.stream;
    wait_for(current_stream(reader.device()), reader);
    forget_late_read(storage);
  }
}

// Before its memory is freed or shared, or another user of the trap takes that over.
void release_storage(c10::StorageImpl* storage) {
  Locked locked;
  on_write(storage);
  for (Claim* claim : claims_on(storage)) {
    if (claim->is_passive) claim->withdraw();
  }
}

void export_storage(const c10::Storage& storage) {
  Locked locked;
  release_storage(storage.unsafeGetStorageImpl());
  std::erase_if(exported, [](auto& entry) { return entry.second.expired(); });
  exported.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
}

// As if there were a write to each storage on a GPU that anyone but us holds.
void before_unseen_writes() {
  if (!trapped_count) return;
  Locked locked;
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> written;
  for (auto& [storage, own] : claims) {
    auto is_ours = [](Claim* claim) { return !claim->operand && !claim->borrower.expired(); };
    bool is_held = owner_count(storage) > std::ranges::count_if(own, is_ours);
    bool is_captured = std::ranges::any_of(own, &Claim::is_captured);  // then a replay renews its contents
    if (is_held && !is_captured && storage->device_type() != at::kCPU) {
      written.push_back(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
    }
  }
  for (auto& storage : written) on_write(storage.get());
  while (!late_reads.empty()) on_write(late_reads.begin()->first);
}

void before_write(const Tensor& tensor) {
  if (trapped_count.load(std::memory_order_relaxed)) on_write(storage_of(tensor));
}

void Watched::settle() const {
  if (Trusted::is_on && !key_set_.has(RECORDER)) return;
  Locked locked;
  fulfil(this);
  auto* own = storage_.unsafeGetStorageImpl();
  if (!Trusted::is_on) run_readers(own);
  if (!promises.count(this) && !claims.count(own)) set(this, false);
}

void Watched::release_resources() {
  if (key_set_.has(RECORDER)) {
    Locked locked;
    auto dropped = promises.extract(this);  // and its graph only after that
  }
  if (!HAS_MATERIALIZER && storage_) {  // there a trap keeps the memory alive
    Locked locked;
    for (Claim* claim : claims_on(storage_.unsafeGetStorageImpl())) {
      if (!claim->operand && claim->borrower._unsafe_get_target() == this) claim->withdraw();
    }
  }
  TensorImpl::release_resources();
}

const at::TensorBase& base_of(const Tensor& x) { return x.is_view() ? x._base() : x; }

// Not if it has another's trap, as a copy-on-write storage does.
bool can_be_claimed(const Tensor& x) { return !has_trap(storage_of(x)) || has_our_trap(storage_of(x)); }

// Others may write such memory with no word to PyTorch: NumPy's, a file's, or that of several processes,
// which has no allocator.
bool is_foreign(const Tensor& x) {
  c10::StorageImpl* storage = storage_of(x);
  return !storage->resizable() || !storage->allocator() || !can_be_claimed(x) || exported.count(storage);
}

// Whether another tensor may free this parameter's storage, as under FSDP.
bool is_shared_parameter(const Tensor& x) {
  PyObject* object = base_of(x).unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (!object || Py_TYPE(object) == (PyTypeObject*)THPVariableClass || owner_count(x) == 1) return false;
  int64_t loans = 0;
  for (Claim* claim : claims_on(storage_of(x))) loans += !claim->operand && !claim->borrower.expired();
  return owner_count(x) - loans > 1 + x.is_view();
}

// A claim for an alias that only we and saved-tensor hooks hold.
std::unique_ptr<Claim> claim_for_alias(const Tensor& alias) {
  if (!HAS_MATERIALIZER) Watched::set(alias.unsafeGetTensorImpl(), true);
  return std::make_unique<Claim>(alias);
}

// What the tensor holds now, for as long as the claim lasts. It is copied only if it must be.
std::pair<Tensor, std::unique_ptr<Claim>> borrowed(const Tensor& x) {
  if (is_foreign(x) || is_shared_parameter(x)) return {copy_of(x), nullptr};
  Tensor alias = alias_of(x);
  auto claim = claim_for_alias(alias);
  claim->version = alias._version();
  if (!x.is_cpu()) {
    claim->stream = current_stream(x.device());
    claim->is_captured = is_capturing(*claim->stream);
  }
  return {alias, std::move(claim)};
}

}  // namespace
