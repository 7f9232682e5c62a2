"""Our C++ module is built once, in the background, and kept in Triton's cache."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
import triton

from ... import progress
from ..forking import at_fork

SOURCES = Path(__file__).parents[1] / "csrc"
BUILDING = "building its C++ module, which takes up to a minute, and is kept"
# Hidden symbols let the compiler inline across units, and reach thread-local variables quickly.
FLAGS = ["-std=c++20", "-fvisibility=hidden", "-g0", "-w", "-DNDEBUG"]


def build_options() -> list[str]:
    """For build.py: the kind of build, and then the compiler's flags."""
    kind = os.environ.get("TRITONOPS_BUILD") or "unity"
    if kind not in ("unity", "incremental"):
        raise ValueError(f"TRITONOPS_BUILD must be 'unity' or 'incremental', got {kind!r}")
    return [kind, *FLAGS, "-O2" if kind == "unity" else "-O0"]


def cache_folder() -> Path:
    """Triton's, unless Inductor has moved that into its own, as it does when it first compiles."""
    folder, inductors = Path(triton.knobs.cache.dir), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    is_moved = inductors and folder.parent == Path(inductors, "triton")
    return Path(triton.knobs.cache.get_triton_dir("cache")) if is_moved else folder


def is_whole(library: Path) -> bool:
    """A library ends in its own checksum, since loading a damaged one can kill the process."""
    content = library.read_bytes() if library.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def compiler_name() -> str:
    return os.environ.get("CXX", "c++")


def has_python_headers() -> bool:
    return Path(sysconfig.get_path("include"), "Python.h").exists()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _wait_for(build: subprocess.Popen[bytes]) -> None:
    with progress.waiting(BUILDING):
        while build.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                build.wait(timeout=1)
            progress.still_waiting(BUILDING)


class Extension:
    """`prepare` is given the module before anyone else."""

    def __init__(self, prepare: Callable[[ModuleType], None]) -> None:
        self.prepare = prepare
        self.module: ModuleType | None = None
        self.failure = ""  # why there will be no module
        self._build: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    @functools.cached_property
    def library(self) -> Path:
        versions = torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")
        files = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cpp"))
        sources = [path.read_bytes() for path in files]
        prefix = f"tritonops-{_digest(sources, versions, build_options())}"
        name = "tritonops_native.so"
        if (compiler := shutil.which(compiler_name())) is None:
            # As in an image that was built with a compiler, and shipped without it.
            built = sorted(cache_folder().glob(f"{prefix}-*/{name}"))
            return built[0] if built else cache_folder() / prefix / name
        version = subprocess.run([compiler, "--version"], capture_output=True).stdout
        tools = _digest(os.path.realpath(compiler), version, has_python_headers())
        return cache_folder() / f"{prefix}-{tools}" / name

    def forget_failure(self) -> None:
        """So that a build that failed in an earlier process is tried again."""
        with contextlib.suppress(OSError):  # there is none, or the cache is read-only
            self.library.with_suffix(".failed").unlink()

    def get(self, waits: bool = False) -> ModuleType | None:
        """The module, if it is ready. The first call starts its build."""
        if not self.module and not self.failure and self._lock.acquire(blocking=waits):
            try:
                if not self.module and not self.failure:
                    self._advance(waits)
            # Such as a cache that is read-only, or another library that has our dispatch key.
            except (OSError, ImportError, RuntimeError) as error:
                self.failure = f"it could not be built and loaded: {error}"
            finally:
                self._lock.release()
        return self.module

    def _advance(self, waits: bool) -> None:
        if self._build is None:
            if is_whole(self.library):
                return self._load()
            if obstacle := self._obstacle():
                self.failure = obstacle
                return
            self._build = self._start_build()
        if waits:
            _wait_for(self._build)
        if self._build.poll() is None:
            return
        if is_whole(self.library):
            return self._load()
        self.failure = self._failed_build()

    def _obstacle(self) -> str | None:
        """Why no build is to be started."""
        if not shutil.which(compiler_name()):
            return f"{compiler_name()} was not found. Install a C++ compiler, such as g++"
        if not has_python_headers():
            return "Python.h was not found. Install Python's headers, such as python3-dev"
        return self._failed_build() if self.library.with_suffix(".failed").exists() else None

    def _failed_build(self) -> str:
        log = self.library.with_suffix(".log")
        return f"it did not build: see {log}. `python -m tritonops` tries again"

    def _start_build(self) -> subprocess.Popen[bytes]:
        self.library.parent.mkdir(parents=True, exist_ok=True)
        if self.library.exists() and not is_whole(self.library):
            self.library.unlink(missing_ok=True)
        script = Path(__file__).with_name("build.py")
        command = [sys.executable, "-P", script, SOURCES, self.library, *build_options()]
        with self.library.with_suffix(".log").open("a") as log:
            return subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that Ctrl-C in a notebook leaves it be
            )

    def _load(self) -> None:
        spec = importlib.util.spec_from_file_location(self.library.stem, self.library)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self.prepare(module)
        self.module = module
