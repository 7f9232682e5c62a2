"""usage: python -m tests.fsdp_worker STORE RANK

One of the two processes of `test_fsdp2`. Each trains on its own rows, and one plain model on all.
"""

import copy
import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import tritonops
from tests import cuda_stand_in, models
from tests.cuda_stand_in import SEEDS, seeded
from tests.frontend.test_stacks import LanguageModel
from tests.support import launches


def history(model, batches):
    """Each step's logits and gradients."""
    optimiser, steps = torch.optim.SGD(model.parameters(), 0.1), []
    for tokens in batches:
        optimiser.zero_grad()
        logits, loss = model(tokens)
        loss.backward()
        optimiser.step()
        grads = {name: weight.grad for name, weight in model.named_parameters()}
        steps.append({"logits": logits.detach(), **grads})
    return steps


def own_part(whole, rank):
    """Of the logits as of a gradient, since FSDP2 shards by the first dimension too."""
    return whole.chunk(2)[rank]


def check(rank, seed, is_fused):
    model = LanguageModel().cuda()
    reference, batches = copy.deepcopy(model), torch.randint(96, (2, 32)).cuda()
    if is_fused:
        tritonops.fuse_model(model)
    mesh = DeviceMesh("cuda", [0, 1])
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    with seeded(seed), launches() if is_fused else launches(0):
        found = history(model, [own_part(tokens, rank) for tokens in batches])
    found = [{k: x if k == "logits" else x.to_local() for k, x in step.items()} for step in found]
    expected = [
        {name: own_part(x, rank) for name, x in step.items()}
        for step in history(reference, batches)
    ]
    models.assert_same_history(found, expected)


if __name__ == "__main__":
    store, rank = sys.argv[1], int(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    has_nccl = torch.cuda.device_count() > 1 and not cuda_stand_in.IS_ACTIVE  # a GPU for each
    backend = "nccl" if has_nccl else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=2)
    for is_fused, seed in itertools.product([False, True], SEEDS):
        print(f"rank {rank}: {'fused' if is_fused else 'plain'}, seed {seed}", flush=True)
        check(rank, seed, is_fused)
    dist.barrier()
    dist.destroy_process_group()
