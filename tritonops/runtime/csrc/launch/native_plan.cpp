#include "native_plan.h"

#include "../base/python_calls.h"

namespace tritonops {

// ---- Reading a plan from Python

namespace {

using Sizes = std::vector<int64_t>;

NativeExtra read_extra(py::handle given) {
  NativeExtra extra;
  extra.kind = field<ExtraKind>(given, "kind");
  switch (extra.kind) {
    case ExtraKind::TENSOR:
      extra.dtype = field<at::ScalarType>(given, "dtype");
      extra.shape = field<Sizes>(given, "shape");
      extra.strides = field<Sizes>(given, "strides");
      break;
    case ExtraKind::SIZE:
      extra.size = field<int64_t>(given, "size");
      break;
    case ExtraKind::CONSTANT:
      extra.number = read_number(given.attr("number"));
      break;
    case ExtraKind::SCALAR_OF:
      extra.value = field<int>(given, "value");
      break;
  }
  return extra;
}

NativeHazard read_hazard(py::handle given) {
  return {
      .written = field<int>(given, "written"),
      .other = field<int>(given, "other"),
      .nearest = field<int64_t>(given, "nearest"),
      .farthest = field<int64_t>(given, "farthest"),
      .may_coincide = field<bool>(given, "may_coincide"),
  };
}

Lifetime read_lifetime(py::handle given) {
  return {
      .value = field<int>(given, "value"),
      .first_launch = field<int>(given, "first_launch"),
      .last_launch = field<int>(given, "last_launch"),
  };
}

NativeAccess read_access(py::handle given) {
  return {
      .value = field<int>(given, "value"),
      .begin = field<int64_t>(given, "begin"),
      .end = field<int64_t>(given, "end"),
      .is_written = field<bool>(given, "is_written"),
      .member = field<int>(given, "member"),
      .walk = field<int>(given, "walk"),
  };
}

KernelParameter read_parameter(py::handle given) {
  return {
      .kind = field<ParameterKind>(given, "kind"),
      .value = field<int>(given, "value"),
      .shift = field<int64_t>(given, "shift"),
      .is_imaginary = field<bool>(given, "is_imaginary"),
  };
}

StridedView read_view(py::handle given) {
  return {
      .value = field<int>(given, "value"),
      .start = field<int64_t>(given, "start"),
      .shape = field<Sizes>(given, "shape"),
      .strides = field<Sizes>(given, "strides"),
  };
}

std::optional<Window> read_window(py::handle given) {
  if (given.is_none()) {
    return std::nullopt;
  }
  return Window{
      .stride = field<Sizes>(given, "stride"),
      .padding = field<Sizes>(given, "padding"),
      .dilation = field<Sizes>(given, "dilation"),
      .is_transposed = field<bool>(given, "is_transposed"),
      .output_padding = field<Sizes>(given, "output_padding"),
      .groups = field<int64_t>(given, "groups"),
  };
}

Launch read_launch(py::handle given) {
  if (py::hasattr(given, "function")) {
    return KernelLaunch{
        .function = address_field<void*>(given, "function"),
        .programs = field<int64_t>(given, "programs"),
        .threads = field<unsigned>(given, "threads"),
        .shared_bytes = field<unsigned>(given, "shared_bytes"),
        .parameters = list_field(given, "parameters", read_parameter),
        .constants = field<Sizes>(given, "constants"),
        .table_cells = list_field(given, "table_cells", read_parameter),
        .table_tail = field<std::string>(given, "table_tail"),
    };
  }
  return MatmulLaunch{
      .kind = field<MatmulKind>(given, "kind"),
      .operands = list_field(given, "operands", read_view),
      .out = read_view(given.attr("out")),
      .window = read_window(given.attr("window")),
  };
}

PlanResult read_result(py::handle given) {
  if (given.is_none()) {
    return {.form = ResultForm::NONE};
  }
  if (PyLong_Check(given.ptr())) {
    return {.form = ResultForm::VALUE, .value = given.cast<int>()};
  }
  PlanResult result{.form = PyTuple_Check(given.ptr()) ? ResultForm::TUPLE : ResultForm::LIST};
  for (py::handle item : given) {
    result.items.push_back(read_result(item));
  }
  return result;
}

DriverFunctions read_driver(py::handle given) {
  return {
      .launch_kernel = address_field<LaunchKernel>(given, "launch_kernel"),
      .is_capturing = address_field<StreamIsCapturing>(given, "is_capturing"),
      .shows_memory = field<bool>(given, "shows_memory"),
  };
}

}  // namespace

std::shared_ptr<NativePlan> read_native_plan(py::handle given) {
  auto plan = std::make_shared<NativePlan>();
  plan->counter = address_field<std::atomic<int64_t>*>(given, "counter");
  plan->is_refusal = py::hasattr(given, "substitutes");
  if (plan->is_refusal) {
    plan->substitutes = field<bool>(given, "substitutes");
    return plan;
  }
  plan->driver = read_driver(given.attr("driver"));
  plan->device = field<c10::Device>(given, "device");
  plan->backend = c10::DispatchKeySet(c10::computeDispatchKey({}, {}, plan->device));
  plan->extras = list_field(given, "extras", read_extra);
  plan->written = field<std::vector<int>>(given, "written");
  plan->hazards = list_field(given, "hazards", read_hazard);
  plan->accesses = list_field(given, "accesses", read_access);
  plan->launches = list_field(given, "launches", read_launch);
  plan->result = read_result(given.attr("result"));
  plan->is_repeatable = field<bool>(given, "is_repeatable");
  plan->lifetimes = list_field(given, "lifetimes", read_lifetime);
  plan->has_gradient = field<bool>(given, "has_gradient");
  plan->fills_grads = field<bool>(given, "fills_grads");
  plan->sources = field<std::vector<int>>(given, "sources");
  return plan;
}

// ---- A plan for many sizes

void fill_in_sizes(NativePlan& plan, const Integers& outputs) {
  auto fill_each = [&](Sizes& sizes) {
    for (int64_t& size : sizes) {
      size = outputs[size];
    }
  };
  auto fill_view = [&](StridedView& view) {
    view.start = outputs[view.start];
    fill_each(view.shape);
    fill_each(view.strides);
  };
  for (NativeExtra& extra : plan.extras) {
    fill_each(extra.shape);
    fill_each(extra.strides);
    if (extra.kind == ExtraKind::SIZE) {
      extra.size = outputs[extra.size];
    }
  }
  for (Launch& launch : plan.launches) {
    if (auto* kernel = std::get_if<KernelLaunch>(&launch)) {
      kernel->programs = outputs[kernel->programs];
      fill_each(kernel->constants);
    } else {
      auto& matmul = std::get<MatmulLaunch>(launch);
      std::ranges::for_each(matmul.operands, fill_view);
      fill_view(matmul.out);
    }
  }
}

// ---- Joining the plans of a list's members. runtime/tables.py describes a list's table.

namespace {

// For each value of a member's plan, its index among the values of the whole call.
using Renumbering = std::vector<int>;

PlanResult renumbered(PlanResult result, const Renumbering& indices) {
  if (result.form == ResultForm::VALUE) {
    result.value = indices[result.value];
  }
  for (PlanResult& item : result.items) {
    item = renumbered(item, indices);
  }
  return result;
}

// A list's kernel takes the number of members as its first constant.
int64_t member_count_of(const KernelLaunch& launch) {
  return launch.constants[0];
}

// One kernel's launch for all the members that use it.
class JoinedLaunch {
 public:
  explicit JoinedLaunch(const KernelLaunch& first)
      : launch_{.function = first.function,
                .threads = first.threads,
                .shared_bytes = first.shared_bytes,
                .constants = first.constants} {}

