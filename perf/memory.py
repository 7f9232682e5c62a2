"""Peak memory by PyTorch's own accounting, on a GPU or the CPU."""

import gc
import itertools

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(run):
    """Beyond what was allocated before."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
