import os

import pytest

from harness.pmcd import Pmcd


@pytest.fixture
def pmcd():
    """A private pmcd, not yet started."""
    with Pmcd() as private:
        yield private


@pytest.fixture
def root():
    if os.geteuid() != 0:
        pytest.skip("needs root, to count on every CPU and to play other users")
