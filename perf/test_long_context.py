"""The peak memory of checkpointed steps on long sequences. long_context.py counts each."""

import json
import subprocess
import sys

import pytest

from .long_context import LLAMA_8B, MAMBA, NO_OPTION, TILED, TRAININGS, WAYS

pytestmark = [pytest.mark.simulator, pytest.mark.slow]
CARD_BYTES = 22 * 10**9
# With the checkpoints' inputs offloaded, the peak is one layer's, however many there are.
ONE_LAYERS_PEAK = "--layers=2", "--offload"


def counted(*args):
    command = [sys.executable, "-m", "perf.long_context", *map(str, args)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def line_through(training, way):
    """The peak in bytes at no tokens, and for each further one.

    The lengths are long enough that the head's weight does not set the peak, and for whoever stores
    the logits, short enough that those can be allocated.
    """
    short = 8192 if way == "eager" else 65536
    found = counted(LLAMA_8B, training, way, short, 2 * short, *ONE_LAYERS_PEAK)
    low, high = (found[str(count)]["peak"] for count in (short, 2 * short))
    return 2 * low - high, (high - low) / short


@pytest.mark.parametrize(
    ("training", "way"),
    [(x, way) for x in TRAININGS for way in WAYS if way != NO_OPTION or x == "QLoRA"],
)
def test_each_further_token(training, way, save):
    base, per_token = line_through(training, way)
    figures = {"bytes": per_token}
    if training == "QLoRA":
        resident = counted(LLAMA_8B, training, "eager")["resident"]
        figures["tokens"] = int((CARD_BYTES - resident - base) / per_token)
        if way == "fuse_model":
            count = figures["tokens"] = figures["tokens"] // 1000 * 1000
            found = counted(LLAMA_8B, training, way, count, *ONE_LAYERS_PEAK)
            assert resident + found[str(count)]["peak"] <= CARD_BYTES
    save("each token", training, **{way: figures})


@pytest.mark.parametrize("way", ["eager", "Liger", TILED, "fuse_model"])
@pytest.mark.parametrize("model", ["Llama 3.2 1B", "Qwen3 0.6B", "Gemma 2B"])
def test_a_checkpointed_step(model, way, save):
    # Gemma's logits would be one allocation of 34 GB, which a small machine refuses.
    stores_too_much = model == "Gemma 2B" and way == "eager"
    counts = [8192] if stores_too_much else [8192, 32768]
    found = counted(model, "full", way, *counts)
    for count in counts:
        save("long context", f"{model}, {count:,} tokens", **{way: found[str(count)]})


@pytest.mark.parametrize("way", ["eager", "fuse_model"])
def test_mambas_pytorch_path(way, save):
    found = counted(MAMBA, "full", way, 8192, "--layers=2", "--sequences=64")
    save("long context", "2 layers of Mamba, 64 x 128 tokens", **{way: found["8192"]})
