"""`python -m tritonops compare`. Most scripts run in this process, which is much quicker."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest

import tritonops
from tests.support import DEVICE, ROOT, launches
from tritonops.frontend.compare import child, command
from tritonops.frontend.compare.comparison import compare_runs

OPENING = f"""
import atexit, itertools, pathlib, sys, time
import torch
from torch import nn

def make():
    layers = nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(), nn.Linear(32, 4)
    return nn.Sequential(*layers).to("{DEVICE}")

def loss():
    return model(torch.randn(8, 16).to("{DEVICE}")).square().mean()

model = make()
"""
ADAM = "optimizer = torch.optim.Adam(model.parameters())\n"
LOOP = "for _ in range(99): loss().backward(); optimizer.step(); optimizer.zero_grad()\n"


class Stopped(BaseException):
    pass


def stop(record):
    raise Stopped(record)


def written(folder, body):
    path = folder / "train.py"
    path.write_text(OPENING + textwrap.dedent(body))
    return str(path)


def compared(folder, body, **options):
    script = [written(folder, body)]

    def run(request):
        plain = contextlib.nullcontext() if request.is_fused else tritonops.paused()
        with pytest.raises(Stopped) as stopped, plain:
            child.ScriptSession(child.ScriptRequest(request, script, **options), stop).run()
        return stopped.value.args[0]

    with launches(any_number=True) as seen:
        comparison = compare_runs(run, 2, None)
    assert seen or not comparison.agrees
    return comparison, comparison._runs[1], " ".join(str(comparison).split())


# With the results that each step has.
SCRIPTS = {
    "no optimiser": ("for _ in range(99): loss().backward()", 2),
    "inference": ("with torch.inference_mode():\n  for _ in range(99): loss()", 1),
    "accumulation": (ADAM + LOOP.replace("loss().backward();", "loss().backward();" * 2), 4),
    "two optimisers": (
        ADAM + "other = torch.optim.SGD(model.parameters())\n" + LOOP[:-1] + "; other.step()",
        2,
    ),
    "a scheduler and a hook": (
        ADAM + "torch.optim.lr_scheduler.StepLR(optimizer, 1)\n"
        "from torch.optim.optimizer import register_optimizer_step_post_hook as register\n"
        "with register(lambda *_: None):\n  " + LOOP,
        2,
    ),
    "a closure": (ADAM + "for _ in range(99): optimizer.step(lambda: loss().backward())", 2),
    "steps in backward": (
        ADAM + "model[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())\n"
        "for _ in range(99): loss().backward()",
        2,
    ),
    "an optimiser for each weight, in backward": (
        """
        def update(weight):
            optimizers[weight].step()
            optimizers[weight].zero_grad()
        optimizers = {x: torch.optim.Adam([x]) for x in model.parameters()}
        for x in optimizers: x.register_post_accumulate_grad_hook(update)
        for _ in range(99): loss().backward()""",
        2,
    ),
    "a reentrant checkpoint": (
        f"""{ADAM}for _ in range(99):
            x = torch.randn(8, 16).to("{DEVICE}").requires_grad_()
            y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True)
            y.square().mean().backward()
            optimizer.step()""",
        2,
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_where_a_step_ends(name, tmp_path):
    body, results = SCRIPTS[name]
    found, fused, text = compared(tmp_path, body)
    assert found.agrees and found.launches and found.peak_bytes, found
    assert [len(step.results) for step in fused.steps] == [results] * 2
    assert [len(step.gradients) for step in fused.steps] == [0 if name == "inference" else 6] * 2
    assert "called fuse_model on Sequential" in text and "ran to its end" not in text


def test_steps_that_a_scaler_skips_do_not_count(tmp_path):
    body = f"""{ADAM}scaler = torch.GradScaler("{DEVICE}")\nfor n in range(99):
        scaler.scale(loss() * (torch.inf if n < 2 else 1)).backward()
        scaler.step(optimizer); scaler.update(); optimizer.zero_grad()"""
    found, fused, _ = compared(tmp_path, body)
    assert [step.is_skipped for step in fused.steps] == [True, True, False, False]
    assert found.agrees and found.gradient_difference < 1e-4


def test_a_scripts_own_line_decides_what_is_fused(tmp_path):
    body = f"""import tritonops
