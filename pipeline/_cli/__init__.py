"""The `trainprep` command. Whatever needs torch is imported after the arguments are read."""

import io
import os
import sys
import traceback
from collections.abc import Sequence

from trainprep._cli.arguments import CRASHED, PASSED, WRONG_RECIPE, parse


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")  # names that the terminal cannot show
    try:
        arguments = parse(argv)
    except SystemExit as stop:
        return int(stop.code or PASSED)

    from trainprep._cli.launch import launch
    from trainprep.core._errors import RecipeError

    try:
        status = launch(arguments)
        sys.stdout.flush()
    except RecipeError as error:
        print(error, file=sys.stderr)
        return WRONG_RECIPE
    except BrokenPipeError:  # `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CRASHED
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return CRASHED
    except Exception:
        traceback.print_exc()
        return CRASHED
    return status
