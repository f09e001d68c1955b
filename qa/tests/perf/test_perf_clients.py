"""How often the clients of each user get a fresh reading of the counters."""

import re
import time
from itertools import pairwise

import pytest

from harness import NOBODY, wait_for
from harness.prometheus import address

EVENT = "hwperf.event.clock"
CONFIG = '[gpu]\nengine = "off"\n[perf]\npresets = []\n{}\n[perf.events]\nclock = "cpu-clock"\n'


def readings(pmcd, metric, uid, host):
    """The different values that a client gets in 300 quick fetches, and how long it ran."""
    began = time.monotonic()
    command = "pmval", "-h", host, "-r", "-w30", "-t2msec", "-s300", metric
    rows = re.findall(r"(?m)^[\d:.]* +(\d+)\b", pmcd.run(*command, user=uid, cwd="/").stdout)
    assert len(rows) == 300
    return sorted(set(map(int, rows))), time.monotonic() - began


@pytest.mark.parametrize(
    ("setting", "uid", "is_tcp", "is_limited"),
    [
        ("", NOBODY, False, True),
        ("", 0, True, True),
        ("", 0, False, False),
        ('min_interval = "10ms"', NOBODY, False, False),
    ],
)
def test_only_root_gets_readings_closer_than_100_ms_by_default(
    pmcd, root, setting, uid, is_tcp, is_limited
):
    pmcd.start(CONFIG.format(setting))
    wait_for(lambda: pmcd.values(f"{EVENT}.value"), "values")
    times, seconds = readings(pmcd, f"{EVENT}.enabled", uid, address(pmcd) if is_tcp else pmcd.host)
    if is_limited:
        assert 2 <= len(times) <= seconds * 10 + 2
    else:
        assert min(b - a for a, b in pairwise(times)) < 50e6
