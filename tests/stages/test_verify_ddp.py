import sys

import pytest

from tests.helpers import python


@pytest.mark.slow
def test_ddp_trains_alike_with_verify_and_without_under_each_of_its_options(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = python("-m", "tests.stages.verify_ddp_script", cwd=tmp_path, env=loopback, timeout=120)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-4000:]
