"""The C++ module's build, in caches that are moved, damaged or read-only."""

import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import triton

from tritonops.runtime.native import build as build_module
from tritonops.runtime.native import extension as extension_module
from tritonops.runtime.native.extension import SOURCES, Extension, is_whole


@pytest.fixture
def built():
    extension = Extension(lambda _: None)
    assert extension.get(waits=True), extension.failure
    return extension.library


@pytest.fixture
def elsewhere(built, tmp_path, monkeypatch):
    """An extension in an empty cache, whose build is a copy of the real one."""

    def build(command, **_):
        library = Path(command[4])
        library.exists() or shutil.copy(built, library)
        return mock.Mock()

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    extension = Extension(lambda _: None)
    assert extension.library.is_relative_to(tmp_path)  # which asks the compiler for its version
    monkeypatch.setattr(subprocess, "Popen", mock.Mock(side_effect=build))
    return extension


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


def test_the_compiler_and_the_flags_are_in_the_key(tmp_path, monkeypatch):
    def library_with(name, version):
        (compiler := tmp_path / name).write_text(f"#!/bin/sh\necho {version}\n")
        compiler.chmod(0o755)
        monkeypatch.setenv("CXX", str(compiler))
        return Extension(lambda _: None).library

    libraries = [library_with("one", 1), library_with("other", 1), library_with("one", 2)]
    monkeypatch.setattr(extension_module, "FLAGS", ["-O1"])
    assert len({*libraries, library_with("one", 1)}) == 4


def test_a_library_serves_where_the_compiler_has_gone(built, monkeypatch):
    monkeypatch.setenv("CXX", "missing")
    assert Extension(lambda _: None).library.parent.name[:26] == built.parent.name[:26]
    assert is_whole(Extension(lambda _: None).library)


def test_a_build_that_failed_is_not_tried_again_until_that_is_asked_for(tmp_path, monkeypatch):
    (compiler := tmp_path / "c++").write_text('#!/bin/sh\n[ "$1" = --version ] && echo 12.0.0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    first, second, third = (Extension(lambda _: None) for _ in range(3))
    assert first.get(waits=True) is None and second.get(waits=True) is None
    assert first._build and not second._build and first.failure == second.failure
    assert (
        str(first.library.with_suffix(".log")) in first.failure and "Install" not in first.failure
    )
    third.forget_failure()
    with mock.patch.object(Extension, "_start_build") as start:
        third.get()
    assert start.call_count == 1


def test_missing_headers_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(extension_module, "has_python_headers", lambda: False)
    assert (extension := Extension(lambda _: None)).get(waits=True) is None
    assert "python3-dev" in extension.failure and "compiler" not in extension.failure


def test_each_kind_of_build_has_a_library_of_its_own(monkeypatch):
    def library_of(kind):
        monkeypatch.setenv("TRITONOPS_BUILD", kind)
        return Extension(lambda _: None).library

    assert library_of("") == library_of("unity") != library_of("incremental")
    with pytest.raises(ValueError, match="TRITONOPS_BUILD must be"):
        library_of("quick")


@pytest.mark.parametrize(
    ("edited", "stale"),
    [
        ("safety/barriers.cpp", {"barriers"}),
        ("recorder/executor.h", {"executor", "graph", "recording"}),
        ("base/prelude.h", {unit.stem for unit in SOURCES.rglob("*.cpp")}),
    ],
)
def test_an_edit_makes_stale_only_the_units_that_read_it(tmp_path, edited, stale):
    def digests(sources):
        units = build_module.units_in(sources)
        return {unit.stem: build_module.contents_digest(unit) for unit in units}

    copy = shutil.copytree(SOURCES, tmp_path / "csrc")
    with (copy / edited).open("a") as file:
        file.write("// An edit.\n")
    before, after = digests(SOURCES), digests(copy)
    assert {unit for unit in before if before[unit] != after[unit]} == stale


def test_one_unit_holds_all_that_rests_on_pytorchs_insides():
    inside = re.compile(r"unsafe[A-Z_]|_unsafe|_no_checks|_force_|vtable_|__has_include|GPUTrace::")
    files = [path for path in SOURCES.rglob("*.*") if inside.search(path.read_text())]
    assert {path.stem for path in files} == {"pytorch_internals"}
