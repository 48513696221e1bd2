"""The `trainprep` command. Whatever needs torch is imported after the recipe is checked."""

import argparse
import io
import os
import sys
import traceback
from collections.abc import Sequence

from trainprep import __version__
from trainprep._cli import collector
from trainprep._cli.arguments import CRASHED, PASSED, WRONG_RECIPE, parse
from trainprep._cli.signals import interruptible, is_interrupt
from trainprep._cli.streams import outlast_readers
from trainprep._cli.topology import started_rank


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. Without `argv`, the process is the command's."""
    if argv is None:
        collector.slow_down()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")  # names that the terminal cannot show
    try:
        arguments = parse(argv)
    except SystemExit as stop:
        return int(stop.code or PASSED)

    try:
        with interruptible():
            if _runs(arguments):
                outlast_readers()
                _greet(arguments)
            return _launch(arguments)
    except BrokenPipeError:  # `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Exception, KeyboardInterrupt) as error:
        if is_interrupt(error):
            print("Interrupted.", file=sys.stderr)
        else:
            traceback.print_exc()
    return CRASHED


def _runs(arguments: argparse.Namespace) -> bool:
    """Whether it is asked for work, and not for a text that goes to a file or another program."""
    asked = (arguments.copy, arguments.new, arguments.cfg, arguments.info)
    return not arguments.schema and all(each is None for each in asked)


def _greet(arguments: argparse.Namespace) -> None:
    if started_rank():
        return
    name = arguments.recipe.name if arguments.recipe else "a packaged recipe"
    shown = name if name.isprintable() else ascii(name)
    print(f"trainprep {__version__}: starting {shown}", flush=True)


def _launch(arguments: argparse.Namespace) -> int:
    from trainprep._cli.launch import launch
    from trainprep.core._errors import RecipeError, TrainprepError

    try:
        status = launch(arguments)
    except TrainprepError as error:
        print(error, file=sys.stderr)
        status = WRONG_RECIPE if isinstance(error, RecipeError) else CRASHED
    sys.stdout.flush()
    return status
