"""Runs the Python blocks and the `onnxshift` commands of each page, in order, and follows its links."""

import re
import shlex
import sys
import types

import numpy as np
import onnx
import pytest
from PIL import Image

from onnxshift import models
from tests.native.build import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs" / "recipes.md"  # test_recipes.py runs these, each with its own model
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def steps(markdown):
    for language, text in BLOCK.findall(markdown):
        if language == "python":
            yield text
        else:
            lines = (shlex.split(line, comments=True) for line in text.splitlines())
            yield from (words for words in lines if words[:1] == ["onnxshift"])


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != RECIPES and any(steps(page.read_text()))],
    ids=lambda page: page.name,
)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    for name in re.findall(r"^(?:import|from) (torch|timm|openvino)", page.read_text(), re.MULTILINE):
        pytest.importorskip(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    onnx.save(models.resnet((1, 3, 64, 64), 10, width=8, classes=10, dynamic=True), "model.onnx")
    (tmp_path / "photos").mkdir()
    for seed, name in enumerate(("photo.jpg", "photos/a.jpg", "photos/b.jpg")):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (90, 120, 3), np.uint8)).save(name)
    module = types.ModuleType("snippets")
    monkeypatch.setitem(sys.modules, "snippets", module)
    for index, step in enumerate(steps(page.read_text())):
        if isinstance(step, list):
            run(sys.executable, "-m", *step)
            continue
        script = (
            tmp_path / f"block_{index}.py"
        )  # onnxscript reads a function's source from its file, and its names from its module
        script.write_text(step)
        exec(compile(step, script, "exec"), vars(module))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
