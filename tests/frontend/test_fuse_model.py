"""`fuse_model` on real models, with the libraries that people train them with."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import tritonops
from tests import causal_families, models
from tests.support import DEVICE, compilations, is_lazy, launches

SPARED = "linear, with no logits stored"
TOKENS = torch.randint(96, (2, 16), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def llama():
    torch.manual_seed(0)
    return models.llama(torch.float32)[0]


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def trained(model, tokens=TOKENS, **options):
    model.zero_grad()
    outputs = model(input_ids=tokens, labels=tokens, **options)
    outputs.loss.backward()
    return outputs.loss, [p.grad for p in model.parameters()]


def assert_trains_alike(change, *, spares_logits=True, **options):
    """Whether the change comes before `fuse_model` or after."""
    expected = trained(change(llama()), **options)
    early, late = change(llama()), llama()
    reports = [tritonops.fuse_model(model) for model in (early, late)]
    torch.manual_seed(0), models.llama(torch.float32)  # so that the change draws the same
    for model, report in zip((early, change(late)), reports, strict=True):
        with launches():
            torch.testing.assert_close(trained(model, **options), expected)
        ops = {op for _, op in report.fused}
        assert {"rsqrt", "silu", "cat"} <= ops and (SPARED in ops) == spares_logits


MODELS = [models.handwritten, models.llama, models.gpt2, models.bert, models.vit, models.t5]
MODELS += [models.mixture_of_experts, models.resnet, models.lstm]


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.sweep(every=3, always=[models.handwritten, models.llama])
def test_training(make):
    reports = []

    def fused(model):
        reports.append(tritonops.fuse_model(model))
        return model

    def build():
        model, loss_of = make()
        return model.eval() if make is models.t5 else model, loss_of  # T5 has dropout

    exact = models.train(models.in_float64(build), sgd)() if make is models.llama else None
    found, expected = models.train(build, sgd, wrap=fused)(), models.train(build, sgd)()
    models.assert_same_history(found, expected, exact)
    assert bool(reports[0].fused) == (make is not models.lstm)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("part, factor", [("weight", 2), ("norm", 0), ("1.input_layernorm", 1.1)])
def test_the_comparison_of_histories_can_fail(dtype, part, factor):
    def make():
        return models.llama(dtype)

    right = models.train(make, sgd)()
    exact = models.train(models.in_float64(make), sgd)() if dtype.itemsize == 2 else None
    wrong = [{name: x * factor if part in name else x for name, x in s.items()} for s in right]
    models.assert_same_history(right, right, exact)
    with pytest.raises(AssertionError, match=part):
        models.assert_same_history(wrong, right, exact)


def test_under_the_profiler():
    report = tritonops.fuse_model(model := llama())
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile, launches():
        found = trained(model)
        hidden = model.model(TOKENS).last_hidden_state
    torch.testing.assert_close(found, trained(llama()))
    assert not is_lazy(hidden) and report.fused["lm_head", SPARED] == 1
    assert {"aten::mm", "aten::embedding"} <= {event.key for event in profile.key_averages()}


@pytest.mark.parametrize("name", causal_families.NAMES)
@pytest.mark.slow
def test_every_causal_family(name):
    found = models.outcome_or_skip(causal_families, name)
    assert found["matches"], found


@pytest.mark.parametrize("name", ["gemma2", "cohere", "qwen3"])
@pytest.mark.sweep(every=3)
def test_caps_scales_and_a_familys_own_norms(name):
    found = causal_families.outcome(name)
    assert found["matches"] and found["logits"] and found["norms and activations"]


def test_layers_and_lengths_share_traces_and_kernels(traces):
    tritonops.fuse_model(model := llama())
    trained(model)
    model.config.num_hidden_layers = 5
    traces.reset_mock()
    tritonops.fuse_model(deeper := type(model)(model.config).to(DEVICE))
    with compilations() as compiled, launches():
        trained(deeper)
    trained(deeper, TOKENS[:, :11].contiguous())
    assert not compiled and not traces.called


def test_logits_are_right_whenever_they_are_read():
    plain, report = llama(), tritonops.fuse_model(model := llama())
    count = torch.tensor(7, device=DEVICE)
    found, expected = (m(TOKENS, labels=TOKENS, num_items_in_batch=count) for m in (model, plain))
    torch.testing.assert_close(found.loss, expected.loss)
    found.loss.backward(), sgd(model.parameters()).step()
    assert is_lazy(found.logits) and found.logits.shape == (2, 16, 96)
    torch.testing.assert_close(found.logits.tolist(), expected.logits.tolist())
    assert not is_lazy(found.logits) and SPARED not in str(report)

    model.load_state_dict(plain.state_dict()), model.zero_grad()
    for each in (model, plain):
        outputs = each(TOKENS, labels=TOKENS)
        (outputs.loss + outputs.logits.logsumexp(-1).square().mean()).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


CHANGES = {
    "in place": lambda model: nn.init.zeros_(model.lm_head.weight),
    "through .data": lambda model: model.lm_head.weight.data.mul_(0),
    "a new .data": lambda model: setattr(
        model.lm_head.weight, "data", torch.zeros(96, 32).to(DEVICE)
    ),
    "a cast": lambda model: model.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_logits_are_not_stale_after_the_head_has_changed(change):
    tritonops.fuse_model(model := llama())
    outputs = model(TOKENS, labels=TOKENS)
    CHANGES[change](model)
    assert is_lazy(outputs.logits)
    torch.testing.assert_close(outputs.logits, llama()(TOKENS).logits)


def test_a_hooked_head():
    def hooked(model):
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.roll(1, -1))
        return model

    assert_trains_alike(hooked, spares_logits=False)


@pytest.mark.parametrize("head", [["lm_head"], []])
@pytest.mark.sweep(every=2)
def test_lora(head):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj", *head], init_lora_weights=False)
    assert_trains_alike(lambda model: peft.get_peft_model(model, config))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.sweep(every=2)
def test_checkpointing(reentrant):
    def checkpointed(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    assert_trains_alike(checkpointed)
    report = tritonops.fuse_model(model := checkpointed(llama()))
    trained(model)
    calls = (report.fused + report.left).items()
    assert sum(n for key, n in calls if key[:2] == ("model.layers.0", "add")) >= 2


@pytest.mark.slow
def test_autocast():
    def plain():
        return models.llama(torch.float32)

    def make():
        model, loss_of = plain()
        return model, torch.autocast(DEVICE, torch.bfloat16)(loss_of)

    def fused(model):
        return tritonops.fuse_model(model) and model

    with launches():
        found = models.train(make, sgd, wrap=fused)()
    exact = models.train(models.in_float64(plain), sgd)()
    models.assert_same_history(found, models.train(make, sgd)(), exact)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.sweep(every=2)
def test_generation(mode, cache):
    report = tritonops.fuse_model(model := llama().eval())
    options = {"max_new_tokens": 4, "do_sample": False, "use_cache": True, "disable_compile": True}
    options |= {
        "cache_implementation": cache,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with launches(), mode():
        found, expected = (m.generate(TOKENS, **options) for m in (model, llama().eval()))
    torch.testing.assert_close(
        (found.sequences, found.logits), (expected.sequences, expected.logits)
    )
    assert report.fused["model.norm", "rsqrt"] == 4
    assert cache or report.fused["model.layers.0.self_attn", "cat"] == 2 * 4 + 3  # keys' cache too


@pytest.mark.parametrize("part", ["model.layers.0.mlp", ""])
@pytest.mark.sweep(every=2)
def test_torch_compile(part):
    tritonops.fuse_model(model := llama())
    model.get_submodule(part).compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(trained(model), trained(llama()))


def test_copies_a_second_call_and_undo():
    def attributes(model):
        return [(type(module), sorted(vars(module))) for module in model.modules()]

    model, plain = llama(), llama()
    first, report = tritonops.fuse_model(model), tritonops.fuse_model(model)
    assert "Nothing has run" in str(report) and [*model.state_dict()] == [*plain.state_dict()]
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    with launches(0):
        expected = trained(plain)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with launches():
            torch.testing.assert_close(trained(each.double().float().eval().train()), expected)
    assert report.fused["lm_head", SPARED] == 1 and report.bytes_saved > 0 and not first.fused
    assert "  model.layers.*.mlp.act_fn: silu x 2\n" in str(report)
    report.undo()
    assert attributes(model) == attributes(plain)
    with launches(0):
        trained(model)


def test_include_and_exclude():
    def fused_modules(**options):
        report = tritonops.fuse_model(model := llama(), **options)
        torch.testing.assert_close(trained(model), trained(llama()))
        return {module for module, _ in report.fused}

    mlp = type(llama().model.layers[0].mlp)
    assert fused_modules(include=[mlp], exclude="*.0") == {
        "model.layers.1.mlp",
        "model.layers.1.mlp.act_fn",
    }
    for error, options in {ValueError: {"exclude": ["mpl"]}, TypeError: {"include": [3]}}.items():
        with pytest.raises(error, match=next(iter(options))):
            tritonops.fuse_model(llama(), **options)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        tritonops.fuse_model(torch.sin)


@pytest.mark.slow
@pytest.mark.simulator
def test_new_lengths_of_a_recurrence_compile_nothing():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "state_size": 16, "vocab_size": 96}
    model = transformers.MambaForCausalLM(transformers.MambaConfig(**sizes))
    tritonops.fuse_model(model)

    def kernels_for(lengths):
        with compilations() as compiled, launches(), tritonops.simulator.dry():
            for length in lengths:
                tokens = torch.zeros(2, length, dtype=torch.long)
                model(tokens, labels=tokens, use_cache=False).loss.backward()
        return compiled

    assert kernels_for([301, 256, 412])
    assert not kernels_for([333, 487, 365, 500, 448, 277])
