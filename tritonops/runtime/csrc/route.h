// A plan, as plan.py has it, and its replay.
#pragma once
#include "guards.h"

namespace {

// Of cuLaunchKernel and hipModuleLaunchKernel, and of the two vendors' StreamIsCapturing.
using LaunchKernel = int (*)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                             void*, void**, void**);
using IsCapturing = int (*)(void*, int*);

std::atomic<int64_t> launch_count;
std::atomic<bool> has_hook_function;
std::atomic<PyObject*> hook_lists[2];  // only their lengths are read, which needs no GIL

void before_write(const Tensor& tensor);
Tensor alias_of(const Tensor& x, bool shares_version = true);

struct Extra {
  char kind;
  int value;
  Number number;
  std::vector<int64_t> shape, strides;
  at::ScalarType dtype;
};
struct Hazard {
  int written, other;
  int64_t nearest, farthest;
  bool may_coincide;
};
struct Access {
  int value;
  int64_t begin, end;
  bool is_written;
  int member, walk;
};
struct Parameter {
  char kind;
  int value;
  int64_t bits;
};  // see `encode`
struct Result {
  char kind;
  int value;
  std::vector<Result> items;
};
struct Strided {
  int value;
  int64_t start;
  std::vector<int64_t> shape, strides;
};

struct Launch {
  void* function;
  int64_t programs;
  unsigned threads, shared;
  std::vector<Parameter> parameters, cells;  // the latter of a list's table
  std::vector<int64_t> constants;            // the parameters that follow those
  std::string fixed;
  struct Table {
    std::vector<int64_t> cells;
    void* stream;
    Tensor tensor;
  };
  std::shared_ptr<Table> last;
  std::string matmul;                        // PyTorch's, if this is no kernel
  std::vector<Strided> matrices;             // its operands, and then its result
  std::vector<std::vector<int64_t>> window;  // of a convolution
};

struct OtherKernels {
  std::optional<c10::SafeKernelFunction> atens;  // or none, to go on down the dispatcher
  c10::SafeKernelFunction python;
};

struct Route {
  bool is_refusal = false, substitutes = false, shows_memory = false;
  std::atomic<int64_t>* counter = nullptr;
  std::vector<int> sources;               // of the plan's values, unless they are the call's
  std::shared_ptr<OtherKernels> kernels;  // of an ATen call

  c10::Device device = c10::kCPU;
  c10::DispatchKeySet backend;
  LaunchKernel launch_kernel = nullptr;
  IsCapturing is_capturing = nullptr;
  std::vector<Extra> extras;
  std::vector<int> written;
  bool is_repeatable = false;  // it writes only what it allocates
  std::vector<Hazard> hazards;
  std::vector<Access> accesses;
  std::vector<Launch> launches;
  Result result;
  std::vector<int64_t> checked;  // the accesses' addresses, when they last lay apart

  bool has_gradient = false, fills_grads = false;
};

thread_local bool is_uploading;

int64_t address_of(const Value& value) { return intptr_t(value.tensor->const_data_ptr()); }

int64_t encode(const Parameter& parameter, const Values& values) {
  auto& value = values[parameter.value];
  if (parameter.kind == 'p') return address_of(value) + parameter.bits;
  if (parameter.kind == 'q') return value.number.integer;
  double part = parameter.bits ? value.number.imag : value.number.real;
  return parameter.kind == 'd' ? c10::bit_cast<int64_t>(part) : c10::bit_cast<int32_t>(float(part));
}