  void* function() const { return launch_.function; }

  void add_cell(const KernelParameter& cell) { launch_.table_cells.push_back(cell); }

  // Appends the rest of the member's table, behind the programs and members that are there.
  void add_tail(const KernelLaunch& member) {
    int64_t owner_words = (member.programs + 1) / 2;
    int64_t geometry_words = std::ssize(member.table_tail) / 8 - owner_words;
    int64_t row_words = geometry_words / member_count_of(member);
    const auto* geometries = reinterpret_cast<const int64_t*>(member.table_tail.data());
    for (int64_t n = 0; n < geometry_words; n++) {
      bool is_first_program = n % row_words == 0;
      geometries_.push_back(is_first_program ? geometries[n] + launch_.programs : geometries[n]);
    }
    const auto* owners = reinterpret_cast<const int32_t*>(geometries + geometry_words);
    for (int64_t program = 0; program < member.programs; program++) {
      owners_.push_back(static_cast<int32_t>(owners[program] + member_count_));
    }
    launch_.programs += member.programs;
    member_count_ += member_count_of(member);
  }

  // See `fit_to_grid` in Python.
  bool fits_grid() const { return launch_.programs * launch_.threads <= UINT32_MAX; }

  KernelLaunch finish() {
    launch_.constants[0] = member_count_;
    owners_.resize((launch_.programs + 1) / 2 * 2);  // The table is a whole number of 8-byte words.
    std::string& tail = launch_.table_tail;
    tail.assign(reinterpret_cast<const char*>(geometries_.data()), geometries_.size() * sizeof(int64_t));
    tail.append(reinterpret_cast<const char*>(owners_.data()), owners_.size() * sizeof(int32_t));
    return std::move(launch_);
  }

 private:
  KernelLaunch launch_;
  int64_t member_count_ = 0;
  std::vector<int64_t> geometries_;  // a row for each member, which begins with its first program
  std::vector<int32_t> owners_;      // for each program, its member
};

class JoinedPlan {
 public:
  explicit JoinedPlan(size_t value_count) : first_extra_(static_cast<int>(value_count)) {
    plan_->result.form = ResultForm::LIST;
  }

