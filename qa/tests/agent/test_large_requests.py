"""Any user can send these through pmcd, which drops an agent that takes 5 s."""

import pytest

from harness import kernel, wait_for
from harness.large_fetch import MOST_DOMAINS, MOST_INSTANCES, REFUSAL, large_fetch
from harness.pmcd import Pmcd
from harness.pmu import steady_node

CPUS = 128
CYCLES = "hwperf.cpu.cycles"
EVERY_CPU = " ".join(map(str, range(CPUS)))

pytestmark = pytest.mark.xdist_group("large-requests")


@pytest.fixture(scope="module")
def node():
    with Pmcd() as pmcd:
        simulated = steady_node(pmcd)
        simulated.grow(CPUS)
        simulated.start('[gpu]\nengine = "off"\n')
        wait_for(lambda: len(pmcd.values(CYCLES)) == CPUS, "every CPU to count")
        pid = pmcd.agent_pid()
        yield pmcd
        assert pmcd.value("hwperf.pid") == pid


def test_a_long_profile_picks_its_instances_from_every_copy(node):
    answer = large_fetch(node, CYCLES, instances=MOST_INSTANCES, wanted=[77, 3])
    assert (answer.first, answer.last) == ("3 77", "3 77")


def test_a_profile_of_many_domains_leaves_the_others_alone(node):
    answer = large_fetch(node, CYCLES, copies=100, domains=MOST_DOMAINS)
    assert (answer.first, answer.last) == (EVERY_CPU, EVERY_CPU)


def test_a_repeated_metric_has_the_same_value_each_time(node):
    lines = node.pminfo("-f", CYCLES, "hwperf.version", CYCLES, "hwperf.version").split("\n\n")
    assert "value" in lines[0] and "value" in lines[1]
    assert [line.strip() for line in lines[:2]] == [line.strip() for line in lines[2:]]


def test_the_limit_is_24_mib_and_the_memory_goes_back(node):
    # As sent, a set's header takes 12 bytes and a 64-bit value 20.
    most = (24 << 20) // (12 + 20 * CPUS)
    pid = node.agent_pid()
    before = kernel.private_mb(pid)
    for copies, expected in (most, EVERY_CPU), (most + 1, REFUSAL), (most, EVERY_CPU):
        answer = large_fetch(node, CYCLES, copies)
        assert (answer.first, answer.last) == (expected, expected)
    wait_for(lambda: kernel.private_mb(pid) < before + 2, "the memory to go back")


@pytest.mark.parametrize("tail", ["x" * 60_000, ".x" * 30_000])
def test_a_name_as_long_as_a_request_is_unknown(node, tail):
    done = node.run("pminfo", f"hwperf.event.a{tail}", check=False)
    assert "Unknown metric name" in done.stdout + done.stderr


def test_no_metric_can_be_stored(node):
    done = node.run("pmstore", "hwperf.config.loads", 7, check=False)
    assert "No permission" in done.stdout + done.stderr
