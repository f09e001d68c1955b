import os
from collections import Counter

import pytest

from harness import skips
from harness.pmcd import Pmcd


def skip_reason(report):
    _file, _line, reason = report.longrepr
    return reason.removeprefix("Skipped: ")


def fail_needless_skip(report):
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if not (is_skip and os.environ.get("HWPERF_STRICT")):
        return
    if skips.cause(skip_reason(report)) == skips.NEEDLESS:
        report.longrepr = f"HWPERF_STRICT does not allow this skip: {skip_reason(report)}"
        report.outcome = "failed"


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    fail_needless_skip((yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report():
    fail_needless_skip((yield).get_result())


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("skipped", [])
    if causes := Counter(skips.cause(skip_reason(report)) for report in reports):
        counts = ", ".join(f"{count} {cause}" for cause, count in causes.most_common())
        terminalreporter.write_line(f"Skipped: {counts}")


def pytest_collection_modifyitems(config, items):
    """A group runs on one worker from start to end, so a parallel run begins with the groups."""
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: item.get_closest_marker("xdist_group") is None)


@pytest.fixture
def pmcd():
    """A private pmcd, not yet started."""
    with Pmcd() as private:
        yield private


@pytest.fixture
def root():
    if os.geteuid() != 0:
        pytest.skip("needs root, to count on every CPU and to play other users")
