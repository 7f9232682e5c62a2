#include "offload.h"

#include "graph.h"

namespace tritonops {

namespace {

// The storages that the last step offloaded, whose next transfer starts early. An entry is used once, so
// a loop that stops holding its logits costs one transfer too many. Both maps outlive Python.
auto& lately_offloaded = *new std::unordered_map<c10::StorageImpl*, WeakStorage>;
auto& transfer_streams = *new std::unordered_map<c10::Device, c10::Stream>;

c10::Stream transfer_stream(c10::Device device) {
  auto found = transfer_streams.find(device);
  if (found != transfer_streams.end()) {
    return found->second;
  }
  c10::Stream stream = c10::impl::getDeviceGuardImpl(device.type())->getStreamFromGlobalPool(device);
  transfer_streams.emplace(device, stream);
  return stream;
}

void for_each_input(Graph& graph, c10::function_ref<void(Operand&)> visit) {
  for (const auto& call : graph.calls) {
    for (const OperandPointer& input : call->inputs) {
      visit(*input);
    }
  }
}

bool can_offload(const Graph& graph, const Operand& input) {
  bool is_alias = input.dependency && input.dependency->kind == DependencyKind::COPY_ON_WRITE;
  if (!is_alias || graph.is_running || input.tensor.is_cpu() || input.tensor.nbytes() <= SMALL_BYTES) {
    return false;
  }
  // A transfer that is captured would not be made now, and would be made again at each replay.
  return !is_capturing(graph.stream) && !is_capturing(current_stream(input.tensor.device()));
}

// All the logits that were made since a weight's last write share one copy of it. False if none has one.
bool share_host_copy(Operand& input) {
  for (const ReadDependency* dependency : dependencies_on(storage_of(input.tensor))) {
    const Operand* other = dependency->operand;
    if (other && other->host_copy.tensor.defined() && have_same_elements(other->tensor, input.tensor)) {
      input.host_copy.tensor = other->host_copy.tensor;
      return true;
    }
  }
  return false;
}

void copy_to_host(const Graph& graph, Operand& input) {
  if (input.host_copy.tensor.defined() || share_host_copy(input)) {
    return;
  }
  c10::Stream stream = transfer_stream(input.tensor.device());
  wait_for(stream, graph.stream);
  c10::StreamGuard on_stream(stream);
  input.host_copy.tensor = copy_of(input.tensor, at::kCPU);
  keep_memory_for(storage_of(input.tensor), stream);
}

void free_device_copy(Operand& input) {
  input.host_copy.is_offloaded = true;
  input.dependency.reset();
  input.tensor = Tensor();
}

}  // namespace

void offload_readers_of(c10::StorageImpl* storage) {
  c10::SmallVector<std::pair<GraphPointer, Operand*>, 2> readers;
  for (const ReadDependency* dependency : dependencies_on(storage)) {
    GraphPointer graph = merged_graph(dependency->late_reader);
    if (graph && can_offload(*graph, *dependency->operand)) {
      copy_to_host(*graph, *dependency->operand);
      readers.emplace_back(std::move(graph), dependency->operand);
    }
  }
  if (readers.empty()) {
    return;
  }
  std::erase_if(lately_offloaded, [](const auto& entry) { return entry.second.expired(); });
  lately_offloaded.emplace(storage, WeakStorage(new_reference_to(storage)));

  // The write must come after the transfer. Nothing waits for those of the other inputs, below.
  wait_for(current_stream(storage->device()), transfer_stream(storage->device()));
  for (const auto& [graph, input] : readers) {
    free_device_copy(*input);
  }
  for (const auto& reader : readers) {
    Graph& graph = *reader.first;
    for_each_input(graph, [&](Operand& input) {
      if (can_offload(graph, input) && owner_count(storage_of(input.tensor)) == 1) {
        copy_to_host(graph, input);
        free_device_copy(input);
      }
    });
  }
}

void copy_to_host_ahead(Graph& graph) {
  for_each_input(graph, [&](Operand& input) {
    if (!can_offload(graph, input) || share_host_copy(input)) {
      return;
    }
    if (lately_offloaded.erase(storage_of(input.tensor)) > 0) {
      copy_to_host(graph, input);
    }
  });
}

void load_offloaded_inputs(Graph& graph) {
  for_each_input(graph, [&](Operand& input) {
    if (input.host_copy.is_offloaded && !input.tensor.defined()) {
      wait_for(graph.stream, transfer_stream(graph.stream.device()));
      input.tensor = copy_of(input.host_copy.tensor, graph.stream.device());
    }
  });
}

void free_offloaded_inputs(Graph& graph) {
  for_each_input(graph, [](Operand& input) {
    if (input.host_copy.is_offloaded) {
      input.tensor = Tensor();
    }
  });
}

}  // namespace tritonops
