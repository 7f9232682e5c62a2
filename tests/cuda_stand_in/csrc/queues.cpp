// The order in which queued work runs. Within what events allow, the seed decides.
#include <algorithm>
#include <cstdlib>
#include <random>
#include <utility>
#include <vector>

#include "stand_in.h"

namespace stand_in {
namespace {

// About as many as CUDA holds before a launch blocks.
constexpr size_t MOST_PENDING = 1024;

unsigned seed_from_environment() {
  const char* text = getenv("CUDA_STAND_IN_SEED");
  return text ? strtoul(text, nullptr, 10) : 0;
}

unsigned seed = seed_from_environment();

// Bit 0 reverses the order, so seeds 0 and 1 put any two streams both ways round.
bool is_reversed() { return seed & 1; }

// Bit 1 lets the streams run, in that order, all that they have queued until the wait is over.
// A stream that nobody waits for can then overtake one that somebody does.
bool may_run_ahead() { return seed & 2; }

// The other bits shuffle the streams.
unsigned rank_of(int stream) {
  if (seed < 4) {
    return stream;
  }
  std::seed_seq hash{seed / 4, unsigned(stream)};
  unsigned rank;
  hash.generate(&rank, &rank + 1);
  return rank;
}

std::vector<int> in_seeded_order(const Clock& clock) {
  std::vector<int> streams;
  for (auto [stream, count] : clock) {
    streams.push_back(stream);
  }
  std::ranges::stable_sort(streams, {}, rank_of);
  if (is_reversed()) {
    std::ranges::reverse(streams);
  }
  return streams;
}

}  // namespace

void merge(Clock& into, const Clock& other) {
  for (auto [stream, count] : other) {
    into[stream] = std::max(into[stream], count);
  }
}

void Queues::push(int stream, Clock& clock, Work work) {
  Queue& queue = queues_[stream];
  queue.pending.push_back({clock, std::move(work)});
  clock[stream] = queue.finished + queue.pending.size();
}

void Queues::make_room(int stream) {
  Queue& queue = queues_[stream];
  if (queue.pending.size() >= MOST_PENDING) {
    advance(stream, queue.finished + 1);
  }
}

// Each stream in turn runs as far as it must, and takes from the others only what it waits for.
// So the first runs as early as it can, and the last as late.
void Queues::run_until(const Clock& goal) {
  Clock limits = may_run_ahead() ? end() : goal;
  for (int stream : in_seeded_order(limits)) {
    if (has_reached(goal)) {
      return;
    }
    advance(stream, limits[stream]);
  }
}

void Queues::advance(int stream, size_t count) {
  Queue& queue = queues_[stream];
  while (queue.finished < count) {
    Task& task = queue.pending.front();
    for (int other : in_seeded_order(task.after)) {
      advance(other, task.after[other]);
    }
    cudaError_t error = task.work();
    if (!fault_) {
      fault_ = error;
    }
    queue.pending.pop_front();
    queue.finished++;
  }
}

bool Queues::has_reached(const Clock& goal) {
  for (auto [stream, count] : goal) {
    if (queues_[stream].finished < count) {
      return false;
    }
  }
  return true;
}

Clock Queues::end() const {
  Clock clock;
  for (const auto& [stream, queue] : queues_) {
    clock[stream] = queue.finished + queue.pending.size();
  }
  return clock;
}

cudaError_t Queues::take_fault() { return std::exchange(fault_, cudaSuccess); }

// Returns the seed that it replaces.
extern "C" unsigned exchange_seed(unsigned new_seed) {
  std::lock_guard guard(mutex);
  return std::exchange(seed, new_seed);
}

}  // namespace stand_in
