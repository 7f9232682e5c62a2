"""Traces and plans on disk: a restart makes none, and no state of the files changes a result."""

import functools
import gzip
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from torch.nn import functional as F

import tritonops
from tests.support import ROOT, assert_matches_eager, leaves, run_python
from tritonops import progress
from tritonops.capture import analysis
from tritonops.dispatch.cache import Bounded
from tritonops.runtime import loading
from tritonops.runtime.disk import cache, files, versions
from tritonops.runtime.disk.records import Unstorable, from_text, to_text


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The cache is on, and empty."""
    monkeypatch.setenv("TRITONOPS_CACHE_MB", "8")
    monkeypatch.setattr(files, "folder", lambda: tmp_path / "plans")
    monkeypatch.setattr(files, "_evictor", files._Evictor())
    return tmp_path / "plans"


def norm(x, weight):
    return F.silu(x * x.pow(2).mean(-1, keepdim=True).rsqrt() * weight)


def restarted(function=norm, shape=(6, 32)):
    """What a call and its backward cost where nothing is known in memory. They must be right."""
    stopwatch = progress.Stopwatch()
    with mock.patch.multiple(analysis, _analyses=Bounded(), _lowered=Bounded()):
        inputs = leaves(shape, shape[-1:], dtype=torch.float32)
        assert_matches_eager(tritonops.fuse(function), function, *inputs, backward=None)
    return stopwatch.read()


def test_a_restart_traces_and_plans_nothing_at_any_length(folder):
    first = restarted()
    assert first.traces > 0 and first.plans == 2 and first.plans_from_disk == 0
    for shape in [(6, 32), (7, 32)]:
        again = restarted(shape=shape)
        assert (again.traces, again.plans, again.plans_from_disk) == (0, 0, 2)


def test_a_plan_whose_guards_fail_is_not_used(folder):
    restarted()
    assert restarted(shape=(6, 3000)).plans == 2
    assert restarted().plans == 0


SCRIPT = """
import json, sys, torch, tritonops
from pathlib import Path
from torch import nn
from torch.nn import functional as F
from tests.support import DEVICE, launches
from tritonops.runtime.disk import files

files.folder = lambda: Path(sys.argv[1])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(96, 32), nn.LayerNorm(32), nn.Linear(32, 96)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.25), nn.Linear(64, 32))

    def forward(self, tokens):
        x = self.embed(tokens)
        return F.cross_entropy(self.head(self.norm(x + self.mlp(x))), tokens)


torch.manual_seed(0)
model = Model().to(DEVICE)
report = tritonops.fuse_model(model)
with launches():
    (loss := model(torch.arange(24, device=DEVICE))).backward()
tracers = [name for name in ("sympy", "torch._dynamo") if name in sys.modules]
values = [loss.item(), *(x.grad.abs().sum().item() for x in model.parameters())]
print(json.dumps([report.compilation.traces, report.compilation.plans, tracers, values]))
"""


def test_another_process_imports_no_tracer_and_gets_the_same_bits(tmp_path):
    first, second = (
        json.loads(run_python("-c", SCRIPT, tmp_path, TRITONOPS_CACHE_MB="8")) for _ in range(2)
    )
    assert first[0] > 0 and first[1] > 0
    assert second == [0, 0, [], first[3]]


def cut_short(path, others):
    path.write_bytes(path.read_bytes()[:-9])


def emptied(path, others):
    path.write_bytes(b"")


def with_a_bit_flipped(path, others):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


def of_another_key(path, others):
    path.write_bytes(next(content for other, content in others.items() if other != path))


def with_other_data(path, others):
    lines = [
        path.name.removesuffix(".gz"),
        "[1, 2",
        '{"tuple":[1]}',
        "null",
        '{"os:system":["ls"]}',
    ]
    path.write_bytes(gzip.compress("\n".join(lines).encode()))


def made_a_folder(path, others):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize(
    "damage",
    [cut_short, emptied, with_a_bit_flipped, of_another_key, with_other_data, made_a_folder],
)
def test_damaged_files_are_done_without(folder, damage):
    first = restarted()
    contents = {path: path.read_bytes() for path in folder.iterdir()}
    for path in contents:
        damage(path, contents)
    again = restarted()
    assert (again.traces, again.plans_from_disk) == (first.traces, 0)
    assert restarted().traces == (first.traces if damage is made_a_folder else 0)
    assert not list(folder.glob("*.unfinished"))


def test_a_cache_that_cannot_be_written_is_still_read(folder):
    restarted()
    before = sorted(folder.iterdir())
    with mock.patch.object(Path, "write_bytes", side_effect=PermissionError):
        with mock.patch.object(os, "utime", side_effect=PermissionError):
            assert restarted().traces == 0
        assert restarted(lambda x, weight: x.tanh() * weight).plans == 2
    assert sorted(folder.iterdir()) == before


def test_a_plan_whose_kernel_has_left_tritons_cache_is_made_again(folder):
    restarted()
    with mock.patch.multiple(loading, _by_name={}, loaded={}, kernel_in_cache=lambda *_: None):
        again = restarted()
    assert (again.traces, again.plans) == (0, 2)


@pytest.mark.parametrize("position", range(len(versions._VERSIONS)))
def test_other_versions_share_nothing(folder, monkeypatch, position):
    first, changed = restarted(), list(versions._VERSIONS)
    changed[position] = "other"
    monkeypatch.setattr(versions, "_VERSIONS", tuple(changed))
    again = restarted()
    assert (again.traces, again.plans_from_disk) == (first.traces, 0)


@pytest.mark.parametrize("name", ["_gpu", "compiler_settings", "winners_on"])
def test_another_gpu_or_setting_shares_traces_and_no_plan(folder, monkeypatch, name):
    restarted()
    monkeypatch.setattr(versions, name, lambda *_: ("other",))
    again = restarted()
    assert (again.traces, again.plans, again.plans_from_disk) == (0, 2, 0)


def test_functions_of_one_name_that_differ_in_a_constant(folder):
    restarted(lambda x, weight: x.sin() * weight * 2)
    assert restarted(lambda x, weight: x.sin() * weight * 3).plans == 2


USERS_KERNEL = """
import sys, torch, triton, tritonops
from pathlib import Path
from tests.support import launches, rand
from tritonops.runtime.disk import files

