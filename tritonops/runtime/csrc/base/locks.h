// The module's two locks.
#pragma once
#include "types.h"

namespace tritonops {

class SpinLock {
 public:
  void lock() {
    while (is_locked_.exchange(true, std::memory_order_acquire)) {
      std::this_thread::yield();
    }
  }

  void unlock() { is_locked_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_locked_ = false;
};

// Protects every cache. Take it for a lookup or a swap, and never wait for anything under it. That
// includes destroying an entry, which may need the GIL.
inline constinit SpinLock cache_lock;

// Lets go of the GIL for a block, if the thread has it.
class ReleasedGil : NonCopyable {
 public:
  explicit ReleasedGil(bool has_gil) : thread_(has_gil ? PyEval_SaveThread() : nullptr) {}

  // At the interpreter's exit, Python ends a thread that asks for the GIL by unwinding its stack.
  ~ReleasedGil() noexcept(false) {  // NOLINT(bugprone-unsafe-to-allow-exceptions)
    if (thread_) {
      PyEval_RestoreThread(thread_);
    }
  }

 private:
  PyThreadState* thread_;
};

// Protects all graphs, lazy tensors and read dependencies, for a block. There is one lock for all
// of them, since any thread may ask for any tensor. A thread may take it again while it has it.
class RecorderLock : NonCopyable {
 public:
  RecorderLock() {
    if (depth_++ > 0) {
      return;
    }
    locked_ = mutex_;
    if (!locked_->try_lock()) {
      // The thread that has the lock may need the GIL before it can finish.
      ReleasedGil released(Py_IsInitialized() && PyGILState_Check());
      locked_->lock();
    }
  }

  ~RecorderLock() {
    depth_--;
    if (locked_) {
      locked_->unlock();
    }
  }

  static bool is_owned_by_this_thread() { return depth_ > 0; }

  // In the child, the old mutex may belong to a thread that no longer exists.
  static void renew_after_fork() { mutex_ = new std::mutex; }

 private:
  static inline std::mutex* mutex_ = new std::mutex;
  static inline constinit thread_local int depth_ = 0;
  std::mutex* locked_ = nullptr;  // unless an outer block has it
};

}  // namespace tritonops
