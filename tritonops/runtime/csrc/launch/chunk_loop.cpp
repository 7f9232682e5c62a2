#include "chunk_loop.h"

#include "kernels.h"

namespace tritonops {

namespace {

Tensor tensor_field(py::handle object, const char* name) {
  return unwrapped(object.attr(name));
}

py::list wrapped_each(const Tensors& tensors) {
  py::list objects;
  for (const Tensor& tensor : tensors) {
    objects.append(wrapped(tensor));
  }
  return objects;
}

// For a block whose ATen calls have no history, are not cast, and are not recorded.
struct PlainCalls {
  c10::AutoGradMode no_gradients{false};
  c10::impl::ExcludeDispatchKeyGuard excluded{c10::autocast_dispatch_keyset | c10::DispatchKeySet(RECORDER)};
};

// A `RegionOp`. The loop runs without the GIL, and takes it only where the op has no plan.
struct ChunkOp {
  explicit ChunkOp(py::handle op)
      : python(op),
        forward_kernels(field<std::shared_ptr<Kernels>>(op, "forward_kernels")),
        backward_kernels(field<std::shared_ptr<Kernels>>(op, "backward_kernels")) {}

  // Its results, and then what it keeps for backward.
  Tensors forward(const Values& values, c10::ArrayRef<Layout> results) const {
    Values given = values;
    for (const Layout& result : results) {
      given.push_back(value_of(result));
    }
    if (std::optional<Tensors> made = forward_kernels->run(given)) {
      return std::move(*made);
    }
    py::gil_scoped_acquire gil;
    Tensors made = unwrapped_each(python.attr("region").attr("run")(to_python(values)));
    for (Tensor& result : made) {
      result = result.clone();  // It may be a view of the logits, which the next chunk overwrites.
    }
    return made;
  }

  py::handle python;
  std::shared_ptr<Kernels> forward_kernels;
  std::shared_ptr<Kernels> backward_kernels;
};

// As `ChunkGroup` in Python.
struct ChunkGroup {
  // A number, unless `tensor` is an index among the loop's tensors.
  struct Argument {
    int64_t tensor = -1;
    bool has_rows = false;
    Number number{};
  };

  explicit ChunkGroup(py::handle group)
      : op(group.attr("op")),
        length(field<int64_t>(group, "length")),
        repeats(field<int64_t>(group, "repeats")) {
    for (py::handle given : group.attr("arguments")) {
      if (PyTuple_Check(given.ptr())) {
        arguments.push_back({field<int64_t>(given, "in_tensors"), field<bool>(given, "has_rows")});
      } else {
        arguments.push_back({.number = read_number(given)});
      }
    }
    for (py::handle spec : group.attr("results")) {
      results.push_back(read_layout(spec));
    }
  }

  ChunkOp op;
  int64_t length;
  int64_t repeats;
  std::vector<Argument> arguments;
  std::vector<Layout> results;
};

// Consecutive classes, which one matmul takes.
struct ClassRange {
  Tensor of(const Tensor& tensor, int64_t dim) const {
    return tensor.size(dim) == count ? tensor : tensor.narrow(dim, first, count);
  }

  int64_t first;
  int64_t count;
};

// cuBLAS takes its fast kernels only for a multiple of 8 classes, even if the rows are padded. So the
// last few have a matmul of their own. It comes first, so the large one adds to it and is rounded once.
c10::SmallVector<ClassRange, 2> aligned_ranges(int64_t classes) {
  int64_t aligned = classes / 8 * 8;
  if (aligned == 0 || aligned == classes) {
    return {{.first = 0, .count = classes}};
  }
  return {{.first = aligned, .count = classes - aligned}, {.first = 0, .count = aligned}};
}

// As `LogitsBuffer` in Python.
struct LogitsBuffer {
  explicit LogitsBuffer(py::handle buffer)
      : weight(tensor_field(buffer, "weight")),
        bias(tensor_field(buffer, "bias")),
        logits(tensor_field(buffer, "logits")) {}