bool lie_apart(Route& route, const Values& values) {
  for (auto& hazard : route.hazards) {
    int64_t distance = address_of(values[hazard.other]) - address_of(values[hazard.written]);
    if (hazard.nearest < distance && distance < hazard.farthest && (distance || !hazard.may_coincide))
      return false;
  }
  if (route.accesses.empty()) return true;
  std::vector<int64_t> addresses;
  for (auto& access : route.accesses) addresses.push_back(address_of(values[access.value]));
  if (std::lock_guard held(tables_lock); addresses == route.checked) return true;
  auto extents = route.accesses;
  for (size_t n = 0; n < extents.size(); n++)
    extents[n].begin += addresses[n], extents[n].end += addresses[n];
  std::sort(extents.begin(), extents.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  const Access* farthest[2] = {};  // that are read and that are written, so far
  for (size_t first = 0, n = 0; n < extents.size(); first = n) {
    Access whole = extents[first];  // what one member reads and writes alike is one access
    for (n++; n < extents.size() && extents[n].begin == whole.begin && extents[n].member == whole.member &&
              extents[n].walk == whole.walk && !(whole.is_written && extents[n].is_written);
         n++)
      whole.is_written |= extents[n].is_written;
    for (bool is_written : {false, true})
      if (auto* other = farthest[is_written];
          other && other->end > whole.begin && (is_written || whole.is_written))
        return false;
    if (auto*& own = farthest[whole.is_written]; !own || own->end < whole.end) own = &extents[first];
  }
  std::lock_guard held(tables_lock);
  return route.checked.swap(addresses), true;
}

Tensor table_of(const Route& route, Launch& launch, const Values& values, void* stream) {
  auto table = std::make_shared<Launch::Table>(Launch::Table{{}, stream});
  for (auto& cell : launch.cells) table->cells.push_back(encode(cell, values));
  auto last = (std::lock_guard(tables_lock), launch.last);
  if (last && last->stream == stream && last->cells == table->cells) return last->tensor;
  auto options = at::TensorOptions(at::kLong).pinned_memory(!route.device.is_cpu());
  Tensor host = at::empty(table->cells.size() + launch.fixed.size() / 8, options);
  auto* end = std::copy(table->cells.begin(), table->cells.end(), host.mutable_data_ptr<int64_t>());
  launch.fixed.copy((char*)end, launch.fixed.size());
  is_uploading = true;
  auto reset = c10::make_scope_exit([] { is_uploading = false; });
  Tensor tensor = table->tensor = host.to(route.device, at::kLong, /*non_blocking=*/true);
  return (std::lock_guard(tables_lock), launch.last.swap(table), tensor);
}

bool is_profiled() {
  for (auto& hooks : hook_lists)
    if (PyObject* list = hooks; list && Py_SIZE(list)) return true;
  return has_hook_function;
}

// A gradient's call takes the layout that it is to give from the tensor in its result's place.
Tensor convolved(const Launch& launch, c10::ArrayRef<Tensor> x) {
  auto &stride = launch.window[0], &padding = launch.window[1], &dilation = launch.window[2];
  auto& extra = launch.window[4];
  int64_t is_transposed = launch.window[3][0], groups = launch.window[5][0];
  if (launch.matmul == "convolution")
    return at::convolution(x[0], x[1], x.size() > 3 ? x[2] : Tensor(), stride, padding, dilation,
                           is_transposed, extra, groups);
  bool is_input = launch.matmul == "convolution_input";
  auto [input, weight, _] =
      at::convolution_backward(x[0], x[1 + is_input], x[2 - is_input], std::nullopt, stride, padding,
                               dilation, is_transposed, extra, groups, {is_input, !is_input, false});
  return is_input ? input : weight;
}

// PyTorch has no convolution that writes to given memory, so the new tensor takes the memory that it made.
void take_memory(const Tensor& whole, const Tensor& part, const Tensor& made) {
  bool is_alike =
      !part.storage_offset() && !made.storage_offset() && made.storage().nbytes() == whole.storage().nbytes();
  for (int dim = 0; dim < made.dim(); dim++)
    is_alike &= made.size(dim) == 1 || made.stride(dim) == part.stride(dim);
  if (is_alike) whole.unsafeGetTensorImpl()->set_storage_keep_dtype(made.storage());
  else part.copy_(made);
}

void multiply(const Launch& launch, const Values& values) {
  c10::SmallVector<Tensor, 4> x;
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  for (auto& [value, start, shape, strides] : launch.matrices) {
    const Tensor& whole = *values[value].tensor;
    x.push_back(alias_of(whole, false));
    x.back().unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, whole.storage_offset() + start);
  }
  if (!launch.window.empty())
    take_memory(*values[launch.matrices.back().value].tensor, x.back(), convolved(launch, x));
  else if (launch.matmul == "addmm") at::addmm_out(x[3], x[0], x[1], x[2]);
  else if (launch.matmul == "mm") at::mm_out(x[2], x[0], x[1]);
  else at::bmm_out(x[2], x[0], x[1]);
}

