import os

import pytest

from harness import cgroups
from harness.allocations import FakeSlurm


@pytest.fixture
def needs_cgroups(root):
    if not (cgroups.cpuset_hierarchy() and (cgroups.v2() or cgroups.v1("perf_event"))):
        pytest.skip("needs cgroups with the cpuset and perf_event controllers")
    if not os.access(cgroups.cpuset_hierarchy(), os.W_OK) or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs, and cgroups that can be written")


@pytest.fixture
def batch(needs_cgroups):
    with cgroups.Batch() as jobs:
        yield jobs


@pytest.fixture
def sysroot(pmcd):
    root = pmcd.dir / "root"
    (root / "sys/fs/cgroup").mkdir(parents=True)
    return root


@pytest.fixture
def fake_slurm(pmcd, sysroot):
    """An agent with the default jobs' settings, over plain directories laid out as Slurm's."""
    fake = FakeSlurm(sysroot)
    pmcd.start('[perf]\npresets = []\n[gpu]\nengine = "off"\n', ["--sysroot", sysroot])
    return fake
