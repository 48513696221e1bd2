"""The command's arguments, its help and its exit statuses."""

import argparse
import textwrap
from collections.abc import Sequence
from pathlib import Path

from trainprep import __version__, conf

PASSED, FAILED, WRONG_RECIPE, CRASHED = range(4)

_DESCRIPTION = """\
Build, initialise, cut and verify a PyTorch model from one recipe.
Without a file it runs a packaged example."""

_EPILOG = """\
examples:
  trainprep                                      the packaged example
  trainprep --copy example > recipe.yaml         its recipe, to edit
  trainprep --new my_models.Net > mine.yaml      a starter recipe for your own model
  trainprep recipe.yaml mode=inspect             the paths and families that rules can name
  trainprep recipe.yaml mode=plan                what each rule would touch, without weights
  trainprep recipe.yaml seed=1 stages.prune=null     change a key, switch a stage off
  trainprep recipe.yaml +stages.verify.batches=4     add a key
  trainprep -m stages.init.rules.convs.scheme=kaiming_normal,orthogonal seed=0,1
                                                 a sweep of four jobs

modes:
  mode=prep      run the stages and save the model (the default)
  mode=fit       the same, then train
  mode=test      evaluate the run or checkpoint in ckpt_path=... on the test data
  mode=plan      show what the stages would do
  mode=inspect   show the model; filter with inspect.type=conv or inspect.path=layer1

packaged groups, chosen as in model=resnet18 or stage=no_dropout:
{groups}

exit status:
  0 passed, 1 a check or a job of a sweep failed, 2 the recipe is wrong, 3 anything else"""


def packaged_groups() -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for file in sorted(Path(conf.__file__).parent.glob("*/*.yaml")):
        groups.setdefault(file.parent.name, []).append(file.stem)
    return groups


def _parser() -> argparse.ArgumentParser:
    groups = "\n".join(
        textwrap.fill(
            ", ".join(names), 96, initial_indent=f"  {group:<12}", subsequent_indent=" " * 14
        )
        for group, names in packaged_groups().items()
    )
    parser = argparse.ArgumentParser(
        "trainprep",
        usage="trainprep [RECIPE.yaml] [key=value ...] [options]",
        description=_DESCRIPTION,
        epilog=_EPILOG.format(groups=groups),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    add("--version", action="version", version=f"trainprep {__version__}")
    one = parser.add_mutually_exclusive_group().add_argument
    one("-m", "--multirun", action="store_true", help="sweep over key=a,b,c")
    one("-r", "--run", action="store_true", help=argparse.SUPPRESS)
    one("--copy", metavar="NAME", help="print a packaged recipe, or a file such as stage/gpt2")
    one("--new", metavar="TARGET", nargs="?", const="", help="print a starter recipe for a model")
    one("--schema", action="store_true", help="print the recipes' JSON Schema, for editors")
    one("-c", "--cfg", choices=["job", "hydra", "all"], help="print the composed config")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    one(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=topics,
        metavar="TOPIC",
        help="print Hydra's information",
    )
    add(
        "--resume",
        metavar="DIR",
        type=lambda text: Path(text).expanduser(),
        help="with -m: run only the jobs that the sweep in DIR lacks",
    )
    add("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    add("-p", "--package", metavar="KEY", help="with --cfg: print this key only")
    add(
        "-cd",
        "--config-dir",
        "-cp",
        "--config-path",
        metavar="DIR",
        type=Path,
        help="a further folder of groups",
    )
    add("-cn", "--config-name", metavar="NAME", help="the recipe, by its name in that folder")
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options, with the file as `recipe` and the rest of the words as `overrides`."""
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    files = [word for word in arguments.overrides if _is_file_name(word)]
    arguments.overrides = [word for word in arguments.overrides if word not in files]
    if arguments.config_name:
        named = Path(arguments.config_dir or "", arguments.config_name)
        spellings = (named, Path(f"{named}.yaml"), Path(f"{named}.yml"))
        files.append(str(next((file for file in spellings if file.is_file()), spellings[1])))
    if len(files) > 1:
        parser.error(
            f"one recipe at a time, but got {' and '.join(map(repr, files))}. "
            "Quote a path with spaces, and write overrides as key=value."
        )
    if arguments.config_dir and not arguments.config_dir.is_dir():
        parser.error(f"--config-dir: there is no folder {arguments.config_dir}")
    arguments.recipe = Path(files[0]) if files else None
    return arguments


def _is_file_name(word: str) -> bool:
    if word.lower().endswith((".yaml", ".yml")) and Path(word).expanduser().is_file():
        return True
    return "=" not in word and (word.startswith("~/") or not word.startswith("~"))
