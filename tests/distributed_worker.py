"""usage: python -m tests.distributed_worker STORE RANK"""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import tritonops
from tests.support import DEVICE, launches, rand


def bucket(rank):
    def gradients(seed):
        torch.manual_seed(seed)
        return [rand(5, 3).T, rand(7, dtype=torch.bfloat16), rand(4, 8)[:, ::2]]

    mine = gradients(rank)
    with launches():
        flat = tritonops.pack(mine, dtype=torch.float32)
    dist.all_reduce(flat)
    with launches():
        tritonops.unpack_into(flat, mine)
    torch.testing.assert_close(mine, [*map(torch.add, gradients(0), gradients(1))])


def data_parallel(rank):
    torch.manual_seed(0)
    model, batch = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1)).to(DEVICE), rand(6, 4)
    reference = copy.deepcopy(model)
    reference(batch).square().mean().backward()
    with tritonops.enabled(include="all") as report, launches():
        parallel = nn.parallel.DistributedDataParallel(model)
        parallel(batch.chunk(2)[rank]).square().mean().backward()
    assert report.kernel_calls["gelu_backward"] == 1
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))


def sharded(rank):
    local = rand(3, 4) + rank
    x = DTensor.from_local(local, DeviceMesh(DEVICE, [0, 1]), [Shard(0)])
    with tritonops.enabled(include="all"), launches(4):
        result = tritonops.fused.swiglu(tritonops.add(x, 1), tritonops.sigmoid(x))
    assert result.placements == tritonops.mul(x, x).placements == (Shard(0),)
    torch.testing.assert_close(result.to_local(), nn.functional.silu(local + 1) * local.sigmoid())


if __name__ == "__main__":
    store, rank = sys.argv[1], int(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = "nccl" if torch.cuda.device_count() > 1 else "gloo"  # NCCL needs a GPU for each
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=2)
    for check in (bucket, data_parallel, sharded):
        check(rank)
    dist.barrier()
    dist.destroy_process_group()
