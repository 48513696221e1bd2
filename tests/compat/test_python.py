"""What trainprep assumes of Python's private names."""

import json

import pytest

from tests.helpers import python
from trainprep._compat.python import globals_along


def test_globals_along_ends_with_the_module_that_raised():
    with pytest.raises(ValueError) as caught:
        json.loads("{")
    names = [each["__name__"] for each in globals_along(caught.value)]
    assert (names[0], names[-1]) == (__name__, "json.decoder")


@pytest.mark.slow
def test_exit_handlers_can_be_forgotten_and_run(tmp_path):
    script = """
import atexit
from trainprep._compat.python import forget_inherited_exit_handlers, run_exit_handlers
atexit.register(print, "inherited")
forget_inherited_exit_handlers()
atexit.register(print, "own")
run_exit_handlers()
print("end")
"""
    done = python("-c", script, cwd=tmp_path, fresh=True)
    assert (done.stdout.split(), done.stderr) == (["own", "end"], "")
