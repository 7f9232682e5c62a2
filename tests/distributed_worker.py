"""usage: python -m tests.distributed_worker STORE RANK"""

import copy
import itertools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import tritonops
from tests import models
from tests.frontend.test_chunked_modules import BY_CHUNKS, WIDTH, Layer
from tests.support import DEVICE, is_lazy, launches, leaves, rand, small_stretches
from tritonops.fusion.stretches import steps as stretch_steps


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
        parallel = DistributedDataParallel(model)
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


def sharded_loss(rank):
    torch.manual_seed(0)
    (x, weight), target = leaves((4, 6), (10, 6)), torch.arange(4, device=DEVICE)
    mesh = DeviceMesh(DEVICE, [0, 1])
    args = [distribute_tensor(t.detach(), mesh, [Shard(0)]) for t in (x, weight, target)]
    loss = tritonops.fused.linear_cross_entropy(args[0], args[1].requires_grad_(), args[2])
    (expected := nn.functional.cross_entropy(x @ weight.T, target)).backward(), loss.backward()
    found = loss.full_tensor(), args[1].grad.full_tensor()
    torch.testing.assert_close(found, (expected, weight.grad))


def fused_model(rank):
    """Each process trains on its own row, and one plain model on both."""

    def with_fsdp(model):
        for module in (*model.blocks, model):
            fully_shard(module, mesh=DeviceMesh(DEVICE, [0, 1]), reshard_after_forward=True)
        return model

    for parallel in (DistributedDataParallel, with_fsdp):
        torch.manual_seed(0)
        model, tokens = models.handwritten()[0], torch.randint(96, (2, 2, 16)).to(DEVICE)
        plain, report = copy.deepcopy(model), tritonops.fuse_model(model)
        model = parallel(model)
        ours = tritonops.optim.SGD(model.parameters(), 0.1, momentum=0.9, max_grad_norm=0.5)
        theirs = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
        for _ in range(2):
            logits, loss = model(tokens[rank], tokens[rank])
            expected, wanted = plain(tokens.flatten(0, 1), tokens.flatten(0, 1))
            for total, own in ((loss, logits), (wanted, expected)):
                (total + own.logsumexp(-1).square().mean()).backward()
            assert is_lazy(logits)
            norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            for optimiser in (ours, theirs):
                optimiser.step(), optimiser.zero_grad()
            torch.testing.assert_close(ours.grad_norm, norm)
            stored = logits.tolist()
            torch.testing.assert_close(
                stored, expected.chunk(2)[rank].tolist(), rtol=1e-4, atol=1e-4
            )
        weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
        torch.testing.assert_close(weights, [*plain.parameters()])
        model(tokens[rank], tokens[rank])[0].logsumexp(
            -1
        ).sum().backward()  # of logits that are dropped
        assert report.fused["head", "linear, with no logits stored"] == 1
        assert report.fused["blocks.1.mlp.1", "gelu"] == 3


def chunked_mlps(rank):
    """Each process trains on its own sample, with the MLPs found from their calls or named."""

    def with_fsdp(model):
        for module in (*model.layers, model):
            fully_shard(module, mesh=DeviceMesh(DEVICE, [0, 1]), reshard_after_forward=True)
        return model

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Layer(mlp, torch.float32) for _ in range(2))

        def forward(self, x):
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=False)
            return x.square().mean()

    def mlp():  # whose weights are too large to be copied
        return nn.Sequential(nn.Linear(WIDTH, 2304), nn.GELU(), nn.Linear(2304, WIDTH))

    ways = [((), ("layers.1.mlp", stretch_steps.BY_CHUNKS)), ("mlp", ("layers.1.mlp", BY_CHUNKS))]
    for parallel, (chunk, counted) in itertools.product([DistributedDataParallel, with_fsdp], ways):
        model = Model()
        plain, x = copy.deepcopy(model), rand(2, 24, WIDTH, requires_grad=True)
        report = tritonops.fuse_model(model, chunk=chunk)
        wrapped = parallel(model)
        for _ in range(2):
            wrapped(x[rank]).backward()
            plain(x).backward()
        grads = [p.grad for p in model.parameters()]
        grads = [each.full_tensor() if isinstance(each, DTensor) else each for each in grads]
        torch.testing.assert_close(grads, [p.grad for p in plain.parameters()])
        assert report.fused[counted]


def clipping_of_shards(rank):
    def assert_refused(model, optimiser, name):
        model(rand(2, 4)).sum().backward()
        with pytest.raises(RuntimeError, match=name), launches(0):
            optimiser.step()

    layers = [nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(DEVICE) for _ in range(3)]
    options = {"lr": 0.1, "max_grad_norm": 1.0}
    zero = ZeroRedundancyOptimizer(layers[0].parameters(), tritonops.optim.SGD, **options)
    assert_refused(layers[0], zero, "ZeroRedundancyOptimizer")
    for layer, is_original in zip(layers[1:], (False, True), strict=True):
        device = next(layer.parameters()).device
        model = FullyShardedDataParallel(layer, device_id=device, use_orig_params=is_original)
        optimiser = tritonops.optim.SGD(model.parameters(), **options)
        assert_refused(model, optimiser, "FullyShardedDataParallel")


def gather_through_a_list(x, group_size, group_name):
    """gloo's coalesced gather, which DTensor uses, takes a GPU's memory for the host's."""
    parts = [torch.empty_like(x) for _ in range(group_size)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


if __name__ == "__main__":
    store, rank = sys.argv[1], int(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = "nccl" if torch.cuda.device_count() > 1 else "gloo"  # NCCL needs a GPU for each
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=2)
    if backend == "gloo" and DEVICE == "cuda":
        torch.library.impl(
            "_c10d_functional::all_gather_into_tensor", "cuda", gather_through_a_list
        )
    for check in (bucket, data_parallel, sharded, sharded_loss, fused_model, clipping_of_shards):
        check(rank)
    with small_stretches():
        chunked_mlps(rank)
    dist.barrier()
    dist.destroy_process_group()