// False if nothing was launched, and Python must take the call. `made` keeps the new tensors.
bool replay(Route& route, Values& values, c10::SmallVector<Tensor, 4>& made, bool has_gil) {
  if (is_profiled() || !lie_apart(route, values)) return false;
  c10::OptionalDeviceGuard on_device;
  void* stream = nullptr;
  if (!route.device.is_cpu()) {
    on_device.reset_device(route.device);
    stream = c10::impl::getDeviceGuardImpl(route.device.type())->getStream(route.device).native_handle();
    int status = 0;  // Python keeps a captured table alive
    if (route.is_capturing && (route.is_capturing(stream, &status) || status)) return false;
  }
  for (int n : route.written) before_write(*values[n].tensor);
  made.reserve(route.extras.size());
  for (auto& extra : route.extras) {
    if (extra.kind == 'a') {
      made.push_back(at::_ops::empty_strided::redispatch(
          route.backend, c10::fromIntArrayRefUnchecked(extra.shape),
          c10::fromIntArrayRefUnchecked(extra.strides), extra.dtype, {}, route.device, {}));
      values.push_back({&made.back()});
    } else if (extra.kind == 'i') {
      values.push_back({nullptr, Guards::number_of(extra.shape[0])});
    } else {
      Value source = extra.kind == 'n' ? values[extra.value] : Value{nullptr, extra.number};
      values.push_back(
          {nullptr, source.tensor ? Guards::number_of(Guards::item_of(*source.tensor)) : source.number});
    }
  }
  for (auto& launch : route.launches) {
    if (!launch.function) {
      PyThreadState* thread = has_gil ? PyEval_SaveThread() : nullptr;
      auto restore = c10::make_scope_exit([&] { thread ? PyEval_RestoreThread(thread) : void(); });
      multiply(launch, values);
      continue;
    }
    c10::SmallVector<int64_t, 32> arguments;
    c10::SmallVector<void*, 32> pointers, memory;
    Tensor table = launch.cells.empty() ? Tensor() : table_of(route, launch, values, stream);
    if (table.defined()) arguments.push_back(intptr_t(table.const_data_ptr()));
    for (auto& parameter : launch.parameters) arguments.push_back(encode(parameter, values));
    for (auto& argument : arguments) pointers.push_back(&argument);
    for (auto& constant : launch.constants) pointers.push_back(&constant);
    if (route.shows_memory) {  // to a simulator, which checks each access
      auto show = [&](const Tensor* tensor) {
        if (tensor && tensor->defined() && tensor->storage().data())
          memory.append({(void*)tensor->storage().data(), (void*)tensor->storage().nbytes()});
      };
      for (auto& value : values) show(value.tensor);
      show(&table), memory.push_back(nullptr);
    }
    PyThreadState* thread = has_gil ? PyEval_SaveThread() : nullptr;  // a full queue makes it wait
    int error =
        route.launch_kernel(launch.function, launch.programs, 1, 1, launch.threads, 1, 1, launch.shared,
                            stream, pointers.data(), memory.empty() ? nullptr : memory.data());
    if (thread) PyEval_RestoreThread(thread);
    // Such as on a thread with no context yet. Triton's launcher mends that, or names the cause.
    if (error && (route.is_repeatable || &launch == &route.launches[0])) return false;
    TORCH_CHECK(!error, "tritonops: a kernel launch failed with error ", error);
    launch_count++;
  }
  for (int n : route.written) values[n].tensor->unsafeGetTensorImpl()->bump_version();
  return true;
}

Number number_from(py::handle object) {
  Guards guards;
  return guards.add(object.ptr(), true) ? guards.values[0].number : Number{};
}

Result result_from(py::handle object) {
  if (object.is_none()) return {'n'};
  if (PyLong_Check(object.ptr())) return {'v', object.cast<int>()};
  Result result{PyTuple_Check(object.ptr()) ? 't' : 'l'};
  for (auto item : object) result.items.push_back(result_from(item));
  return result;
}

using Sizes = std::vector<int64_t>;

