"""Wrote tests/fixtures/format-1/release. It is run at commit ac538c0, and at no later one.

If a test here fails, the code has broken a promise: do not write the fixtures again. To add a case,
copy this folder into a checkout of ac538c0 with its own environment, and run there:

    python -m tests.release.write_fixtures
"""

import io
import json
import pickletools
import subprocess
import tarfile
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path

import torch

import trainprep
from tests.helpers import ROOT
from tests.release import interface
from tests.release.cases import ARCHIVE, CASES, FIXTURES, run, state_of
from tests.release.draws import DRAWS

#: Everything of trainprep's that the release leaves in a pickled model.
PICKLED = {
    "_cut.placeholder": "restored",
    "_cut.runtime": "CutForward FeedHook FetchHook HookedForward SkippedForward refuse_replicas",
    "_cut.surgery": "ApplyToPlaceholders IgnoreKeys ParametersOrPlaceholders",
    "_forwards": "EvalForward",
    "_modes": "PinnedTrain",
    "_pooling": "AppendedLinear HeadForward Pooling",
}


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def named_in(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        operations = pickletools.genops(archive.read("archive/data.pkl"))
    return {argument for code, argument, _ in operations if code.name == "GLOBAL"}


def files_of(case, folder):
    directory = run(case, folder)
    names = ("manifest.json", "recipe.yaml", "model.safetensors")
    files = {f"run/{name}": (directory / name).read_bytes() for name in names}
    with chdir(folder):
        model = trainprep.prepare(case.recipe).model
    files["model.pt"] = saved(model)
    files["expected.pt"] = saved({"outputs": case.outputs(model), "state": state_of(model)})
    for name, content in files.items():
        assert not any(bytes(path) in content for path in (folder, ROOT)), f"a path is in {name}"
    return files


def write_models():
    named = set()
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, case in CASES.items():
            with tempfile.TemporaryDirectory() as folder:
                files = files_of(case, Path(folder))
            named |= named_in(files["model.pt"])
            for file, content in files.items():
                member = tarfile.TarInfo(f"{name}/{file}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    wanted = {f"trainprep.core.{m} {n}" for m, names in PICKLED.items() for n in names.split()}
    found = {name for name in named if name.startswith("trainprep.core")}
    assert found == wanted, found ^ wanted


def write_json(name, entries):
    """One entry on each line."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (FIXTURES / f"{name}.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def main():
    assert Path(trainprep.__file__).is_relative_to(ROOT), "trainprep comes from another checkout"
    unchanged = ["git", "diff", "--quiet", "ac538c0", "--", "pipeline", "stages", "conf"]
    subprocess.run(unchanged, cwd=ROOT, check=True)
    FIXTURES.mkdir(exist_ok=True)
    draws = {
        name: {path: [round(x, 6) for x in values] for path, values in draw().items()}
        for name, draw in DRAWS.items()
    }
    write_json("init", draws)
    write_json("python", interface.python_names())
    write_json("recipe_keys", interface.recipe_keys())
    kinds = trainprep.stages.kinds()
    effects = {kind: trainprep.stages.stage_class(kind).effect for kind in kinds}
    write_json("command", {"flags": interface.flags(), "stages": effects})
    write_models()


if __name__ == "__main__":
    main()
