"""The libraries that people train with, unchanged but for the one line."""

import pytest
import torch
from torch.nn import functional as F

import tritonops
from tests import models
from tests.frontend.test_fuse_model import SPARED, TOKENS, llama
from tests.support import DEVICE, is_lazy, launches

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")


@pytest.fixture(autouse=True)
def no_accelerator_is_left():
    yield
    accelerate.state.AcceleratorState._reset_state(True)


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


class History(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.steps = []
        trainer.add_callback(self)

    def on_pre_optimizer_step(self, *_, model, **__):
        self.steps.append(gradients(model))


def trained(trainer, **options):
    history = History(trainer)
    trainer.train(**options)
    assert history.steps and all(x.any() for x in history.steps[-1].values())
    return history.steps


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
@pytest.mark.sweep(every=3)
def test_trl(kind, tmp_path):
    pytest.importorskip("trl")
    from tests.trainers import trainer

    report = tritonops.fuse_model(model := llama())
    with launches():
        found = trained(trainer(kind, model, tmp_path))
    models.assert_same_history(found, trained(trainer(kind, llama(), tmp_path)))
    assert report.fused["model.layers.0.mlp.act_fn", "silu"]


def test_trainer_with_accumulation_evaluation_resuming_and_our_optimiser(tmp_path):
    rows = [{"input_ids": x, "labels": x.where(x > 9, -100)} for x in torch.randint(96, (8, 16))]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"num_train_epochs": 1, "report_to": [], "use_cpu": DEVICE == "cpu"}
    settings |= {"per_device_eval_batch_size": 2, "save_steps": 1, "disable_tqdm": True}

    def trainer(model, module):
        options = {"optimizers": (module.AdamW(model.parameters(), eps=1e-3), None)}
        arguments = transformers.TrainingArguments(tmp_path / module.__name__, **settings)
        return transformers.Trainer(model, arguments, train_dataset=rows, **options)

    report = tritonops.fuse_model(model := llama())
    ours, theirs = trainer(model, tritonops.optim), trainer(llama(), torch.optim)
    models.assert_same_history(trained(ours), expected := trained(theirs))
    losses = (torch.tensor(x.evaluate(rows[:2])["eval_loss"]) for x in (ours, theirs))
    torch.testing.assert_close(*losses)
    assert report.fused["lm_head", SPARED] == 4 + 1 and "logits were stored" not in str(report)
    torch.testing.assert_close(*(x.predict(rows[:2]).predictions for x in (ours, theirs)))

    tritonops.fuse_model(model := llama())
    saved = str(tmp_path / "tritonops.optim/checkpoint-1")
    resumed = trained(trainer(model, tritonops.optim), resume_from_checkpoint=saved)
    models.assert_same_history(resumed, expected[1:])


def own_loss(model):
    logits = model(TOKENS).logits[:, :-1]
    return logits, F.cross_entropy(logits.flatten(0, 1), TOKENS[:, 1:].flatten())


@pytest.mark.slow
def test_accelerate_wraps_and_unwraps_forward_for_mixed_precision():
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu")

    def outcome(model):
        logits, loss = own_loss(model)
        accelerator.backward(loss)
        return logits, [{"loss": loss.detach(), **gradients(model)}]

    report = tritonops.fuse_model(model := llama())
    (logits, found), (_, expected) = (outcome(accelerator.prepare(m)) for m in (model, llama()))
    assert is_lazy(logits) and report.fused["lm_head", SPARED] == 1
    models.assert_same_history(found, expected, outcome(llama().double())[1])
    unwrapped = accelerate.utils.extract_model_from_parallel(model, keep_fp32_wrapper=False)
    torch.testing.assert_close(unwrapped(TOKENS).logits, llama()(TOKENS).logits)
