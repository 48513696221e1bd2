import gc

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# As in the processes that tests start, which then round alike. The workers fill the cores.
torch.set_num_threads(1)


# With the default of 700, the collector spends its time on the libraries' million lasting objects.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
