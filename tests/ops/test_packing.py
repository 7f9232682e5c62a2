import copy
import random

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import tritonops
from tests.support import (
    DEVICE,
    assert_same,
    assert_same_storage,
    compilations,
    launches,
    rand,
    random_shape,
    scattered,
    twin_of,
)
from tritonops import simulator


def joined(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def channels_last(*shape):
    return rand(*shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sweep(every=4)
def test_pack_and_unpack_into_any_layouts(seed):
    rng = random.Random(seed)
    dtypes = [torch.float32, torch.float32, torch.bfloat16]
    tensors = [scattered(rng, random_shape(rng), rng.choice(dtypes)) for _ in range(4)] + [
        rand(0, 3)
    ]
    with launches():
        flat = tritonops.pack(iter(tensors))
    assert_same(flat, joined(tensors))
    flat.normal_()
    wanted = [
        twin_of(t).copy_(v) for t, v in zip(tensors, tritonops.unpack(flat, tensors), strict=True)
    ]
    with launches():
        tritonops.unpack_into(flat, tensors)
    for tensor, expected in zip(tensors, wanted, strict=True):
        assert_same_storage(tensor, expected)


def test_pack_casts_writes_out_and_never_aliases():
    tensors, out = [rand(5, 3).T, rand()], rand(40, dtype=torch.half)[3:35:2]
    wanted = twin_of(out).copy_(joined(tensors))
    with launches():
        assert_same(tritonops.pack(tensors, dtype=torch.bfloat16), joined(tensors).bfloat16())
        assert tritonops.pack(tensors, out=out) is out
        assert tritonops.pack([out]).data_ptr() != out.data_ptr()
    assert_same_storage(out, wanted)
    assert tritonops.pack([]).shape == (0,)
    assert (tritonops.total_numel(tensors), tritonops.total_numel([])) == (16, 0)


def test_memory_order_keeps_dense_layouts():
    tensors = [channels_last(4, 8, 3, 3), rand(4, 6).T, rand(4, 8)[:, ::2]]
    expected = joined([tensors[0].permute(0, 2, 3, 1), tensors[1].T, tensors[2]])
    with launches():
        flat = tritonops.pack(tensors, order="memory")
    views = tritonops.unpack(flat, tensors, order="memory")
    assert_same(flat, expected)
    assert [view.stride() for view in views] == [(72, 1, 24, 8), (1, 6), (4, 1)]
    assert all(map(torch.equal, views, tensors))
    assert tritonops.is_packed(views, order="memory") and not tritonops.is_packed(views)
    with launches():
        tritonops.unpack_into(flat * 2, tensors, order="memory")
    assert all(torch.equal(2 * view, tensor) for view, tensor in zip(views, tensors, strict=True))


def test_unpacked_views_can_take_values_that_have_gradients():
    flat, x = rand(5), rand(3, requires_grad=True)
    tritonops.unpack(flat, [rand(2), x])[1].copy_(2 * x)
    assert torch.autograd.grad(flat.sum(), x)[0].tolist() == [2, 2, 2]


def test_is_packed():
    flat = rand(12)
    a, b, c = flat[2:].split([4, 2, 4])
    neighbours = [torch.from_dlpack(piece) for piece in (a, b)]
    assert tritonops.is_packed([]) and tritonops.is_packed([a.view(2, 2), rand(0).int(), b, c])
    for tensors in [
        [a, c],
        [b, a],
        [a, a],
        [a, b.view(torch.int32)],
        [a.view(2, 2).T, b],
        neighbours,
    ]:
        assert not tritonops.is_packed(tensors)


def test_as_flat_is_a_view_where_it_can_be():
    flat = rand(12)
    tensors = [flat[2:8].view(2, 3), flat[8:]]
    with launches(0):
        view = tritonops.as_flat(tensors)
    assert view.data_ptr() == flat[2:].data_ptr() and view.shape == (10,)
    with launches():
        assert_same(tritonops.as_flat(tensors[::-1]), joined(tensors[::-1]))


@pytest.mark.parametrize("order", ["logical", "memory"])
def test_gradients(order):
    def round_trip(*tensors):
        views = tritonops.unpack(tritonops.pack(tensors, order=order).sin(), tensors, order=order)
        return tuple(views)

    tensors = [rand(*shape, dtype=torch.float64).T.requires_grad_() for shape in [(2, 3), (1, 2)]]
    with launches():
        round_trip(*tensors)
    assert gradcheck(round_trip, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(round_trip, tensors, fast_mode=True)


def test_as_flat_gives_each_member_its_gradient():
    tensors, weights = [piece.detach().requires_grad_() for piece in rand(6).split(2)], rand(6)
    with launches(0):
        (tritonops.as_flat(tensors) * weights).sum().backward()
    assert_same(joined(tensor.grad for tensor in tensors), weights)


def test_traced_packing_is_pytorchs():
    def double(a, b):
        flat = tritonops.pack([a, b], order="memory") * 2 + tritonops.as_flat(
            [a, b], order="memory"
        )
        return tritonops.unpack(flat, [a, b], order="memory")

    tensors = [rand(3, 4).T, rand(5)]
    with launches(0):
        results = torch.compile(double, fullgraph=True, backend="aot_eager")(*tensors)
    torch.testing.assert_close(results, [3 * tensor for tensor in tensors])


@pytest.mark.parametrize("size, count", [(64, 1), (33, 2)])
def test_a_thousand_members_take_few_launches_and_lengths_share_code(size, count):
    tensors = [rand(size) for _ in range(1000)]
    tritonops.pack(tensors[:2])
    with compilations() as new, launches(count):
        assert_same(tritonops.pack(tensors), joined(tensors))
    assert not new


def test_tables_follow_the_tensors():
    out = rand(16)
    for _ in range(3):
        tensors = [rand(8), rand(8)]
        with launches(2):
            assert_same(tritonops.pack(tensors, out=out), joined(tensors))
            assert_same(tritonops.pack(tensors[::-1], out=out), joined(tensors[::-1]))


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("first, coalescing, bytes_per_request", [(64, 0.9, 384), (3, 0.75, 0)])
def test_traffic(dtype, first, coalescing, bytes_per_request):
    tensors = [rand(size, dtype=dtype) for size in [first, *[4096, 65536, 768, 147456] * 2]]
    with simulator.record() as recorded:
        flat = tritonops.pack(tensors)
    assert sum(launch.dram_bytes for launch in recorded) <= 1.05 * 2 * flat.nbytes
    assert recorded[-1].coalescing >= coalescing
    assert recorded[-1].bytes_per_request >= bytes_per_request


BAD_CALLS = {
    "member 1 must be a tensor": lambda x: tritonops.pack([x, 3], out=x),
    "got one tensor": lambda x: tritonops.pack(x),
    "order must be": lambda x: tritonops.pack([x], order="C"),
    r"out has shape \(8,\), but needs \(9,\)": lambda x: tritonops.pack([rand(9)], out=x),
    "but out is": lambda x: tritonops.pack([rand(8)], out=x, dtype=torch.half),
    "partly overlaps": lambda x: tritonops.pack([x[4:], x[:4]], out=x),
    "overlaps another": lambda x: tritonops.unpack_into(x, [x[4:], x[:4]]),
    "sparse": lambda x: tritonops.pack([x.to_sparse()]),
    "same device": lambda x: tritonops.pack([x[:4].clone(), x[4:].to("meta")], out=x),
    "flat has shape": lambda x: tritonops.unpack_into(rand(7), [x]),
    "more than one element": lambda x: tritonops.unpack_into(rand(10), [x, rand(1).expand(2)]),
    "leaf that requires grad": lambda x: tritonops.unpack_into(
        rand(9), [x, rand(1, requires_grad=True)]
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_write_nothing(message):
    x = rand(8)
    before = x.clone()
    with launches(0), pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        BAD_CALLS[message](x)
    assert_same(x, before)


def test_tied_targets_are_written_in_turn_and_interleaved_ones_at_once():
    flat, x = rand(64), rand(8, 8)
    with launches(2):
        tritonops.unpack_into(flat, [x[:4], x[:4]])
    assert_same(x[:4].flatten(), flat[32:])
    with launches(1):
        tritonops.unpack_into(flat, x.chunk(2, 1))
    assert_same(joined(x.chunk(2, 1)), flat)


def test_packed_members_may_be_their_own_place():
    flat = rand(8)
    before = flat.clone()
    tritonops.pack(flat.split(4), out=flat), tritonops.unpack_into(flat, flat.split(4))
    assert_same(flat, before)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5)
        self.encode, self.again, self.decode = nn.Linear(5, 4), nn.Linear(5, 4), nn.Linear(4, 5)
        self.scale = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.to(DEVICE, memory_format=torch.channels_last)
        self.again.weight, self.decode.weight.data = self.encode.weight, self.encode.weight.data.T

    def forward(self, x):
        x = self.norm(self.conv(x)).mean((2, 3))
        return self.decode(self.encode(x) * self.again(x)).square().sum() * self.scale.sum()


def test_flatten_parameters_changes_nothing_but_addresses():
    nets, x = [(torch.manual_seed(1), Net())[1] for _ in "ab"], channels_last(2, 3, 6, 6)
    # Two weights share memory, and on a GPU their updates would race in one foreach kernel.
    settings = {"lr": 1e-3, "momentum": 0.9, "foreach": False}
    optimisers = [torch.optim.SGD(net.parameters(), **settings) for net in nets]

    def step():
        for net, optimiser in zip(nets, optimisers, strict=True):
            optimiser.zero_grad(), net(x).backward(), optimiser.step()

    step()
    before = [(id(p), p.stride()) for p in nets[0].parameters()]
    with launches():
        buffers = tritonops.flatten_parameters(nets[0])
    step()
    assert [(b.dtype, len(b)) for b in buffers] == [(torch.float64, 3), (torch.float32, 183)]
    assert [(id(p), p.stride()) for p in nets[0].parameters()] == before
    assert nets[0].decode.weight.data_ptr() == nets[0].encode.weight.data_ptr()
    torch.testing.assert_close(nets[0].state_dict(), nets[1].state_dict())
    nets[0].load_state_dict(copy.deepcopy(nets[1].state_dict()))
    with launches(0):
        again = tritonops.flatten_parameters(nets[0])
    assert [b.data_ptr() for b in again] == [b.data_ptr() for b in buffers]
    buffers[1].zero_()
    assert not any(p.any() for p in nets[0].parameters() if p.dtype == torch.float32)


@pytest.mark.parametrize("fault", ["overlap", "buffer", "lazy", "memory"])
def test_a_failed_flatten_leaves_the_module_unchanged(fault, monkeypatch):
    net = Net()
    before = [(p, p.data_ptr()) for p in net.parameters()]
    if fault == "overlap":
        net.part = nn.Parameter(net.conv.bias.data[1:3])
    elif fault == "buffer":
        net.register_buffer("alias", net.conv.bias.data)
    elif fault == "lazy":
        net.lazy = nn.LazyLinear(3)
    else:
        monkeypatch.setattr(
            "tritonops.ops.packing.parameters.unpack", lambda *_, **__: torch.empty(-1)
        )
    with pytest.raises((RuntimeError, TypeError)):
        tritonops.flatten_parameters(net)
    assert all(p.data_ptr() == address for p, address in before)


@pytest.mark.slow
def test_a_cast_list_of_over_four_billion_elements():
    if DEVICE == "cpu":  # 2^31 is where offsets widen, and the simulator takes minutes for it
        big, dtype = torch.ones(2**31 + 24, dtype=torch.int8), torch.uint8
    else:
        big, dtype = torch.ones(2**32 + 24, dtype=torch.bfloat16, device=DEVICE), torch.float32
    big[-1] = 7
    with launches():
        flat = tritonops.pack([big[:16], big, big[-2:]], dtype=dtype)
    assert flat[-4:].tolist() == [1, 7, 1, 7] and (flat[:-3].min(), flat[:-3].max()) == (1, 1)


@pytest.mark.gpu
def test_cuda_graphs_keep_their_tables():
    tensors, graph = [rand(n) for n in range(1, 200)], torch.cuda.CUDAGraph()
    tritonops.pack(tensors)
    with torch.cuda.graph(graph), launches():
        flat = tritonops.pack(tensors)
        doubled = tritonops.mul.foreach(tensors, 2)
    for _ in range(50):
        tritonops.pack([rand(n) for n in range(1, 200)])
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    assert_same(flat, joined(tensors)), assert_same(joined(doubled), 2 * flat)


@pytest.mark.gpu
def test_no_synchronisation():
    tensors = [rand(8), rand(16)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with launches(2):
            tritonops.pack(tensors), tritonops.add_.foreach(tensors, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