std::vector<Parameter> parameters_from(py::handle rows) {
  std::vector<Parameter> parameters;
  for (auto x : rows)
    parameters.push_back({"pqfd"[field<int>(x, "kind")], field<int>(x, "value"),
                          field<int64_t>(x, "shift") + field<bool>(x, "is_imaginary")});
  return parameters;
}

Strided strided_from(py::handle x) {
  return {field<int>(x, "value"), field<int64_t>(x, "start"), field<Sizes>(x, "shape"),
          field<Sizes>(x, "strides")};
}

Launch launch_from(py::handle x) {
  if (py::hasattr(x, "function"))
    return {(void*)field<intptr_t>(x, "function"), field<int64_t>(x, "programs"),
            field<unsigned>(x, "threads"),         field<unsigned>(x, "shared_bytes"),
            parameters_from(x.attr("parameters")), parameters_from(x.attr("table_cells")),
            field<Sizes>(x, "constants"),          field<std::string>(x, "table_tail")};
  const char* names[] = {"mm", "bmm", "addmm", "convolution", "convolution_input", "convolution_weight"};
  Launch launch{};
  launch.matmul = names[field<int>(x, "kind")];
  for (auto operand : x.attr("operands")) launch.matrices.push_back(strided_from(operand));
  launch.matrices.push_back(strided_from(x.attr("out")));
  if (py::object own = x.attr("window"); !own.is_none())
    launch.window = {field<Sizes>(own, "stride"),         field<Sizes>(own, "padding"),
                     field<Sizes>(own, "dilation"),       {field<bool>(own, "is_transposed")},
                     field<Sizes>(own, "output_padding"), {field<int64_t>(own, "groups")}};
  return launch;
}

// From a `NativePlan` or a `NativeRefusal`. See native/plans.py.
std::shared_ptr<Route> route_from(py::handle given) {
  auto route = std::make_shared<Route>();
  route->counter = (std::atomic<int64_t>*)field<intptr_t>(given, "counter");
  route->is_refusal = py::hasattr(given, "substitutes");
  if (route->is_refusal) {
    route->substitutes = field<bool>(given, "substitutes");
    return route;
  }
  route->sources = field<std::vector<int>>(given, "sources");
  route->device = field<c10::Device>(given, "device");
  route->backend = c10::DispatchKeySet(c10::computeDispatchKey({}, {}, route->device));
  py::object driver = given.attr("driver");
  route->launch_kernel = (LaunchKernel)field<intptr_t>(driver, "launch_kernel");
  route->is_capturing = (IsCapturing)field<intptr_t>(driver, "is_capturing");
  route->shows_memory = field<bool>(driver, "shows_memory");
  for (auto x : given.attr("extras")) {
    auto& extra = route->extras.emplace_back(Extra{"aifn"[field<int>(x, "kind")]});
    if (extra.kind == 'n') extra.value = field<int>(x, "value");
    if (extra.kind == 'i') extra.shape = {field<int64_t>(x, "size")};
    if (extra.kind == 'f') extra.number = number_from(x.attr("number"));
    if (extra.kind != 'a') continue;
    extra.dtype = field<at::ScalarType>(x, "dtype");
    extra.shape = field<Sizes>(x, "shape");
    extra.strides = field<Sizes>(x, "strides");
  }
  route->written = field<std::vector<int>>(given, "written");
  for (auto x : given.attr("hazards"))
    route->hazards.push_back({field<int>(x, "written"), field<int>(x, "other"), field<int64_t>(x, "nearest"),
                              field<int64_t>(x, "farthest"), field<bool>(x, "may_coincide")});
  for (auto x : given.attr("accesses"))
    route->accesses.push_back({field<int>(x, "value"), field<int64_t>(x, "begin"), field<int64_t>(x, "end"),
                               field<bool>(x, "is_written"), field<int>(x, "member"), field<int>(x, "walk")});
  for (auto x : given.attr("launches")) route->launches.push_back(launch_from(x));
  route->result = result_from(given.attr("result"));
  route->is_repeatable = field<bool>(given, "is_repeatable");
  route->has_gradient = field<bool>(given, "has_gradient");
  route->fills_grads = field<bool>(given, "fills_grads");
  return route;
}

}  // namespace
