"""A pass that ends in the middle of a fetch does not show in that fetch."""

import ctypes

import pytest
from cpmapi import PM_TYPE_U64
from pcp import pmapi

from harness import wait_for
from harness.jetson import PREFIX, Board

MILLIJOULES_PER_MICROSECOND = 16211.712e-6
PASSES = 150


def test_a_count_and_its_time_are_of_one_pass(pmcd):
    Board(pmcd, "orin-nx-r36").start('interval = "20ms"')
    context = pmapi.pmContext(target=pmcd.host)
    names = "energy.total", "trace.job.lost", "energy.total_enabled"
    energy, other, enabled = context.pmLookupName([PREFIX + name for name in names])
    # The agent spends much of its time on the metrics in between, so many passes end there.
    ids = [energy, *[other] * 12_000, enabled]
    metrics, passes = (ctypes.c_uint * len(ids))(*ids), set()

    def number(result, index):
        value = result.contents.get_valfmt(index), result.contents.get_vlist(index, 0)
        return context.pmExtractValue(*value, PM_TYPE_U64, PM_TYPE_U64).ull

    def check_a_fetch():
        result = context.pmFetch(metrics)
        millijoules, microseconds = number(result, 0), number(result, len(ids) - 1)
        context.pmFreeResult(result)
        # A pass adds 324 millijoules.
        assert millijoules == pytest.approx(microseconds * MILLIJOULES_PER_MICROSECOND, abs=5)
        passes.add(microseconds)
        return len(passes) >= PASSES

    wait_for(check_a_fetch, f"fetches of {PASSES} passes")
