"""Two ways to fit long sequences on one card: QLoRA under TRL, and full fine-tuning under Trainer.

Both checkpoint their layers and offload the checkpoints' inputs. See docs/memory.md.
"""

import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

import tritonops

TEXT = "A kernel that is bound by memory gets faster only by moving fewer bytes. "


def qlora(name, loading, samples, settings):
    four_bit = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=loading["dtype"])
    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=four_bit, **loading)
    settings = settings | {"gradient_checkpointing": False, "max_length": None}
    trainer = SFTTrainer(
        model,
        args=SFTConfig(optim="adamw_8bit", **settings),
        train_dataset=samples,
        peft_config=LoraConfig(r=32, target_modules="all-linear"),
    )
    trainer.model.activation_checkpointing_enable({"use_reentrant": False}, offload=True)
    # Quantised layers hide their matmuls, so their MLPs are named.
    return trainer, tritonops.fuse_model(trainer.model, chunk="mlp")


def full(name, loading, samples, settings):
    model = AutoModelForCausalLM.from_pretrained(name, **loading)
    model.activation_checkpointing_enable({"use_reentrant": False}, offload=True)
    report = tritonops.fuse_model(model)
    optimiser = tritonops.optim.AdamW(model.parameters(), 1e-5, max_grad_norm=1.0)
    arguments = TrainingArguments(max_grad_norm=0.0, **settings)  # the optimiser clips
    return Trainer(model, arguments, train_dataset=samples, optimizers=(optimiser, None)), report


def main(device, name="HuggingFaceTB/SmolLM2-135M-Instruct", length=16384, steps=2):
    """Returns each recipe's report."""
    is_gpu = device == "cuda"
    dtype = torch.bfloat16 if is_gpu else torch.float32
    # On a GPU, transformers would otherwise download kernels to stand in for PyTorch's.
    loading = {"dtype": dtype, "device_map": device, "use_kernels": False}
    tokens = AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    tokens = (tokens * length)[:length]
    samples = Dataset.from_dict({"input_ids": [tokens] * steps, "labels": [tokens] * steps})

    reports = []
    for recipe in (qlora, full):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"output_dir": folder, "per_device_train_batch_size": 1, "max_steps": steps}
            settings |= {"use_cpu": not is_gpu, "bf16": is_gpu, "save_strategy": "no"}
            trainer, report = recipe(name, loading, samples, settings | {"report_to": []})
            with report.measuring_peak():
                loss = trainer.train().training_loss
        print(f"{recipe.__name__}: loss {loss:.3f}", report.peak, sep="\n")
        reports.append(report)
    return reports


if __name__ == "__main__":
    if torch.cuda.is_available():
        main("cuda")
    else:  # where a sequence long enough for chunks would take hours
        tritonops.simulator.install()
        main("cpu", length=32)
