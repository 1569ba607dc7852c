"""With no usable ONNX Runtime, each entry point says in one line what to run."""

import json
import os
import rlcompleter
import sys

import onnx
import pytest

import onnxshift
from onnxshift import cli, models
from tests.native.build import ROOT, run

# Hides the real runtime and its metadata, leaving only what the working folder holds.
ISOLATE = """
import contextlib, importlib.machinery, importlib.metadata, io, json, sys

class Finder:
    def find_spec(name, path, target=None):
        if name != "onnxruntime":
            return None
        if spec := importlib.machinery.PathFinder.find_spec(name, ["."]):
            return spec
        raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Finder)
importlib.metadata.distributions = lambda: importlib.metadata.Distribution.discover(path=["."])
import onnxshift
"""
TRY_NAMES = """
failures = {}
for name in {*onnxshift.__all__, "analysis"}:
    try:
        onnxshift.register(None) if name == "register" else getattr(onnxshift, name)
    except onnxshift.OnnxShiftError as error:
        failures[name] = str(error)
assert onnxshift.lower(onnxshift.optimize("m.onnx")).graph.node
print(json.dumps(failures))
"""
TRY_COMMANDS = """
from onnxshift import cli
failures = {}
for command in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        cli.main(command.split())
    failures[command] = printed.getvalue()
print(json.dumps(failures))
"""
ARGUMENTS = {
    **dict.fromkeys(["optimize", "lower", "antialias", "quantize"], "m.onnx -o out.onnx"),
    **dict.fromkeys(["shift", "offsets"], "m.onnx --image m.onnx"),
    "bench": "m.onnx",
}
MISSING = "ONNX Runtime is not installed: run `pip install onnxruntime`, or `pip install onnxruntime-gpu`"


def failures(folder, script, *arguments):
    onnx.save(models.blur_pool((1, 2, 5, 5)), folder / "m.onnx")
    env = os.environ | {"PYTHONPATH": str(ROOT), "ONNXSHIFT_DEBUG": ""}
    printed = run(sys.executable, "-c", ISOLATE + script, *arguments, cwd=folder, env=env)
    return json.loads(printed.splitlines()[-1])


def test_each_name_that_needs_the_runtime_says_so_and_the_others_work(tmp_path):
    found = failures(tmp_path, TRY_NAMES)
    assert set(found) == {"InferenceSession", "analysis", "patch", "quantize", "register", "unpatch"}
    assert set(found.values()) == {f"{MISSING} for an NVIDIA card"}


def test_tab_completion_lists_the_public_names_and_needs_no_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxshift.torch", None)
    monkeypatch.delitem(vars(onnxshift), "torch", raising=False)
    completed = rlcompleter.Completer({"o": onnxshift}).attr_matches("o.")
    assert {name[2:].rstrip("()") for name in completed} == {*onnxshift.__all__, "analysis"}


def test_each_command_says_so_and_its_help_works(tmp_path):
    names = [command.callback.__name__ for command in cli.app.registered_commands]
    commands = [f"{name} {ARGUMENTS.get(name, '')}" for name in names]
    helps = [f"{name} --help" for name in names]
    expected = dict.fromkeys(commands, f"error: {MISSING} for an NVIDIA card\n") | dict.fromkeys(helps, "")
    assert failures(tmp_path, TRY_COMMANDS, *commands, *helps) == expected


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        (
            {"__init__.py": "__version__ = '1.9.2'"},
            "1.20 or newer, and this is 1.9.2: run `pip install --upgrade",
        ),
        ({"capi/cuda.so": ""}, "is uninstalled: run `pip install --force-reinstall --no-deps"),
        ({}, "is uninstalled: run `pip install --force-reinstall --no-deps"),
    ],
    ids=["too old", "gutted", "gone"],
)
def test_an_unusable_runtime_is_named(files, advice, tmp_path):
    files = {f"onnxruntime/{name}": text for name, text in files.items()}
    files["onnxruntime_directml-1.0.dist-info/METADATA"] = "Name: onnxruntime-directml"
    files["onnxruntime_directml-1.0.dist-info/top_level.txt"] = "onnxruntime"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert failures(tmp_path, TRY_COMMANDS, "info")["info"].endswith(f"{advice} onnxruntime-directml`\n")
