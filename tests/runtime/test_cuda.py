"""What PyTorch does only for device tensors. With no GPU, `test_stand_in.py` runs these."""

import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tritonops
from tests import cuda_stand_in
from tests.kinds import KINDS, assert_agrees_with_cpu, shifted
from tests.support import ROOT, assert_as_exact_as, assert_same, launches, rand, run_python
from tritonops import fuse
from tritonops.frontend.backend import compile_graph

pytestmark = pytest.mark.gpu
each_kind = pytest.mark.parametrize("kind", KINDS)
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
inside = pytest.mark.skipif(not cuda_stand_in.IS_ACTIVE, reason="looks inside the CUDA stand-in")
if cuda_stand_in.IS_ACTIVE:
    from tests.cuda_stand_in import kernels


@each_kind
def test_forward_and_backward(kind):
    assert_agrees_with_cpu(kind, "cuda")


@two_gpus
@each_kind
def test_a_device_that_is_not_the_current_one(kind):
    assert_agrees_with_cpu(kind, "cuda:1")
    assert torch.cuda.current_device() == 0


@inside
@each_kind
@pytest.mark.parametrize("index", [0, 1])
def test_every_launch_is_on_the_tensors_current_stream(kind, index):
    stream = torch.cuda.Stream(index)
    with torch.cuda.stream(stream), torch.cuda.device(0), kernels.watched() as seen:
        assert_agrees_with_cpu(kind, stream.device)
    assert {*seen} == {(index, stream.cuda_stream)}


def test_a_side_stream_orders_our_launch_after_pytorchs():
    x, stream = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    tritonops.add(x, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), launches(1):
        torch.cuda._sleep(10**8)
        x.fill_(5)
        assert tritonops.add(x, 1).min() == 6


def test_new_threads_train_at_once_from_cold():
    op, start = fuse(lambda x, y: F.silu(x) * y), threading.Barrier(4)

    def work(n):
        x = torch.randn(5, 8, device=f"cuda:{n % torch.cuda.device_count()}", requires_grad=True)
        start.wait()
        return x, torch.autograd.grad(tritonops.mul(op(x, x), x), x, x)[0]

    with launches(4 * 3), ThreadPoolExecutor(4) as pool:
        results = [*pool.map(work, range(4))]
    for x, grad in results:
        x = x.detach().cpu().requires_grad_()
        assert_same(grad, torch.autograd.grad(F.silu(x) * x * x, x, x)[0], exact=False)


def nested(x):
    inner = fuse(lambda x: shifted(x, x) * 2)
    return fuse(lambda x: inner(x) * x)(x)


def in_a_hook(x):
    """Its first call and its first backward both come on the device's thread."""

    def slope(grad):
        with torch.enable_grad():
            own = x.detach().requires_grad_()
            return torch.autograd.grad(nested(own), own, grad)[0]

    (y := x.clone()).register_hook(slope)
    return y


WAITS = {
    "nested": nested,
    "checkpoint": lambda x: checkpoint(nested, x, use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(nested, x, use_reentrant=True),
    "hook": in_a_hook,
    "backend": torch.compile(lambda x: shifted(x, x) * 2 * x, backend=compile_graph),
}


@pytest.mark.parametrize("way", WAITS)
def test_a_first_backward_waits_for_no_other_thread(way):
    x = rand(8, requires_grad=True)
    y = WAITS[way](x)
    with launches():
        y.sum().backward()
    plain = x.detach().cpu()
    assert_same(x.grad, 6 * plain * plain + 2, exact=False)


def test_graphs_capture_every_kind_from_cold():
    x, graph = rand(37, 37), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), launches():  # which fails on any synchronisation
        results = {name: kind.ours(x, x[0]) for name, kind in KINDS.items()}
    x.normal_()
    graph.replay()
    for name, kind in KINDS.items():
        assert_same(results[name], kind.eager(x.cpu(), x[0].cpu()), exact=False)


