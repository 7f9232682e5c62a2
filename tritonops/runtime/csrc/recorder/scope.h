// Turns the recorder on for a call or a block. See fusion/sites.py.
//
// A scope opens and closes in C++, so no interrupt in Python can strike between its halves.
#pragma once
#include "graph.h"

namespace tritonops {

// Whether this thread's calls are now recorded for a fused function.
bool is_in_fused_function();

// That of the innermost module or block whose forward pass this thread is recording, or else null.
SitePointer current_site();

// Each gives `function(*args, **kwargs)`, and records its calls for the site where that is possible.
py::object call_module(const SitePointer& site, PyObject* function, PyObject* args, PyObject* kwargs);
py::object call_backward(const SitePointer& site, PyObject* function, PyObject* args, PyObject* kwargs);
py::object call_function(const SitePointer& site, PyObject* function, PyObject* args, PyObject* kwargs);

// Records a fused function's calls, for Python to run in its own way: into `out=`, over lists or by
// chunks. `flatten` splits the function's result into its tensors and their structure.
//
// If the calls make one graph, none of them runs, and this gives the graph's program, its values, the
// result's structure and specs, and whether the function has kept a tensor that it computed. Otherwise
// it gives a tuple of the result alone.
py::tuple capture_function(const SitePointer& site, py::handle function, const py::tuple& args,
                           const py::dict& kwargs, const py::function& flatten, bool in_any_state);

// A scope is open on this thread for as long as this object exists. What has not run by then, as after
// an error, runs when its memory or its inputs' is wanted.
class OpenScope : NonCopyable {
 public:
  // With `in_any_state`, the caller answers for the thread's modes and hooks.
  explicit OpenScope(const SitePointer& site, bool in_any_state = false);
  ~OpenScope();

  Scope& scope() const { return *scope_; }

  // Runs all its graphs but those that outlive it.
  void run_all();

 private:
  void hide_from_profiler();

  bool was_recorder_excluded_ = c10::impl::tls_is_dispatch_key_excluded(RECORDER);
  std::optional<c10::impl::ExcludeDispatchKeyGuard> unsubstituted_;
  std::thread::id thread_ = std::this_thread::get_id();
  KnownWrites users_code_{false};  // It may write anything.
  std::shared_ptr<Scope> scope_;
  bool has_disabled_profiler_ = false;
};

// A scope as a context manager, for `fusing()`.
class Block {
 public:
  Block(SitePointer site, py::object report, bool in_any_state)
      : site_(std::move(site)), report_(std::move(report)), in_any_state_(in_any_state) {}

  // Gives the report.
  py::object enter();
  void exit(bool has_failed);

 private:
  SitePointer site_;
  py::object report_;
  bool in_any_state_;
  std::unique_ptr<OpenScope> open_;
};

}  // namespace tritonops
