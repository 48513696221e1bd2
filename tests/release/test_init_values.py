"""A seed gives the weights that it gave in the release, as nearly as CPUs agree."""

import pytest

from tests.release.cases import stored
from tests.release.draws import DRAWS

RELEASED = stored("init")


@pytest.mark.parametrize("name", RELEASED)
def test_a_seed_gives_the_released_values(name):
    expected = {path: pytest.approx(v, rel=1e-4, abs=2e-5) for path, v in RELEASED[name].items()}
    assert expected
    assert DRAWS[name]() == expected
