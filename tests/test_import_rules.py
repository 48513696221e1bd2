"""The architecture's rules, checked on the source."""

import ast
import sys

import pytest

from tests.helpers import ROOT, python

SOURCES = sorted([*ROOT.glob("pipeline/**/*.py"), *ROOT.glob("stages/**/*.py")])
CORE = [path for path in SOURCES if path.is_relative_to(ROOT / "pipeline/core")]
STAGES = [path for path in SOURCES if path.is_relative_to(ROOT / "stages")]
PROTOCOL = [path for path in SOURCES if path.is_relative_to(ROOT / "pipeline/_protocol")]

TRAVERSALS = {"modules", "children", "parameters", "buffers"}
TRAVERSALS |= {f"named_{name}" for name in TRAVERSALS}
RECORDERS = {
    "register_forward_hook",
    "register_forward_pre_hook",
    "TorchDispatchMode",
    "TorchFunctionMode",
}


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def beyond(path, *allowed):
    allowed = tuple(f"{name}." for name in (*sys.stdlib_module_names, "torch", *allowed))
    return [
        f"{path.relative_to(ROOT)}: {n}" for n in imports(path) if not f"{n}.".startswith(allowed)
    ]


def test_the_core_imports_torch_only():
    assert [name for path in CORE for name in beyond(path, "trainprep.core")] == []


def test_the_protocol_is_a_leaf():
    allowed = ("trainprep.core", "trainprep._protocol", "pydantic", "pydantic_core")
    assert [name for path in PROTOCOL for name in beyond(path, *allowed)] == []


def test_a_stage_imports_the_core_the_protocol_and_itself():
    allowed = ("trainprep.core", "trainprep._protocol", "pydantic", "safetensors")
    found = []
    for path in STAGES:
        own = path.relative_to(ROOT / "stages").parts[0].removesuffix(".py")
        found += beyond(path, *allowed, f"trainprep.stages.{own}")
    assert found == []


def bypasses_the_core(node):
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        name, arguments = node.func.attr, len(node.args)
        # Tree.children takes a node, and Stage.apply a model and a plan.
        return (name in TRAVERSALS and (name, arguments) != ("children", 1)) or (
            name,
            arguments,
        ) == ("apply", 1)
    name = getattr(node, "attr", None) or getattr(node, "id", None)
    return name in RECORDERS or (
        name in ("_modules", "_parameters", "_buffers") and isinstance(node, ast.Attribute)
    )


def test_only_the_core_iterates_over_a_model_or_records_a_forward():
    outside = [path for path in SOURCES if path not in CORE]
    found = [
        f"{path}:{node.lineno}"
        for path in outside
        for node in nodes(path)
        if bypasses_the_core(node)
    ]
    assert found == []
    assert any(map(bypasses_the_core, ast.walk(ast.parse("model.named_modules()"))))


def test_neither_the_core_nor_a_stage_prints():
    assert [
        path for path in CORE + STAGES for node in nodes(path) if getattr(node, "id", "") == "print"
    ] == []


@pytest.mark.slow
def test_heavy_libraries_load_only_where_they_are_needed(tmp_path):
    script = """
import sys
def loaded():
    heavy = "torch hydra pydantic pytorch_lightning lightning torchvision timm transformers".split()
    print(*sorted(sys.modules.keys() & heavy), file=sys.stderr)
from trainprep._cli import main
assert main(["--help"]) == 0
loaded()
import trainprep.core
loaded()
assert main(["+stages.verify.typo=1"]) == 2
trainprep.prepare({"defaults": [{"experiment": "example"}]})
assert main(["mode=plan"]) == 0
loaded()
"""
    done = python("-c", script, cwd=tmp_path, fresh=True)
    assert done.returncode == 0, done.stderr
    lines = done.stderr.splitlines()
    assert [*lines[:2], lines[-1]] == ["", "torch", "hydra pydantic torch"]
