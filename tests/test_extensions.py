"""The C++ module's build, in caches that are moved, damaged or read-only."""

import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import triton

from tritonops.runtime.native.extension import Extension


@pytest.fixture
def built():
    extension = Extension(lambda _: None)
    assert extension.get(waits=True), extension.failure
    return extension.library


@pytest.fixture
def elsewhere(built, tmp_path, monkeypatch):
    """An extension in an empty cache, whose build is a copy of the real one."""

    def build(command, **_):
        library = Path(command[-1])
        library.exists() or shutil.copy(built, library)
        return mock.Mock()

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(subprocess, "Popen", mock.Mock(side_effect=build))
    return Extension(lambda _: None)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_library_is_built_again(built, elsewhere, kept):
    content = built.read_bytes()
    elsewhere.library.parent.mkdir()
    elsewhere.library.write_bytes(content[: int(kept * len(content))])
    assert elsewhere.get(waits=True) and subprocess.Popen.call_count == 1
    assert elsewhere.library.read_bytes() == content


def test_a_cache_that_cannot_be_written_is_a_reason_and_no_error(elsewhere):
    with mock.patch.object(Path, "mkdir", side_effect=PermissionError("read-only")):
        assert elsewhere.get(waits=True) is None and "read-only" in elsewhere.failure


def test_inductor_moving_tritons_cache_moves_no_library(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    before = Extension(lambda _: None).library
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton/0"))
    assert Extension(lambda _: None).library == before


def test_a_cache_manager_with_no_folder(built):
    with triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = lambda *_, **__: object()
        assert Extension(lambda _: None).get(waits=True)
