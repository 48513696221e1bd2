import pytest

from tests.helpers import ROOT, python


@pytest.mark.slow
def test_everything_on_a_second_device():
    """In a process of its own, as a backend changes `torch.accelerator` and cannot be removed."""
    options = ("-q", "--tb=short", "-p", "no:cacheprovider", "--disable-warnings")
    done = python("-m", "pytest", *options, "tests/device/on_spare.py", cwd=ROOT)
    assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
