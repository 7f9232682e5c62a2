"""The optimisers, against PyTorch's."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import tritonops
from tests.support import DEVICE, ROOT, assert_same, launches, rand
from tritonops import optim, simulator

bf16 = torch.bfloat16
SHAPES = [(24, 40), (40,), (8, 4, 3, 3)]
STORED = ROOT / "tests/stored/adamw_state.pt"


def parameters(shapes=SHAPES, dtype=torch.float32):
    torch.manual_seed(1)
    return [nn.Parameter(rand(*shape, dtype=dtype)) for shape in shapes]


def run(optimiser, steps, clip=None, skips=True):
    params = [p for group in optimiser.param_groups for p in group["params"]]
    for step in steps:
        torch.manual_seed(step)
        for n, p in enumerate(params):
            is_skipped = skips and n == 1 and not step % 2
            p.grad = None if is_skipped else rand(*p.shape, dtype=p.dtype)
        clip and nn.utils.clip_grad_norm_(params, clip)
        optimiser.step()
    return params


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


SETTINGS = [
    ("AdamW", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1, "lr": torch.tensor([0.01])}),
    ("SGD", {"momentum": 0.5, "nesterov": True}),
    ("SGD", {}),
    ("Adam", {"betas": (0.0, 0.5), "maximize": True, "fused": True}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "momentum": 0.9, "weight_decay": 0.1, "maximize": True}),
]


@pytest.mark.parametrize("name, settings", SETTINGS)
def test_it_equals_pytorchs_and_their_states_are_interchangeable(name, settings):
    def make(module):
        a, *others = parameters()
        groups = [{"params": [a], "weight_decay": 0.3}, {"params": others}]
        return getattr(module, name)(groups, **{"lr": 0.01} | settings)

    ours, theirs = make(optim), make(torch.optim)
    with launches():
        torch.testing.assert_close(run(ours, range(4)), run(theirs, range(4)))
    states = [saved_and_loaded(each.state_dict()) for each in (ours, theirs)]
    ours.load_state_dict(states[1]), theirs.load_state_dict(states[0])
    with launches():
        torch.testing.assert_close(run(ours, range(4, 7)), run(theirs, range(4, 7)))


def test_one_launch_whatever_the_groups_and_the_schedule(traces):
    a, *others = parameters()
    optimiser = optim.AdamW([{"params": [a], "weight_decay": 0.0}, {"params": others, "lr": 0.1}])
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9)
    run(optimiser, range(2), skips=False)
    traces.reset_mock()
    for step in range(4):
        with launches(1):
            run(optimiser, [step], skips=False), schedule.step()
    assert not traces.called and a._version >= 6


def test_clipping_inside_the_step():
    ours = optim.AdamW(parameters(), max_grad_norm=0.5, eps=0.1)
    theirs = torch.optim.AdamW(parameters(), eps=0.1)
    with launches(9):
        params = run(ours, range(3), skips=False)
    torch.testing.assert_close(params, run(theirs, range(3), clip=0.5, skips=False))
    torch.testing.assert_close(ours.grad_norm, nn.utils.get_total_norm([p.grad for p in params]))
    assert ours.grad_norm > 10 and not any(p.grad._version for p in params)


@pytest.mark.simulator
@pytest.mark.parametrize("most, least", [(None, 7), (1.0, 8)])
def test_bytes(most, least):
    optimiser = optim.AdamW(parameters([(256, 256), (768,), (65, 999)]), max_grad_norm=most)
    with simulator.record() as recorded:
        size = sum(p.nbytes for p in run(optimiser, [0], skips=False))
    assert least <= sum(launch.dram_bytes for launch in recorded) / size <= least + 0.05
    assert not any(launch.resources["STACK"] for launch in recorded)


def test_awkward_parameters():
    def make(module):
        conv, double, empty, scalar, wave = parameters([(8, 4, 3, 3), (5, 7), (0, 3), (), (3, 2)])
        conv.data = conv.data.to(memory_format=torch.channels_last)
        double.data, wave.data = double.data.double(), torch.view_as_complex(wave.data)
        return module.AdamW([conv, double, empty, scalar, wave], 0.1)

    with launches():
        found = run(make(optim), range(3))
    torch.testing.assert_close(found, run(make(torch.optim), range(3)))
    assert found[0].is_contiguous(memory_format=torch.channels_last)


def test_flat_parameters_closures_and_the_gradient_scaler():
    def train(module, flatten):
        torch.manual_seed(0)
        model, x = nn.Linear(8, 8).to(DEVICE), rand(4, 8)
        flatten(model)
        optimiser, scaler = module.AdamW(model.parameters(), fused=True), torch.GradScaler(DEVICE)
        for factor in (1, torch.inf, 1):
            optimiser.zero_grad()
            scaler.scale(model(x).square().mean() * factor).backward()
            scaler.step(optimiser), scaler.update()
        assert optimiser.step(lambda: model(x).sum().backward() or 3) == 3
        return [*model.parameters()], optimiser.state[model.bias]["step"].cpu()

    with launches():
        found = train(optim, tritonops.flatten_parameters)
    torch.testing.assert_close(found, train(torch.optim, lambda _: None))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
@pytest.mark.parametrize(
    "name, steps",
    [("SGD", 20), *(pytest.param(name, 1000, marks=pytest.mark.slow) for name in ("SGD", "AdamW"))],
)
def test_small_steps_add_up_in_bfloat16(name, rounding, steps):
    count = (2**23 if rounding == "stochastic" else 2**17) // steps  # 1% is over 3 deviations
    weights = nn.Parameter(torch.ones(count, dtype=bf16, device=DEVICE))
    optimiser = getattr(optim, name)([weights], 1e-4, weight_decay=0.0, rounding=rounding)
    weights.grad = -torch.ones_like(weights)
    with launches(steps):
        for _ in range(steps):
            optimiser.step()
    exact = weights.double() + optimiser.state[weights].get("compensation", 0)
    change = 0 if rounding == "nearest" else steps * 1e-4
    assert exact.mean().item() - 1 == pytest.approx(change, rel=0.01)
    assert all(x.dtype == bf16 for x in optimiser.state[weights].values() if x.ndim)


def kahan(**settings):
    return optim.AdamW(parameters(dtype=bf16), **{"rounding": "kahan", "seed": 7} | settings)


def test_rounding_depends_on_its_own_seed_alone_and_keeps_what_is_not_finite():
    def outcome(seed, global_seed):
        optimiser = kahan(rounding="stochastic", seed=seed)
        params = run(optimiser, range(2))
        params[0].grad[0, 0], params[0].data[0, 1] = torch.nan, torch.inf
        torch.manual_seed(global_seed), optimiser.step()
        return params[0]

    assert_same(first := outcome(1, 0), outcome(1, 1))
    assert first[0, 0].isnan() and first[0, 1] == torch.inf
    assert not torch.equal(first[1:], outcome(2, 0)[1:])


def test_a_resumed_run_continues_exactly():
    whole = kahan(max_grad_norm=1.0)
    params = copy.deepcopy(run(whole, range(3)))
    resumed, unpickled = optim.AdamW(params), pickle.loads(pickle.dumps(whole))
    resumed.load_state_dict(saved_and_loaded(whole.state_dict()))
    for found in zip(
        *(run(each, range(3, 6)) for each in (whole, resumed, unpickled)), strict=True
    ):
        assert_same(found[0], found[1]), assert_same(found[0], found[2])


def test_a_stored_state_opens_whole():
    """The file is of a release, and is never made anew."""
    stored = torch.load(STORED, map_location=DEVICE)
    optimiser = optim.AdamW([*map(nn.Parameter, stored["params"])])
    optimiser.load_state_dict(copy.deepcopy(stored["state"]))
    found = optimiser.state_dict()
    torch.testing.assert_close(found["state"], stored["state"]["state"], rtol=0, atol=0)
    assert found["param_groups"] == stored["state"]["param_groups"]
    params = optimiser.param_groups[0]["params"]
    for param, grad in zip(params, stored["grads"], strict=True):
        param.grad = grad
    optimiser.step()
    torch.testing.assert_close(params, stored["next"], rtol=0, atol=0)


@pytest.mark.parametrize("norm_type, most", [(2, 0.5), (2, 1e9), ("inf", 0.5)])
def test_clip_grad_norm(norm_type, most):
    def clipped(function):
        params = parameters([(300, 70), (3,), (), (0,), (9, 9), (2,)])
        for p in params[:-1]:
            p.grad = rand(*p.shape) if p.numel() != 81 else rand(9, 20)[:, 1:19:2]
        params = params if norm_type == 2 else params[:3]
        return function(iter(params), most, norm_type), [p.grad for p in params]

    with launches(None if norm_type == 2 else 0):
        found = clipped(optim.clip_grad_norm_)
    torch.testing.assert_close(found, clipped(nn.utils.clip_grad_norm_))


def test_errors_come_before_any_write():
    for message, settings in {
        "rounding": {"rounding": "up"},
        "max_grad_norm": {"max_grad_norm": 0},
        "seed": {"seed": 0.5},
        "differentiable": {"differentiable": True},
        "learning rate": {"lr": -1},
    }.items():
        with pytest.raises(ValueError, match=message):
            optim.AdamW(parameters(), **settings)
    with pytest.raises(ValueError, match="float16"):
        optim.SGD(parameters(dtype=torch.half), rounding="kahan")
    a, b, _ = params = parameters()
    a.grad, b.grad, optimiser = a.detach() / 0, b.detach().to_sparse(), optim.Adam(params)
    with launches(0), pytest.raises(RuntimeError, match="sparse"):
        optimiser.step()
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_(a, 1.0, error_if_nonfinite=True)
    assert not optimiser.state and not a._version and not a.grad._version


def test_clipping_a_sparse_and_a_dense_gradient_by_their_joint_norm():
    def gradients():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4)).to(DEVICE)
        model(torch.tensor([1, 7, 1], device=DEVICE)).square().sum().backward()
        return [*model.parameters()]

    ours, dense = gradients(), gradients()
    dense[0].grad = dense[0].grad.to_dense()
    with launches():
        norm = optim.clip_grad_norm_(ours, 0.5)
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(dense, 0.5))
    assert ours[0].grad.is_sparse and norm > 0.5
    torch.testing.assert_close([p.grad.to_dense() for p in ours], [p.grad for p in dense])


STATE_CHANGES = {
    "None": lambda state: state.update(momentum_buffer=None),
    "deleted": lambda state: state.pop("momentum_buffer"),
    "cleared": dict.clear,
}


@pytest.mark.parametrize("change", STATE_CHANGES)
def test_a_momentum_buffer_that_is_gone_begins_again(change):
    def outcome(module):
        optimiser = module.SGD(parameters(), 0.1, momentum=0.9, dampening=0.3)
        STATE_CHANGES[change](optimiser.state[run(optimiser, range(2))[0]])
        optimiser.load_state_dict(saved_and_loaded(optimiser.state_dict()))
        return run(optimiser, range(2, 5))

    with launches():
        torch.testing.assert_close(outcome(optim), outcome(torch.optim))


@pytest.mark.parametrize("name, settings", SETTINGS[:1] + SETTINGS[3:5])
def test_an_infinite_parameter_and_a_huge_gradient(name, settings):
    def outcome(module, device):
        params = [nn.Parameter(x.detach().to(device)) for x in parameters()]
        params[0].data[0, 0] = -torch.inf
        optimiser = getattr(module, name)(params, 0.01, **settings)
        for param in params:
            param.grad = torch.full_like(param, 3e19 if name == "AdamW" else 0.5)
        optimiser.step()
        return params

    # On a GPU, PyTorch squares the gradient before it scales it, and overflows.
    expected = outcome(torch.optim, "cpu")
    with launches():
        found = outcome(optim, DEVICE)
    torch.testing.assert_close(found, expected, check_device=False)
    assert found[0][0, 0] == -torch.inf


@pytest.mark.parametrize("shapes", [[(24, 40), (40,)], [(600, 256)]])
def test_lamb(shapes):
    """Its step is AdamW's, with the length that the parameter's norm gives."""
    ours, theirs = optim.LAMB(parameters(shapes), 0.1), torch.optim.AdamW(parameters(shapes), 0.1)
    expected = theirs.param_groups[0]["params"]
    for step in range(3):
        before = [p.detach().clone() for p in expected]
        with launches():
            found = run(ours, [step], skips=False)
        for p, old in zip(run(theirs, [step], skips=False), before, strict=True):
            p.data = old + (p.data - old) * (0.1 * old.norm() / (p.data - old).norm())
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_average_of_weights_equals_pytorchs(use_buffers):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(DEVICE)
    rule = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    theirs = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=rule, use_buffers=use_buffers)
    ours = optim.EMA(model, 0.9, use_buffers=use_buffers)
    for _ in range(3):
        model(rand(4, 8)), [p.data.normal_() for p in model.parameters()]
        with launches() as seen:
            ours.update_parameters(model)
        theirs.update_parameters(model)
    found, expected = ours.state_dict(), theirs.state_dict()
    assert len(seen) <= 3 and found.pop("module.1.num_batches_tracked") == 3
    del expected["module.1.num_batches_tracked"]  # which PyTorch averages too, and rounds down
    torch.testing.assert_close(found, expected, check_device=False)


def test_an_average_of_16_bit_weights_moves():
    model = nn.Linear(8, 8, device=DEVICE, dtype=bf16)
    average = optim.EMA(model, 0.999)
    for value in (1, 2):
        model.weight.data.fill_(value)
        with launches(1):
            average.update_parameters(model)
    assert_same(average.module.weight, torch.full((8, 8), 1.001), exact=False)
    with pytest.raises(ValueError, match="differ in number or shape"):
        average.update_parameters(nn.Linear(8, 4))
