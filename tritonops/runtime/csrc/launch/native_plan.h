// A native plan: the allocations and launches of one call, as data.
//
// native/plans.py makes them, and describes each field. A field called `value` is an index among the
// call's values, which are its arguments and then the plan's extras.
#pragma once
#include "values.h"

namespace tritonops {

// The signatures of cuLaunchKernel and hipModuleLaunchKernel, and of both vendors' StreamIsCapturing.
using LaunchKernel = int (*)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                             void* stream, void** parameters, void** extra);
using StreamIsCapturing = int (*)(void* stream, int* status);

struct DriverFunctions {
  LaunchKernel launch_kernel = nullptr;
  StreamIsCapturing is_capturing = nullptr;
  bool shows_memory = false;
};

enum class ExtraKind { TENSOR, SIZE, CONSTANT, SCALAR_OF };

struct NativeExtra {
  ExtraKind kind = ExtraKind::TENSOR;
  at::ScalarType dtype = at::ScalarType::Undefined;  // TENSOR
  std::vector<int64_t> shape;                        // TENSOR
  std::vector<int64_t> strides;                      // TENSOR
  int64_t size = 0;                                  // SIZE
  Number number;                                     // CONSTANT
  int value = 0;                                     // SCALAR_OF
};

struct NativeHazard {
  int written;
  int other;
  int64_t nearest;
  int64_t farthest;
  bool may_coincide;
};

struct Lifetime {
  int value;
  int first_launch;
  int last_launch;
};

struct NativeAccess {
  int value;
  int64_t begin;
  int64_t end;
  bool is_written;
  int member;
  int walk;
};

enum class ParameterKind { POINTER, INT64, FLOAT32, FLOAT64 };

struct KernelParameter {
  ParameterKind kind;
  int value;
  int64_t shift;
  bool is_imaginary;
};

// A list's table on the device. A later launch with equal cells, on the same stream, uses it again.
struct UploadedTable {
  std::vector<int64_t> cells;
  void* stream = nullptr;
  Tensor tensor;
};

struct KernelLaunch {
  void* function = nullptr;
  int64_t programs = 0;
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  std::vector<KernelParameter> parameters{};
  std::vector<int64_t> constants{};
  std::vector<KernelParameter> table_cells{};
  std::string table_tail{};
  std::shared_ptr<UploadedTable> last_table{};  // under `cache_lock`
};

enum class MatmulKind { MM, BMM, ADDMM, CONVOLUTION, CONVOLUTION_INPUT, CONVOLUTION_WEIGHT };

struct StridedView {
  int value;
  int64_t start;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
};

// A convolution's settings.
struct Window {
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  bool is_transposed;
  std::vector<int64_t> output_padding;
  int64_t groups;
};

struct MatmulLaunch {
  MatmulKind kind;
  std::vector<StridedView> operands;
  StridedView out;
  std::optional<Window> window;
};

using Launch = std::variant<KernelLaunch, MatmulLaunch>;

enum class ResultForm { NONE, VALUE, TUPLE, LIST };

// Which values the call returns, and how they are nested.
struct PlanResult {
  ResultForm form = ResultForm::NONE;
  int value = 0;
  std::vector<PlanResult> items{};
};

struct FallbackKernels;

// A `NativeRefusal` is read into this struct too, so that one cache holds both.
struct NativePlan {
  bool is_refusal = false;
  bool substitutes = false;

  DriverFunctions driver;
  c10::Device device = c10::kCPU;
  c10::DispatchKeySet backend;  // the device's key, on which it allocates
  std::vector<NativeExtra> extras;
  std::vector<int> written;
  std::vector<NativeHazard> hazards;
  std::vector<NativeAccess> accesses;
  std::vector<Launch> launches;
  PlanResult result;
  bool is_repeatable = false;
  std::vector<Lifetime> lifetimes;

  // The addresses of the accesses when they were last found not to overlap. Under `cache_lock`.
  std::vector<int64_t> checked_addresses;

  // For a direct call of an op.
  bool has_gradient = false;
  bool fills_grads = false;

  // For an ATen call.
  std::atomic<int64_t>* counter = nullptr;
  std::vector<int> sources;
  std::shared_ptr<FallbackKernels> fallbacks;
};

std::shared_ptr<NativePlan> read_native_plan(py::handle given);

// In a plan for many sizes, each size is an index among its size program's outputs. This replaces
// them by those outputs.
void fill_in_sizes(NativePlan& plan, const Integers& outputs);

// A plan for a call on lists, joined from the cached plans of its members as lists of one. So a list
// whose members keep changing, as the parameters that have gradients may, is not planned again.
//
// Each of `columns` is a list, or one value that stands for all members. They hold `value_count`
// values in all. Null if a member has no plan, or the plans cannot be joined.
std::shared_ptr<NativePlan> join_member_plans(Cache<NativePlan>& plans, PyObject* columns, PyObject* options,
                                              size_t value_count);

}  // namespace tritonops