files.folder = lambda: Path(__file__).with_name("plans")


@triton.jit
def helper(x):
    return x * {factor}


@tritonops.elementwise(name="scaled")
def scaled(x):
    return helper(x)


def as_exported(x):  # which names the op as it was then, whatever its source is now
    return torch.ops.tritonops.elementwise("scaled@earlier", [], "t", [x], [], [])[0]


x = rand(64)
for op in (scaled, as_exported):
    with launches(1):
        found = tritonops.fuse(lambda x: op(x.abs()) + 1)(x)
    torch.testing.assert_close(found, x.abs() * {factor} + 1)
"""


def test_an_edit_to_a_function_that_a_users_kernel_calls(tmp_path):
    script, counts = tmp_path / "script.py", []
    for factor in (2, 3):
        script.write_text(USERS_KERNEL.format(factor=factor))
        run_python(script, TRITONOPS_CACHE_MB="8")
        counts.append(len(list(tmp_path.glob("plans/*.gz"))))
    assert 0 < counts[0] < counts[1]


WRITER = """
import sys
from pathlib import Path
from tritonops.runtime.disk import files

files.folder = lambda: Path(sys.argv[1])
lines = [sys.argv[2] * 50_000] * 4
print(flush=True)
input()
for _ in range(300):
    files.write_lines("key", lines)
    assert len(set(read := files.read_lines("key"))) == 1 and len(read) == 4
"""


def test_ranks_that_write_one_key_at_once_each_read_a_whole_file(tmp_path):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    options["env"] = os.environ | {"TRITONOPS_CACHE_MB": "8"}
    ranks = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, x], **options) for x in "ab"]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        os.write(rank.stdin.fileno(), b"\n")
    for rank in ranks:
        rank.communicate()
    assert [rank.returncode for rank in ranks] == [0, 0]


def test_its_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setenv("TRITONOPS_CACHE_MB", "1")
    rng = random.Random(0)
    files.write_lines("used", ["answer"])
    for n in range(150):
        files.write_lines(f"key{n}", [rng.randbytes(20_000).hex()])
        os.utime(folder / f"key{n}.gz", ns=(n, n + 1))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 2**20
    assert files.read_lines("used") == ["answer"] and files.read_lines("key149")


def test_a_key_keeps_its_newest_answers(folder):
    def answer(n, work_out):
        return cache.load_or_compute(lambda: "key", lambda stored: stored == n, work_out)

    for n in range(cache.ANSWER_LIMIT + 1):
        answer(n, functools.partial(int, n))
    assert answer(1, pytest.fail) == 1 and answer(0, lambda: "evicted") == "evicted"


def test_zero_turns_it_off_and_other_words_are_errors(folder, monkeypatch):
    monkeypatch.setenv("TRITONOPS_CACHE_MB", "0")
    assert restarted().plans == 2 and not folder.exists()
    for wrong in ("-1", "1.5", "much"):
        monkeypatch.setenv("TRITONOPS_CACHE_MB", wrong)
        with pytest.raises(ValueError, match="TRITONOPS_CACHE_MB must be a whole number"):
            restarted()


def test_values_come_back_as_they_were():
    op = torch.ops.aten.add.Tensor
    values = (1, 1.0, True, -0.0, float("inf"), 2**70, "a\nb", None, b"\0", range(3), [(), []])
    values += (torch.bfloat16, torch.device("cpu"), op, triton.language.float32, frozenset([2, 1]))
    assert repr(from_text(to_text(values))) == repr(values)
    assert "\n" not in to_text(values)


@pytest.mark.parametrize(
    "text",
    [
        '{"function":["os:system"]}',
        '{"function":["runtime.disk.files:os"]}',
        '{"runtime.disk.files:Path":["."]}',
        '{"runtime.disk.files:_Evictor":[]}',
    ],
)
def test_a_file_holds_data_and_names_only_what_the_package_defines(text):
    with pytest.raises(Unstorable):
        from_text(text)
