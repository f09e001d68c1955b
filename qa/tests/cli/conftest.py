import pytest

from harness import planted
from harness.planted import MINUTE, Job, Load


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    """Three nodes with a job each: 11 of ada, 12 of bob and 13 of lin."""
    owners = enumerate(["ada", "bob", "lin"], 1)
    jobs = [
        Job(f"1{n}", [f"gpu{n}"], 2 * MINUTE, 4 * MINUTE, lambda *_: Load(), user)
        for n, user in owners
    ]
    return planted.write(tmp_path_factory.mktemp("nodes"), jobs, [], (MINUTE, 6 * MINUTE))
