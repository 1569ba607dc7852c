"""What import-linter cannot say: a private name is imported only inside its own package."""

import ast

from tests.native.build import ROOT


def private_imports(text, package):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom | ast.Import):
            for alias in node.names:
                parts = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                parts = [part for part in parts if part]
                first = next((at for at, part in enumerate(parts) if part.startswith("_")), None)
                if first and parts[0] == "onnxshift" and package[:first] != parts[:first]:
                    yield ".".join(parts)


def test_no_package_imports_anothers_private_module():
    assert list(private_imports("from onnxshift.opset._nodes import present", ["onnxshift", "rewrite"]))
    found = {
        f"{path.relative_to(ROOT)}: {name}"
        for folder in ("onnxshift", "benchmarks", "models")
        for path in (ROOT / folder).rglob("*.py")
        for name in private_imports(path.read_text(encoding="utf-8"), list(path.relative_to(ROOT).parts[:-1]))
    }
    assert not found
