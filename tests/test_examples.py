"""The examples, and every Python snippet and link in the README and the docs."""

import importlib
import re
import runpy

import pytest

import tritonops
from tests.support import DEVICE, ROOT, launches, small_stretches
from tritonops import registry


@pytest.mark.parametrize("name", ["gaussian_process", "eigh_backward", "lion", "flat_parameters"])
def test_example(name):
    with launches():
        importlib.import_module(f"examples.{name}").main(DEVICE)


@pytest.mark.parametrize("name", ["distil", "fine_tune"])
@pytest.mark.slow
def test_example_with_a_language_model(name):
    with launches():
        importlib.import_module(f"examples.{name}").main(DEVICE)


@pytest.mark.slow
def test_the_long_context_example():
    pytest.importorskip("bitsandbytes")
    with small_stretches(), launches():
        example = importlib.import_module("examples.long_context")
        # With under 59 tokens, the adapters' float32 sums would outweigh what chunks save.
        reports = example.main(DEVICE, length=1024 if DEVICE == "cuda" else 64, steps=1)
    assert reports[0].kernel_calls["forward, by chunks of rows"]


def test_demo(capsys):
    with launches():
        runpy.run_path(str(ROOT / "examples/demo.py"))
    assert ("simulator" in capsys.readouterr().out) == (DEVICE == "cpu")


def snippets(page):
    found = re.findall(r"(<!-- (\w+) -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for _, mark, code in found if mark != "fragment"]


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    if page.name == "simulator.md" and DEVICE != "cpu":
        pytest.skip("needs the simulator, which runs where there is no GPU")
    monkeypatch.setattr(registry, "_ops", dict(registry._ops))
    monkeypatch.chdir(tmp_path)
    code = "\n".join(snippets(page)).replace('"cuda"', f'"{DEVICE}"')
    # So that this also passes in a checkout that was not installed.
    backend = "tritonops.frontend.backend.compile_graph"
    importlib.import_module("tritonops.frontend.backend")
    (tmp_path / "page.py").write_text(code.replace('backend="tritonops"', f"backend={backend}"))
    try:
        with launches():
            runpy.run_path("page.py")
    finally:
        tritonops.disable()


def prose(page):
    """The page without its code blocks, where `#` starts a comment and `[i](x)` is a call."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    broken = [link for link in links if "://" not in link and not resolves(page, link)]
    assert not broken