def test_cpu_tensors_beside_a_gpu():
    x = torch.randn(3, 3)
    with launches(0):
        assert_same(tritonops.copy_(rand(3, 3), x), x)
        assert_same(tritonops.triu(x), x.triu())
        with pytest.raises(RuntimeError, match="same device"):
            tritonops.diag_fill(x.cuda(), x[0])
        for op in (tritonops.add, shifted, fuse(torch.add)):
            with pytest.raises(RuntimeError, match="device"):
                op(x.cuda(), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_wide_0_dim_tensor_is_rounded_on_the_device_and_not_on_the_host(dtype):
    x, third = torch.randn(64).to(dtype), torch.tensor(1 / 3)
    for op in (tritonops.mul, fuse(lambda x, s: x * s)):
        with launches(2):
            assert_same(op(x.cuda(), third.cuda()), (x.float() * third.to(dtype).float()).to(dtype))
            assert_same(op(x.cuda(), third), (x.float() * third).to(dtype))


def test_a_host_scalar_gets_its_gradient():
    x, scale = rand(8), torch.tensor(2.0, requires_grad=True)
    for op in (tritonops.mul, fuse(lambda x, s: x * s), shifted):
        with launches():
            (grad,) = torch.autograd.grad(op(x, scale).sum(), scale)
        assert grad.is_cpu
        assert_same(grad, x.cpu().sum(), exact=False)


@tritonops.fuse_under
class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.calls.add((func.overloadpacket.__name__, getattr(result, "is_cuda", False) and "cuda"))
        return result


def test_dropout_follows_the_devices_generator_and_a_graph_draws_on_the_device():
    op, x = tritonops.fuse(lambda x: torch.dropout(x, 0.5, True)), torch.ones(256, device="cuda")
    with launches(3):
        torch.cuda.manual_seed(1)
        first, second = op(x).cpu(), op(x).cpu()
        torch.cuda.manual_seed(1)
        assert op(x).cpu().equal(first) and not first.equal(second)
    graph = torch.cuda.CUDAGraph()
    with Ops() as seen, torch.cuda.graph(graph), launches(1):
        found = op(x)
    masks = [(graph.replay(), found.cpu())[1] for _ in range(2)]
    assert ("randint", "cuda") in seen.calls
    assert not masks[0].equal(masks[1])


def test_transfers_each_way_under_the_switch():
    x = torch.randn(4, 6)
    with tritonops.enabled(include="all") as report:
        there = x.pin_memory().to("cuda", non_blocking=True)
        back = torch.empty(6, 4, dtype=torch.float64).copy_((there + 1).T)
        assert there.copy_(torch.tensor(2.0)).tolist() == [[2] * 6] * 4
    assert_same(back, (x + 1).T.double())
    assert report.kernel_calls["add"] == 1
    assert report.fallbacks["copy_", "tensors on several devices"] >= 3


@inside
def test_other_threads_run_while_the_switch_waits_for_a_transfer():
    x, is_busy, waiting = rand(8), kernels.counter("is_busy"), kernels.counter("waiting")
    with tritonops.enabled(), ThreadPoolExecutor(1) as pool:
        is_busy.value = 1
        transfer = pool.submit(x.cpu)
        while not waiting.value and not transfer.done():
            pass
        is_busy.value = 0
        assert transfer.result().shape == x.shape


@inside
@each_kind
def test_no_op_waits_for_the_device(kind):
    x, count = rand(8, 8, requires_grad=True), kernels.counter("synchronisations")
    before = count.value
    with launches():
        KINDS[kind].ours(x, x[0]).sum().backward()
    assert count.value == before


@inside
@pytest.mark.parametrize("place", ["cpu", "cuda:1"])
def test_the_stand_in_faults_on_a_pointer_that_is_not_the_devices(place):
    @triton.jit
    def through_table(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)

    own, foreign = rand(1), torch.zeros(1, device=place)
    through_table[(1,)](torch.tensor([own.data_ptr()], device="cuda"))
    through_table[(1,)](torch.tensor([foreign.data_ptr()], device="cuda"))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.cuda.synchronize()
    with pytest.raises(ValueError, match="cpu tensor"):
        through_table[(1,)](torch.tensor([own.data_ptr()]))
    assert (own.item(), foreign.item()) == (1, 0)


def test_a_fork_after_import_can_use_the_gpu():
    script = """
import multiprocessing, torch, tritonops

def work():
    x = torch.ones(8)
    return tritonops.add(x.cuda(), 2).cpu().equal(3 * x) and len(tritonops.runtime.loading.loaded)

print(multiprocessing.get_context("fork").Pool(1).apply_async(work).get(100))
"""
    assert run_python("-c", script).split() == ["1"]


def test_the_demo(capsys):
    with launches():
        runpy.run_path(str(ROOT / "examples/demo.py"))
    assert torch.cuda.get_device_name() in capsys.readouterr().out


def test_a_fused_model_and_its_optimiser():
    def losses(device, module, **options):
        torch.manual_seed(0)
        layers = torch.nn.Embedding(24, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 24)
        model, tokens = Classifier(*layers).to(device), torch.arange(16).to(device)
        report, found = device == "cuda" and tritonops.fuse_model(model), []
        optimiser = module.AdamW(model.parameters(), 0.1, **options)
        for _ in range(4):
            (loss := model(tokens)).backward()
            optimiser.step(), optimiser.zero_grad(), found.append(loss.item())
        assert not report or len(report.fused) == 3
        return found

    torch.testing.assert_close(
        losses("cuda", tritonops.optim, max_grad_norm=1e9),
        losses("cpu", torch.optim),
        rtol=1e-4,
        atol=0,
    )


@pytest.mark.parametrize("rounding", ["nearest", "kahan"])
def test_a_captured_step_follows_its_gradients_step_count_and_learning_rate(rounding):
    def trained(is_captured):
        torch.manual_seed(0)
        params = [rand(n, dtype=torch.bfloat16, requires_grad=True) for n in (5, 300)]
        lr, graph = torch.tensor(0.1).cuda(), torch.cuda.CUDAGraph()
        options = {"capturable": True, "max_grad_norm": 1.0, "rounding": rounding}
        optimiser = tritonops.optim.AdamW(params, lr, **options)
        for param in params:
            param.grad = param.detach().clone()
        optimiser.step()
        if is_captured:
            with torch.cuda.graph(graph), launches(4):  # two for the norm, the counts, the update
                optimiser.step()
        for _ in range(3):
            lr.mul_(0.5), [param.grad.copy_(rand(len(param))) for param in params]
            graph.replay() if is_captured else optimiser.step()
        assert [optimiser.state[param]["step"].item() for param in params] == [4, 4]
        return torch.cat(params)

    assert_same(trained(True), trained(False))


def test_a_linear_loss_sums_bfloat16_products_in_float32_with_no_wait():
    x, weight = (rand(n, 16, dtype=torch.bfloat16, requires_grad=True) for n in (64, 40))
    target = torch.arange(64).cuda() % 40

    def gradients():
        loss = tritonops.fused.linear_cross_entropy(x, weight, target, chunk_bytes=640)
        return torch.autograd.grad(loss, (x, weight))

    with launches(11):  # the count, 8 chunks, and the scaling of 2 gradients
        found = gradients()
    plain = [t.detach().cpu().requires_grad_() for t in (x, weight)]
    expected = torch.autograd.grad(F.cross_entropy(F.linear(*plain).float(), target.cpu()), plain)
    for ours, eagers in zip(found, expected, strict=True):
        assert_same(ours, eagers, exact=False)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), launches():  # which fails on a synchronisation
        gradients()


