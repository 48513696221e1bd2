"""The architecture's rules, checked on the source."""

import ast
import graphlib
import re
import sys
from functools import cache

import pytest

from tests.helpers import ROOT, python
from trainprep import core, stages


def dotted(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    return name.replace("pipeline", "trainprep", 1) if name[0] == "p" else f"trainprep.{name}"


FILES = sorted([*ROOT.glob("pipeline/**/*.py"), *ROOT.glob("stages/**/*.py")])
SOURCES = {dotted(path): ast.parse(path.read_bytes()) for path in FILES}

#: Each may import only those before it.
LAYERS = (
    "_compat core _protocol stages conf _data data models schedules tasks _resolvers _recipe _run"
)
LAYERS = f"{LAYERS} _report _storage _prepare _lightning _training _cli __main__".split()


def within(name, *packages):
    return f"{name}.".startswith(tuple(f"{package}." for package in packages))


def modules(*packages):
    found = [name for name in SOURCES if within(name, *(f"trainprep.{p}" for p in packages))]
    assert found or not packages, "a rule about no module holds whatever the source does"
    return found


@cache
def imports(module):
    """All that a module imports: at its top, in functions, and for type checkers."""
    found = set()
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            found.update(f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)
    return found


def own_imports(module):
    names = (name for name in imports(module) if within(name, "trainprep"))
    homes = {name if name in SOURCES else name.rpartition(".")[0] for name in names}
    return homes - {"trainprep", module}


def beyond(module, *allowed):
    allowed = (*sys.stdlib_module_names, "typing_extensions", "torch", *allowed)
    return [f"{module}: {name}" for name in imports(module) if not within(name, *allowed)]


def places(is_wrong, *homes):
    """Where a node outside `homes` is wrong."""
    return [
        f"{module}:{node.lineno} {ast.unparse(node)[:60]}"
        for module in SOURCES.keys() - set(modules(*homes))
        for node in ast.walk(SOURCES[module])
        if is_wrong(node)
    ]


def name_of(node):
    if isinstance(node, (ast.Attribute, ast.Name, ast.alias)):
        return getattr(node, "attr", None) or getattr(node, "id", None) or node.name
    return None


def catches(is_wrong, code):
    return any(map(is_wrong, ast.walk(ast.parse(code))))


def test_imports_point_one_way():
    def level(module):
        return LAYERS.index(module.split(".")[1])

    graph = {module: own_imports(module) for module in SOURCES if module != "trainprep"}
    assert [(m, other) for m in graph for other in graph[m] if level(other) > level(m)] == []
    graphlib.TopologicalSorter(graph).prepare()  # raises for a cycle


def test_the_core_imports_torch_only():
    allowed = ("trainprep.core", "trainprep._compat.torch", "trainprep._compat.lightning")
    allowed += ("trainprep._compat.transformers", "trainprep._compat.shards")
    found = [name for module in modules("core") for name in beyond(module, *allowed)]
    assert found == ["trainprep.core._regex: regex"]  # on first use, for its time limit


def test_the_protocol_is_a_leaf():
    allowed = ("trainprep.core", "trainprep._protocol", "pydantic", "pydantic_core")
    assert [name for module in modules("_protocol") for name in beyond(module, *allowed)] == []


def test_a_stage_imports_the_core_the_protocol_and_itself():
    allowed = ("trainprep.core", "trainprep._protocol", "trainprep._compat.torch")
    allowed += ("trainprep._compat.shards",)
    allowed += ("pydantic", "safetensors")
    found = []
    for module in modules("stages"):
        found += beyond(module, *allowed, ".".join(module.split(".")[:3]))
    assert found == []


def imported_with(module):
    """All that importing a module imports. A stage's `__init__` is not run for its options."""
    found, pending = set(), [module]
    while pending:
        if (name := pending.pop()) in found:
            continue
        found.add(name)
        is_stage = within(parent := name.rpartition(".")[0], "trainprep.stages")
        pending += [parent] if parent and not is_stage else []
        for node in SOURCES[name].body if name in SOURCES else ():
            if isinstance(node, ast.Import):
                pending += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                pending += [f"{node.module}.{alias.name}" for alias in node.names]
                is_file = f"{node.module}.{node.names[0].name}" in SOURCES
                pending += [] if is_file else [node.module]
    return found


def test_a_recipe_is_checked_without_torch():
    """So a kind's keys are `XOptions` in its own `options.py`, and need no torch there."""
    options = [stages.stage_class(kind).Options for kind in stages.kinds()]
    for kind, keys in zip(stages.kinds(), options, strict=True):
        cls = stages.stage_class(kind)
        assert keys.__name__ == f"{cls.__name__}Options"
        assert keys.__module__ == f"{cls.__module__}.options"
    early = ["trainprep._cli.launch", "trainprep._cli.sweep", *(o.__module__ for o in options)]
    lazy = {"trainprep._protocol.Context", "trainprep._protocol.Stage"}
    heavy = {"torch", "pytorch_lightning", *lazy, *(f"trainprep.core.{n}" for n in core.__all__)}
    assert [(module, name) for module in early for name in imported_with(module) & heavy] == []
    assert "torch" in imported_with("trainprep.stages._init")


def test_nothing_reaches_into_a_stage():
    outside = SOURCES.keys() - {"trainprep", *modules("stages")}
    inside = set(modules("stages")) - {"trainprep.stages"}
    assert [(m, other) for m in outside for other in own_imports(m) & inside] == []


def test_no_file_of_the_core_serves_one_stage_alone():
    users = {module: set() for module in modules("core") if not is_package(module)}
    for module in SOURCES.keys() - set(modules("core")) | {"trainprep.core"}:
        user = ".".join(module.split(".")[:3]) if module in modules("stages") else "the rest"
        pending = set(own_imports(module))
        while pending:
            if (used := pending.pop()) in users and user not in users[used]:
                users[used].add(user)
                pending |= own_imports(used)
            elif used in modules("core") and is_package(used):
                pending |= own_imports(used) - {"trainprep.core"}
    pickled = modules("core._cut", "core._forwards", "core._modes", "core._pooling")
    lone = {m: who for m, who in users.items() if len(who) < 2 and "the rest" not in who}
    assert {module: who for module, who in lone.items() if module not in pickled} == {}


def is_package(module):
    return any(other.startswith(f"{module}.") for other in SOURCES)


TRAVERSALS = {"modules", "children", "parameters", "buffers"}
TRAVERSALS |= {f"named_{name}" for name in TRAVERSALS}


def test_only_the_core_iterates_over_a_model():
    def iterates(node):
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
            return False
        # Tree.children takes a node, and Stage.apply a model and a plan.
        call = node.func.attr, len(node.args)
        return (call[0] in TRAVERSALS and call != ("children", 1)) or call == ("apply", 1)

    assert places(iterates, "core", "_compat") == []
    assert catches(iterates, "model.named_modules()")


def test_a_forward_is_watched_only_through_the_tracer():
    def hooks(node):
        return bool(re.fullmatch(r"register_(module_)?forward_(pre_)?hook", name_of(node) or ""))

    def is_mode(node):
        return (name_of(node) or "").endswith(("DispatchMode", "FunctionMode"))

    assert places(hooks, "core._trace.tracer") == []
    # A constructor is no forward.
    compat = "_compat.torch", "_compat.shards"
    assert places(is_mode, "core._trace.tracer", "core._construct", *compat) == []
    assert catches(hooks, "layer.register_forward_pre_hook(f)")
    assert catches(is_mode, "class Mine(TorchFunctionMode): pass")


@pytest.mark.parametrize(
    ("names", "home"),
    [
        ({"tensors_in", "map_tensors"}, "core._values"),
        ({"Snapshot", "kept_attributes"}, "core._trace.snapshot"),
        ({"difference"}, "core._trace.compare"),
    ],
)
def test_a_shared_job_is_defined_once(names, home):
    def defines(node):
        return isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name.lstrip("_") in names

    assert places(defines, home) == []
    assert len(places(defines)) == len(names)


@pytest.mark.parametrize(
    ("names", "home"),
    [
        ({"tree_leaves", "tree_flatten", "tree_map", "tree_map_only"}, "core._values"),
        ({"allclose", "assert_close"}, "core._trace.compare"),
        ({"get_state", "getstate", "bit_generator"}, "core._trace.snapshot core._random"),
        ({"fork", "Popen", "subprocess", "waitpid", "Process"}, "_cli.processes"),
    ],
)
def test_a_shared_job_is_not_done_another_way(names, home):
    def uses(node):
        return name_of(node) in names

    # Init builds the states of its own generators.
    assert places(uses, *home.split(), "stages._init.draws") == []


def test_only_the_table_lists_activations():
    def lists(node):
        items = getattr(node, "elts", None) or getattr(node, "keys", None) or ()
        words = {item.value for item in items if isinstance(item, ast.Constant)}
        return len(words & {"relu", "gelu", "silu", "sigmoid", "hardsigmoid", "softmax"}) > 1

    assert places(lists, "core._layers.activations", "core._layers.traits") == []
    assert catches(lists, "SMOOTH = ('gelu', 'silu')")


def test_only_the_table_knows_how_a_weight_is_laid_out():
    def knows(node):
        word = node.value if isinstance(node, ast.Constant) else None
        return word in ("Conv1D", "num_experts", "is_transposed")

    assert places(knows, "core._layers") == []


@cache
def own_private_names():
    """The private attributes and methods that the source itself defines."""
    nodes = [node for tree in SOURCES.values() for node in ast.walk(tree)]
    stored = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    names = {node.attr for node in stored if name_of(node.value) == "self"}
    return names | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}