  // False if the member cannot go with the others.
  bool add(const NativePlan& member, Renumbering indices) {
    int number = member_count_++;
    if (member.is_refusal || (number > 0 && member.device != plan_->device)) {
      return false;
    }
    plan_->driver = member.driver;
    plan_->device = member.device;
    plan_->backend = member.backend;
    // An op that gives no list gives one vector, in which its members' parts lie end to end.
    bool is_part = member.result.form == ResultForm::VALUE;
    int64_t part_offset = 0;
    if (is_part && number > 0) {
      NativeExtra& vector = plan_->extras[0];
      if (vector.dtype != member.extras[0].dtype) {
        return false;
      }
      part_offset = vector.shape[0] * static_cast<int64_t>(c10::elementSize(vector.dtype));
      vector.shape[0] += member.extras[0].shape[0];
      indices.push_back(first_extra_);
    } else {
      add_extras(member, indices);
    }
    add_accesses(member, indices, number);
    for (const Launch& launch : member.launches) {
      add_launch(std::get<KernelLaunch>(launch), indices, part_offset);
    }
    if (is_part) {
      plan_->result = renumbered(member.result, indices);
    } else {
      plan_->result.items.push_back(renumbered(member.result.items[0], indices));
    }
    return true;
  }

  std::shared_ptr<NativePlan> finish() {
    for (JoinedLaunch& launch : launches_) {
      if (!launch.fits_grid()) {
        return nullptr;
      }
      plan_->launches.emplace_back(launch.finish());
    }
    return plan_;
  }

 private:
  void add_extras(const NativePlan& member, Renumbering& indices) {
    for (NativeExtra extra : member.extras) {
      if (extra.kind == ExtraKind::SCALAR_OF) {
        extra.value = indices[extra.value];
      }
      indices.push_back(first_extra_ + static_cast<int>(plan_->extras.size()));
      plan_->extras.push_back(std::move(extra));
    }
  }

  void add_accesses(const NativePlan& member, const Renumbering& indices, int number) {
    for (int value : member.written) {
      plan_->written.push_back(indices[value]);
    }
    for (NativeAccess access : member.accesses) {
      access.value = indices[access.value];
      access.member = number;
      plan_->accesses.push_back(access);
    }
  }

  // `part_offset` is in bytes, and applies to the first tensor that the member allocates.
  void add_launch(const KernelLaunch& member, const Renumbering& indices, int64_t part_offset) {
    auto found = std::ranges::find(launches_, member.function, &JoinedLaunch::function);
    JoinedLaunch& launch = found == launches_.end() ? launches_.emplace_back(member) : *found;
    for (KernelParameter cell : member.table_cells) {
      cell.value = indices[cell.value];
      if (cell.value == first_extra_) {
        cell.shift += part_offset;
      }
      launch.add_cell(cell);
    }
    launch.add_tail(member);
  }

  std::shared_ptr<NativePlan> plan_ = std::make_shared<NativePlan>();
  std::vector<JoinedLaunch> launches_;
  int first_extra_;  // the index of its value
  int member_count_ = 0;
};

bool is_list_column(PyObject* column) {
  return PyList_CheckExact(column) || PyTuple_CheckExact(column);
}

// Adds one member's values as a call on lists of one would. Gives their indices in the whole call.
Renumbering add_member(Guards& guards, PyObject* columns, const Renumbering& column_starts, int member) {
  Renumbering indices = column_starts;
  guards.begin_sequence(indices.size());
  for (size_t column = 0; column < indices.size(); column++) {
    PyObject* value = PySequence_Fast_GET_ITEM(columns, column);
    if (is_list_column(value)) {
      guards.begin_sequence(1);
      value = PySequence_Fast_GET_ITEM(value, member);
      indices[column] += member;
    }
    guards.add(value, Guards::Numbers::BY_CLASS);
  }
  return indices;
}

}  // namespace

std::shared_ptr<NativePlan> join_member_plans(Cache<NativePlan>& plans, PyObject* columns, PyObject* options,
                                              size_t value_count) {
  Renumbering column_starts;
  std::optional<Py_ssize_t> length;
  size_t total = 0;
  for (py::handle column : py::handle(columns)) {
    column_starts.push_back(static_cast<int>(total));
    if (!is_list_column(column.ptr())) {
      total++;
      continue;
    }
    if (length && *length != Py_SIZE(column.ptr())) {
      return nullptr;
    }
    length = Py_SIZE(column.ptr());
    total += *length;
  }
  if (!length || *length < 2 || total != value_count) {
    return nullptr;
  }
  JoinedPlan joined(value_count);
  const Guards thread_guards;
  for (int n = 0; n < *length; n++) {
    Guards guards = thread_guards;
    Renumbering indices = add_member(guards, columns, column_starts, n);
    guards.add(options, Guards::Numbers::BY_VALUE);
    std::shared_ptr<NativePlan> member = plans.find(guards.key);
    if (!member || member->launches.empty() || !joined.add(*member, std::move(indices))) {
      return nullptr;
    }
  }
  return joined.finish();
}

}  // namespace tritonops