class Classifier(torch.nn.Sequential):
    def forward(self, tokens):
        return torch.nn.functional.cross_entropy(super().forward(tokens), tokens)


def test_stochastic_rounding_takes_its_key_from_the_host():
    weights = torch.ones(4096, dtype=torch.bfloat16).cuda().requires_grad_()
    weights.grad = torch.ones(4096, dtype=torch.bfloat16).cuda()
    with launches(1):
        tritonops.optim.SGD([weights], 2**-10, rounding="stochastic").step()
    assert 900 < (weights.cpu() < 1).sum() < 1150  # a quarter of the way to the next value


@pytest.fixture
def float16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_a_linear_loss_with_float16_accumulation_on(float16_accumulation):
    x, weight = (rand(n, 16, dtype=torch.float16, requires_grad=True) for n in (16, 40))
    target = torch.arange(16).cuda()

    def eager(x, weight):
        logits = F.linear(x, weight)
        loss = F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), target)
        return torch.autograd.grad(loss, weight)

    with launches():
        loss = tritonops.fused.linear_cross_entropy(x, weight, target, chunk_bytes=640)
        found = torch.autograd.grad(loss, weight)
    assert_as_exact_as(found, eager(x, weight), eager(x.double(), weight.double()))


def test_a_residual_streams_gradient_is_whole_on_autograds_own_thread():
    def gradient(function):
        torch.manual_seed(0)
        x, weight = (rand(*shape, requires_grad=True) for shape in [(4, 8), (8,)])
        y, total = function(x, x.detach(), weight)
        return torch.autograd.grad(y.sin().sum(), total, retain_graph=True), torch.autograd.grad(
            y.sin().sum(), x
        )

    def eager(x, residual, weight):
        total = x + residual
        return total * ((total * total).mean(-1, True) + 1e-6).rsqrt() * weight, total

    with launches():
        found = gradient(tritonops.fused.add_rms_norm)
    torch.testing.assert_close(found, gradient(eager))


@inside
def test_a_fused_step_is_captured_whole_with_no_wait():
    layers = torch.nn.Dropout(0.0), torch.nn.LayerNorm(8), torch.nn.GELU()
    tritonops.fuse_model(model := torch.nn.Sequential(*layers).cuda())
    x, grad, graph = rand(4, 8, requires_grad=True), rand(4, 8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), launches(2):
        (found,) = torch.autograd.grad(model(x), x, grad)
    x.data.copy_(torch.randn(4, 8))
    graph.replay()
    plain = x.detach().cpu().requires_grad_()
    (expected,) = torch.autograd.grad(F.gelu(F.layer_norm(plain, [8])), plain, grad.cpu())
    assert_same(found, expected, exact=False)


@inside
def test_a_deferred_call_runs_on_the_stream_that_it_was_made_on():
    x, first, second = rand(8), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first), kernels.watched() as seen, tritonops.fusing():
        y = x.sin() * 2
        second.wait_stream(first)
        with torch.cuda.stream(second):
            z = y + 1
    assert {*seen} == {(0, first.cuda_stream)}
    torch.cuda.synchronize()
    assert_same(z, x.cpu().sin() * 2 + 1, exact=False)