def test_what_is_private_to_a_library_is_in_its_compat_file():
    frames = {"currentframe", "_getframe", "f_back", "f_locals", "f_code", "tb_frame", "walk_tb"}
    standard = {"_exit", "_fields", "_make", "_replace", "_asdict"}

    def is_private(name):
        return name.startswith("_") and not name.endswith("__") and name not in standard

    def reaches_in(node):
        if isinstance(node, ast.Attribute):
            return node.attr in frames or (
                is_private(node.attr) and node.attr not in own_private_names()
            )
        if isinstance(node, ast.Subscript):
            key = node.slice
        elif isinstance(node, ast.Call) and name_of(node.func) in ("getattr", "hasattr", "setattr"):
            key = node.args[1]
        else:
            return False
        word = key.value if isinstance(key, ast.Constant) else None
        return isinstance(word, str) and is_private(word) and not word.endswith("_")

    assert places(reaches_in, "_compat") == []
    assert catches(reaches_in, "trainer.fit_loop._data_source")
    assert catches(reaches_in, "vars(module)['_parameters']")
    outside = SOURCES.keys() - set(modules("_compat"))
    foreign = ((m, name) for m in outside for name in imports(m) if not within(name, "trainprep"))
    assert [(m, name) for m, name in foreign if any(map(is_private, name.split(".")))] == []


def test_nothing_branches_on_the_text_of_an_error():
    """Where a library tells its errors apart by their text alone, its compat file reads that."""

    def is_text(node):
        return bool(re.match(r"str\((error|mistake|problem)\b", ast.unparse(node)))

    def branches(node):
        if isinstance(node, ast.Compare):
            return any(map(is_text, (node.left, *node.comparators)))
        if isinstance(node, ast.Call) and name_of(node.func) in ("startswith", "endswith"):
            return is_text(node.func.value)
        return False

    assert places(branches, "_compat") == []
    assert catches(branches, "'FakeTensor' in str(error)")


def test_only_the_reports_and_the_command_print():
    assert places(lambda node: name_of(node) == "print", "_report", "_cli") == []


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
import trainprep
trainprep.core.walk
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
