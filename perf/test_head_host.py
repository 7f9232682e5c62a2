"""Host time of a training step whose head has several chunks."""

import itertools

import pytest

from tritonops.fusion.chunks import executor

from .test_recorder import pair, stepper
from .timing import host_ratio

CHUNKS, CHUNK_ROWS = 8, 3


@pytest.mark.benchmark(group="host time of fused code")
def test_a_training_step_with_a_head_of_several_chunks(benchmark, monkeypatch, save):
    monkeypatch.setattr(executor, "CHUNK_ROWS", CHUNK_ROWS)
    monkeypatch.setattr(executor, "CHUNK_BYTES", 1)
    # One token in a sequence has no next one. Of more than 16, that is too few to be skipped.
    lengths = itertools.repeat(CHUNKS * CHUNK_ROWS)
    steps = [stepper("Llama", model, lengths) for model in pair("Llama")]
    label = f"a training step: Llama, with a head of {CHUNKS} chunks"
    save("recorder", label, **host_ratio(benchmark, *steps, 2))
