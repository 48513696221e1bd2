"""The `trainprep` command. Whatever needs torch is imported after the recipe is checked."""

import argparse
import io
import os
import sys
import traceback
from collections.abc import Sequence

from trainprep._cli.arguments import CRASHED, PASSED, WRONG_RECIPE, parse
from trainprep._cli.signals import interruptible, is_interrupt


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")  # names that the terminal cannot show
    try:
        arguments = parse(argv)
    except SystemExit as stop:
        return int(stop.code or PASSED)

    try:
        with interruptible():
            return _launch(arguments)
    except BrokenPipeError:  # `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Exception, KeyboardInterrupt) as error:
        if is_interrupt(error):
            print("Interrupted.", file=sys.stderr)
        else:
            traceback.print_exc()
    return CRASHED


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
