"""Every recipe, command and Python block of the manual is run."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest
import yaml

from tests.helpers import ROOT, STARTUP
from trainprep._cli import main
from trainprep._cli.arguments import _EPILOG
from trainprep._recipe import load_recipe

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(yaml|python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\S+\.(?:yaml|py))\n")


def run_command(line, capsys):
    """Run one `trainprep ...` line. A comment `# exits 1` states another status than 0."""
    words = shlex.split(line, comments=True)[1:]
    words, output = (words[:-2], words[-1]) if ">" in words else (words, None)
    status = re.search(r"#.*exits (\d)", line)
    capsys.readouterr()
    assert main(words) == (int(status[1]) if status else 0), line
    if output:
        Path(output).write_text(capsys.readouterr().out, encoding="utf-8")


def run_block(language, code, page, capsys):
    if named := FILE_NAME.match(code):
        Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
        Path(named[1]).write_text(code, encoding="utf-8")
    if language == "python":
        if not named:  # a module is run by the block that imports it
            exec(compile(code, page.__name__, "exec"), vars(page))
    elif language == "bash":
        for line in code.replace("\\\n", "").splitlines():
            if line.split(" ")[0] == "trainprep":
                run_command(line, capsys)
    elif not named:
        run_recipe(code)


def run_recipe(code):
    recipe = yaml.safe_load(code)
    if "model" in recipe or "defaults" in recipe:
        Path("block.yaml").write_text(code, encoding="utf-8")
        assert main(["block.yaml"]) == 0, code
    else:
        written = {name for name, stage in recipe.get("stages", {}).items() if stage is not None}
        assert written <= {step.name for step in load_recipe(recipe, handed_in=True).steps}, code


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", text):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings
            ], link
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(STARTUP))
    module = types.ModuleType(f"manual_{page.stem.replace('-', '_')}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for language, code in BLOCK.findall(text):
        run_block(language, code, module, capsys)


@pytest.mark.slow
def test_the_helps_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("my_models.py").write_text("from trainprep.models import SmallConvNet as Net\n")
    lines = re.findall(r"^  (trainprep.*?)(?:  |$)", _EPILOG, re.MULTILINE)
    assert len(lines) > 5
    for line in lines:
        run_command(line, capsys)
