"""Redraws docs/report.png from the simulated cluster. It needs Chromium and pngquant."""

import tempfile
from dataclasses import replace
from pathlib import Path

from harness import REPO, planted, reports, run
from harness.browser import Browser
from harness.planted import HOUR, MINUTE, Load

SECOND_CHART_BOTTOM = "document.querySelectorAll('figure')[1].getBoundingClientRect().bottom + 8"


def memory_bound(node: str, age: int) -> Load:
    """The cluster's training job, with work that leans far enough to get a verdict."""
    load = reports.training(node, age)
    return replace(load, intensity=-1.3 + 0.2 * load.intensity)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Browser() as browser:
        page, shot = Path(scratch, "page.html"), Path(scratch, "page.png")
        job = replace(reports.jobs()["training"], load=memory_bound)
        span = -HOUR - 10 * MINUTE, HOUR + 10 * MINUTE
        planted.write(Path(scratch), [job], reports.FAULTS, span)
        reports.report(job.id, "-a", scratch, "--html", page)
        browser.open(page)
        browser.screenshot(shot, round(browser.evaluate(SECOND_CHART_BOTTOM)))
        run("pngquant", "--force", "--nofs", "--output", REPO / "docs/report.png", 128, shot)