  void fill(const Tensor& rows, const Tensor& input) const {
    for (const ClassRange& range : aligned_ranges(weight.size(0))) {
      Tensor columns = range.of(rows, 1);
      if (bias.defined()) {
        at::addmm_out(columns, range.of(bias, 0), input, range.of(weight, 0).t());
      } else {
        at::mm_out(columns, input, range.of(weight, 0).t());
      }
    }
  }

  // Fills `rows` with the input's gradient, given that of the logits.
  void fill_input_gradient(Tensor& rows, const Tensor& grad) const {
    int64_t beta = 0;
    for (const ClassRange& range : aligned_ranges(weight.size(0))) {
      rows.addmm_(range.of(grad, 1), range.of(weight, 0), beta);
      beta = 1;
    }
  }

  Tensor weight;
  Tensor bias;
  Tensor logits;
};

// As `ProjectionLoop` in Python.
struct ProjectionLoop {
  explicit ProjectionLoop(py::handle given)
      : buffer(given.attr("buffer")),
        input(tensor_field(given, "input")),
        input_gradient(tensor_field(given, "input_gradient")),
        weight_sums(unwrapped_each(given.attr("weight_sums"))) {
    py::object op = given.attr("column_sums");
    if (!op.is_none()) {
      column_sums.emplace(op);
      bias_index = field<int64_t>(given, "bias_index");
    }
  }

  LogitsBuffer buffer;
  Tensor input;
  Tensor input_gradient;  // undefined if it is not wanted
  Tensors weight_sums;    // of consecutive classes
  std::optional<ChunkOp> column_sums;
  int64_t bias_index = 0;

  // Of the present chunk.
  Tensor chunk_input;
  Tensor logits;
  // PyTorch has accepted a 16-bit matmul of this group's shape with a float32 output.
  bool supports_float32_output = false;
};

// As `WantedGradients` in Python.
struct WantedGradients {
  explicit WantedGradients(py::handle wanted)
      : positions(field<std::vector<int64_t>>(wanted, "positions")),
        result_count(field<int64_t>(wanted, "result_count")),
        options(field<std::vector<int64_t>>(wanted, "options")),
        options_with_results(field<std::vector<int64_t>>(wanted, "options_with_results")) {}

  std::vector<int64_t> positions;
  int64_t result_count;
  std::vector<int64_t> options;
  std::vector<int64_t> options_with_results;
};

class ChunkLoop {
 public:
  explicit ChunkLoop(py::handle loop)
      : tensors_(unwrapped_each(loop.attr("tensors"))),
        result_grads_(unwrapped_each(loop.attr("grads"))),
        is_backward_(!loop.attr("kept").is_none()),
        has_first_logits_(field<bool>(loop, "has_first_logits")),
        wanted_(loop.attr("wanted")),
        add_matmul_(loop.attr("add_matmul")),
        sums_(tensors_.size()),
        result_gradients_(wanted_.result_count) {
    for (py::handle projection : loop.attr("projections")) {
      projections_.emplace_back(projection);
    }
    for (py::handle group : loop.attr("groups")) {
      groups_.emplace_back(group);
    }
    if (is_backward_) {
      for (py::handle kept : loop.attr("kept")) {
        kept_.push_back(unwrapped_each(kept));
      }
    } else {
      results_.resize(groups_[0].results.size());
    }
  }

  py::object run() {
    Tensors joined;
    {
      ReleasedGil released(true);
      PlainCalls plain_calls;
      for (const ChunkGroup& group : groups_) {
        run_group(group);
      }
      for (const Tensors& parts : results_) {
        joined.push_back(at::cat(at::TensorList(parts)));
      }
    }
    py::list kept;
    for (const Tensors& of_chunk : kept_) {
      kept.append(wrapped_each(of_chunk));
    }
    py::list fields;
    fields.append(wrapped_each(joined));
    fields.append(kept);
    fields.append(wrapped_each(sums_));
    fields.append(wrapped_each(result_gradients_));
    return fields;
  }

