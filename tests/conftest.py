import gc
import inspect
import signal

import pytest
import torch
from hypothesis import settings
from torch.nn.init import _no_grad_trunc_normal_

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# As in the processes that tests start, which then round alike. The workers fill the cores.
torch.set_num_threads(1)


# A shell's background jobs ignore Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# With the default of 700, the collector spends its time on the libraries' million lasting objects.
gc.set_threshold(50_000)


# Without a seed, `init_tensor` gives the installed torch's values, and an older torch has others.
_DRAWN_BY_TORCH = {
    f"test_a_seed_gives_the_released_values[init_tensor_{scheme}]"
    for scheme in ("trunc_normal", "lecun_normal")
}


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.name in _DRAWN_BY_TORCH and "erfinv" in inspect.getsource(_no_grad_trunc_normal_):
        pytest.skip("needs the torch.nn.init.trunc_normal_ that redraws its outliers")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