report = tritonops.fuse_model(model, exclude="1")
teacher = make()
{ADAM}teacher(torch.randn(8, 16).to("{DEVICE}"))
assert "forward" not in vars(teacher)
{LOOP}"""
    found, fused, text = compared(tmp_path, body)
    assert found.agrees and "fuses its own models" in text, found
    assert "0.weight" not in fused.steps[0].gradients  # which is the teacher's
    assert "Sequential#2.0.weight" in fused.steps[0].gradients


def test_training_waits_for_a_late_optimiser(tmp_path):
    body = "for _ in range(12): loss()\n" + ADAM + LOOP
    assert "pass --training" in compared(tmp_path, body)[2]
    assert compared(tmp_path, body, waits_for_optimizer=True)[0].gradient_difference is not None


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (ADAM + "loss().backward()", 0, "ran to its end"),
        (ADAM + LOOP.replace("99", "3") + "loss()", 0, "A cost is missing"),
        (ADAM + "for _ in range(99): loss()", 0, "No optimiser stepped in 20 calls"),
        ("sys.exit()", 2, "called no model"),
        ("sys.exit(3)", 2, "it exited with 3"),
        ("loss(); 1 / 0", 2, "ZeroDivisionError"),
        (ADAM + LOOP.replace("99", "3") + "1 / 0", 2, "Both failed"),
        ("torch.seed(); loss()", 2, "has no seed"),
    ],
)
def test_scripts_that_end_early_or_never_step(body, status, words, tmp_path, monkeypatch):
    monkeypatch.setattr(child, "MOST_CALLS_IN_A_STEP", 20)
    found, _, text = compared(tmp_path, body)
    assert found.status == status and words in text, found


@pytest.mark.slow
def test_hugging_faces_trainer_with_lora_and_checkpoints(tmp_path):
    pytest.importorskip("peft")
    body = f"""
    import peft, transformers
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, vocab_size=96)
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    lora = peft.LoraConfig(lora_dropout=0.5, task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    data = [dict(input_ids=x, labels=x) for x in torch.randint(96, (99, 16))]
    arguments = transformers.TrainingArguments(
        "{tmp_path}/out", per_device_train_batch_size=2, gradient_accumulation_steps=2,
        gradient_checkpointing=True, use_cpu={DEVICE == "cpu"}, report_to=[], disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, train_dataset=data).train()
    """
    found, fused, _ = compared(tmp_path, body)
    assert found.agrees and found.launches[1] < found.launches[0], found
    assert len(fused.steps[0].gradients) == 4 and "loss (call 2)" in fused.steps[0].results
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "needs a script"),
        (["missing.py"], "missing.py is not a file"),
        (["--steps", "0", __file__], "at least 1"),
        (["--seed", "-1", __file__], "seed must be"),
    ],
)
def test_bad_command_lines(arguments, words, capsys):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    assert command.compare_script(parser.parse_args(arguments)) == 2
    assert words in capsys.readouterr().err


SAVING = """
def note(word):
    with open(sys.argv[2], "a") as log:
        print(word, file=log)

note("start")
atexit.register(note, "saved")
try:
    {}
except BaseException:
    note("saved")
finally:
    note("saved")
"""


def started(folder, body):
    script = written(folder, ADAM + SAVING.format(body))
    options = ["--simulator"] * (DEVICE == "cpu")
    arguments = ["-m", "tritonops", "compare", *options, script, "--steps", folder / "log"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_the_command_stops_each_run_before_it_can_save(tmp_path):
    process = started(tmp_path, f"import tritonops; tritonops.fuse_model(model)\n    {LOOP}")
    printed, errors = process.communicate(timeout=280)
    assert process.returncode == 0 and "The results agree." in printed, printed + errors
    plain, fused = next(x for x in printed.splitlines() if "Triton's" in x).split()[1:]
    assert int(plain) == 0 < int(fused)
    assert "happen twice" in errors
    assert (tmp_path / "log").read_text().split() == ["start", "start"]


def test_ctrl_c_ends_the_run_before_it_can_save(tmp_path):
    process = started(tmp_path, 'print("waiting", flush=True); time.sleep(30)')
    assert "waiting\n" in process.stderr
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    printed, errors = process.communicate(timeout=20)  # until the run has closed its pipe too
    assert (process.returncode, printed) == (130, ""), errors
    assert (tmp_path / "log").read_text().split() == ["start"]