 private:
  Tensor rows_of(const Tensor& tensor) const {
    if (!tensor.defined() || tensor.size(0) == length_) {
      return tensor;
    }
    return tensor.slice(0, first_row_, first_row_ + length_);
  }

  void run_group(const ChunkGroup& group) {
    length_ = group.length;
    for (ProjectionLoop& projection : projections_) {
      projection.logits = projection.buffer.logits.slice(0, 0, length_);
      projection.supports_float32_output = false;
    }
    for (int64_t n = 0; n < group.repeats; n++) {
      run_chunk(group);
      first_row_ += length_;
      chunk_number_++;
    }
  }

  void run_chunk(const ChunkGroup& group) {
    Values values;
    for (ProjectionLoop& projection : projections_) {
      projection.chunk_input = rows_of(projection.input).to(projection.logits.scalar_type());
      if (chunk_number_ > 0 || !has_first_logits_) {
        projection.buffer.fill(projection.logits, projection.chunk_input);
      }
      values.push_back(value_of(projection.logits));
    }
    Tensors pieces;
    pieces.reserve(group.arguments.size() + result_grads_.size());  // The values point into it.
    for (const ChunkGroup::Argument& argument : group.arguments) {
      if (argument.tensor < 0) {
        values.push_back(value_of(argument.number));
        continue;
      }
      const Tensor& whole = tensors_[argument.tensor];
      values.push_back(value_of(pieces.emplace_back(argument.has_rows ? rows_of(whole) : whole)));
    }

    // Backward takes the values, the results' gradients, None for each result, and what forward kept.
    Values given = values;
    for (const Tensor& grad : result_grads_) {
      given.push_back(value_of(pieces.emplace_back(rows_of(grad))));
    }
    given.append(result_grads_.size(), value_of(Tensor()));
    if (!is_backward_) {
      if (run_as_one_kernel(group, given)) {
        return;
      }
      add_results(group.op.forward(values, group.results));
    }
    if (!result_grads_.empty()) {
      run_backward(group, given);
    }
  }

  // One kernel may give the gradients and the results, and so read the logits once.
  bool run_as_one_kernel(const ChunkGroup& group, Values& given) {
    if (wanted_.options_with_results.empty()) {
      return false;
    }
    std::optional<Tensors> made = group.op.backward_kernels->run(given, wanted_.options_with_results);
    if (!made) {
      return false;
    }
    add_gradients(group, *made);
    add_results(c10::ArrayRef<Tensor>(*made).slice(wanted_.positions.size()));
    return true;
  }

  void run_backward(const ChunkGroup& group, Values& given) {
    for (const Tensor& kept : kept_[chunk_number_]) {
      given.push_back(value_of(kept));
    }
    std::optional<Tensors> found = group.op.backward_kernels->run(given, wanted_.options);
    if (!found) {
      py::gil_scoped_acquire gil;
      py::object gradients = group.op.python.attr("gradients");
      found = unwrapped_each(gradients(to_python(given), to_python(wanted_.positions), py::tuple()));
    }
    add_gradients(group, *found);
  }

  // `made` has the results, and then what the kernels keep.
  void add_results(c10::ArrayRef<Tensor> made) {
    for (size_t n = 0; n < results_.size(); n++) {
      results_[n].push_back(made[n]);
    }
    kept_.emplace_back(made.begin() + results_.size(), made.end());
  }

  // `grads` begins with one for each wanted position.
  void add_gradients(const ChunkGroup& group, const Tensors& grads) {
    size_t first_result = wanted_.positions.size() - result_gradients_.size();
    for (size_t n = 0; n < wanted_.positions.size(); n++) {
      const Tensor& grad = grads[n];
      int64_t position = wanted_.positions[n];
      if (n >= first_result) {
        store_rows(result_gradients_[n - first_result], grad);
      } else if (position < std::ssize(projections_)) {
        ProjectionLoop& projection = projections_[position];
        add_to_projection(projection, grad.defined() ? grad : at::zeros_like(projection.logits));
      } else {
        const ChunkGroup::Argument& argument = group.arguments[position - projections_.size()];
        if (argument.has_rows) {
          store_rows(sums_[argument.tensor], grad);
        } else {
          add_to_sum(sums_[argument.tensor], grad);
        }
      }
    }
  }

