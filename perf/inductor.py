"""Run torch.compile's own Triton kernels on the simulator, with its choices for an H100.

Its autotuner takes the configuration with the fewest memory requests and sectors. These are private
names of torch 2.14, and patching them holds for the whole process.
"""

import ctypes
from unittest import mock

import torch
from torch._inductor import config, graph, ir, scheduler, utils
from torch._inductor.fx_passes import post_grad
from torch._inductor.runtime import hints, triton_helpers, triton_heuristics
from triton.backends.compiler import GPUTarget

from tritonops.simulator.driver import Launcher
from tritonops.simulator.limits import sampled

H100 = hints.DeviceProperties("cpu", None, 132, 90, 9, 65536, 2048, 1024, 32)


def cost(*, fn, **_):
    costs = []

    def run(launcher, *launch):
        done, scale = sampled(launcher.program, *launch)
        sides = done.loads, done.stores
        costs.extend(scale * (side.requests + side.request_sectors) for side in sides)

    with mock.patch.object(Launcher, "run", run):
        fn()
    return sum(costs)


def for_hollow_steps():
    """There a kernel writes only some of its result, so the rest must be a valid index.

    A pointwise kernel moves the same bytes in any configuration, and is compiled in one.
    """
    guards = torch._C._dynamo.guards

    def allocate(*layout, empty=guards._empty_strided_cpu):
        tensor = empty(*layout)
        if not tensor.is_floating_point():  # a max pool's int8 is a place in its 3 x 3 window
            ctypes.memset(tensor.data_ptr(), 4 * (tensor.dtype == torch.int8), tensor.nbytes)
        return tensor

    guards._empty_strided_cpu = allocate
    config.triton.autotune_pointwise = False


def install():
    config.cpu_backend = "triton"
    config.compile_threads = 1
    config.use_static_cuda_launcher = config.dynamic_scale_rblock = False
    config.fx_graph_cache = config.autotune_local_cache = False
    config.force_pointwise_cat = True  # which it never considers for the CPU, at a cost in bytes
    hints.DeviceProperties.create = lambda _: H100
    triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None
    triton_heuristics.GPUTarget = lambda *_: GPUTarget("cuda", 90, 32)
    triton_heuristics.benchmarker.benchmark = cost
    scheduler._is_gpu_triton_backend = scheduler.BaseSchedulerNode.is_gpu = lambda *_: True
    ir.is_cpu = lambda _: False  # or it would store each `exp` that has two readers
    post_grad.prepare_softmax_extra_check = lambda _: True  # its softmax in one pass
    graph.should_assume_input_aligned = utils.tensor_is_aligned  # or it would not vectorise
    graph.GraphLowering.is_unspec_arg = lambda *_: False  # a 0-dim tensor stands for a GPU's too