  void store_rows(Tensor& whole, const Tensor& rows) const {
    if (!rows.defined()) {
      return;
    }
    if (!whole.defined()) {
      c10::DimVector shape(rows.sizes());
      shape[0] = projections_[0].input.size(0);
      whole = rows.new_zeros(shape);  // Another group's op may give no gradient.
    }
    rows_of(whole).copy_(rows);
  }

  static void add_to_sum(Tensor& total, const Tensor& term) {
    if (!term.defined()) {
      return;
    }
    if (total.defined()) {
      total = total.to(c10::promoteTypes(total.scalar_type(), at::kFloat)) + term;
    } else {
      total = term.clone();
    }
  }

  void add_to_projection(ProjectionLoop& projection, const Tensor& grad) {
    if (projection.input_gradient.defined()) {
      Tensor rows = rows_of(projection.input_gradient);
      projection.buffer.fill_input_gradient(rows, grad);
    }
    add_to_weight_sums(projection, grad);
    if (projection.column_sums) {
      add_to_sum(sums_[projection.bias_index], projection.column_sums->forward({value_of(grad)}, {})[0]);
    }
  }

  void add_to_weight_sums(ProjectionLoop& projection, const Tensor& grad) {
    int64_t first_class = 0;
    bool took_one_call = true;
    for (const Tensor& total : projection.weight_sums) {
      Tensor columns = grad.t().narrow(0, first_class, total.size(0));
      first_class += total.size(0);
      for (const ClassRange& range : aligned_ranges(total.size(0))) {
        took_one_call &= add_to_weight_sum(projection, range.of(total, 0), range.of(columns, 0));
      }
    }
    projection.supports_float32_output = took_one_call;
  }

  // Some GPUs refuse a 16-bit matmul with a float32 output. So a group's first chunk goes through
  // Python's `add_matmul`, which has a fallback. If it needed none, later chunks call `addmm` here.
  // Gives false if it took that fallback.
  bool add_to_weight_sum(const ProjectionLoop& projection, Tensor total, const Tensor& columns) {
    int64_t beta = chunk_number_ > 0 ? 1 : 0;
    if (total.scalar_type() == columns.scalar_type()) {
      total.addmm_(columns, projection.chunk_input, beta);
      return true;
    }
    if (projection.supports_float32_output) {
      at::addmm_out(total, total, columns, projection.chunk_input, total.scalar_type(), beta, 1);
      return true;
    }
    py::gil_scoped_acquire gil;
    py::object answer =
        add_matmul_(wrapped(total), wrapped(columns), wrapped(projection.chunk_input), py::int_(beta));
    return answer.ptr() == Py_True;
  }

  Tensors tensors_;
  Tensors result_grads_;
  bool is_backward_;
  bool has_first_logits_;
  WantedGradients wanted_;
  py::object add_matmul_;
  std::vector<ProjectionLoop> projections_;
  std::vector<ChunkGroup> groups_;

  std::vector<Tensors> results_;  // for each result, its chunks
  std::vector<Tensors> kept_;     // for each chunk
  Tensors sums_;                  // for each tensor
  Tensors result_gradients_;

  // The present chunk.
  size_t chunk_number_ = 0;
  int64_t first_row_ = 0;
  int64_t length_ = 0;
};

}  // namespace

py::object run_chunk_loop(py::handle loop) {
  return ChunkLoop(loop).run();
}

void compute_logits(py::handle buffer, py::handle input) {
  LogitsBuffer own(buffer);
  Tensor rows = unwrapped(input);
  ReleasedGil released(true);
  PlainCalls plain_calls;
  own.fill(own.logits, rows.to(own.logits.scalar_type()));
}

}  // namespace tritonops
