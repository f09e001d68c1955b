"""The drop-ins of config/, put where a private pmcd's clients look, and those clients."""

import csv
import math
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import REPO, wait_for
from harness.pmcd import Pmcd

CONFIG = REPO / "config"
PCP_CONF = dict(re.findall(r"(?m)^(\w+)=(.*)$", Path("/etc/pcp.conf").read_text()))
PROGRAMS = Path(PCP_CONF["PCP_BINADM_DIR"])
PCP_VERSION = tuple(map(int, PCP_CONF["PCP_VERSION"].split(".")))
# The directory of derived metrics that Install picks.
DERIVED = "derived" if PCP_VERSION < (6, 2, 2) else "derived-6.2.2"
# Another Python on PATH would lack PCP's module.
PMREP = ("/usr/bin/python3", Path(PCP_CONF["PCP_BIN_DIR"]) / "pmrep")
DSTAT = ("/usr/bin/python3", PROGRAMS / "pcp-dstat")

Row = dict[str, float | None]


def install(pmcd: Pmcd) -> None:
    """Puts each file where Install does. Call it after `start`."""
    places = {
        DERIVED: "var/config/derived",
        "pmchart": "var/config/pmchart",
        "pmieconf": "var/config/pmieconf/hwperf",
        "pmlogconf": "var/config/pmlogconf/hwperf",
        "dstat": "etc/dstat",
        "pmrep": "etc/pmrep",
    }
    for client, place in places.items():
        (pmcd.dir / place).mkdir(parents=True, exist_ok=True)
        for file in (CONFIG / client).iterdir():
            (pmcd.dir / place / file.name).symlink_to(file)
    stock_rules = Path(PCP_CONF["PCP_VAR_DIR"]) / "config/pmieconf/global"
    (pmcd.dir / "var/config/pmieconf/global").symlink_to(stock_rules)
    del pmcd.env["PCP_DERIVED_CONFIG"]


def logger_config(pmcd: Pmcd) -> Path:
    """What pmlogconf writes for the default pmlogger."""
    config = pmcd.dir / "config.default"
    config.unlink(missing_ok=True)
    pmcd.run(PROGRAMS / "pmlogconf", "-c", "-q", "-h", pmcd.host, config)
    return config


def samples_in(pmcd: Pmcd, archive: Path) -> int:
    name = "hwperf.lock.cpu.time"
    return pmcd.run("pmdumplog", archive, name, check=False).stdout.count(f"({name})")


@contextmanager
def default_logger(pmcd: Pmcd, interval: float) -> Iterator[Path]:
    """Records the default groups from before the block until its end."""
    archive = pmcd.dir / f"archive-{time.time_ns()}"
    command = ["pmlogger", "-h", pmcd.host, "-t", f"{interval}", "-c", logger_config(pmcd)]
    command += ["-l", pmcd.dir / "log/pmlogger.log", archive]
    with subprocess.Popen(list(map(str, command)), env=pmcd.env) as logger:
        try:
            wait_for(lambda: samples_in(pmcd, archive), "pmlogger's first sample")
            yield archive
            if logger.poll() is not None:
                raise RuntimeError(f"pmlogger ended early:\n{pmcd.log('pmlogger')}")
        finally:
            logger.terminate()


def number(text: str) -> float | None:
    """`None` for each of the ways in which PCP's clients print no value."""
    if text in ("", "?", "N/A") or math.isnan(value := float(text)):
        return None
    return value


def pmrep(pmcd: Pmcd, *args: object) -> list[Row]:
    """Numbers by column, which pmrep names METRIC-INSTANCE."""
    done = pmcd.run(*PMREP, "-o", "csv", "-P", 4, *args)
    if done.stderr:
        raise RuntimeError(done.stderr)
    names: list[str] = []
    rows = []
    # A view whose instances come and go prints its header again.
    for time_stamp, *cells in filter(None, csv.reader(done.stdout.splitlines())):
        if time_stamp == "Time":
            names = cells
        else:
            rows.append(dict(zip(names, map(number, cells), strict=False)))
    return rows


def pmval(pmcd: Pmcd, metric: str, instance: str, *args: object) -> list[float | None]:
    done = pmcd.run("pmval", "-f", 6, "-w", 24, "-i", instance, *args, metric)
    texts = re.findall(r"(?m)^[\d:.]* *(No values available|-?nan|-?inf|[-\d.?!]+) *$", done.stdout)
    return [None if text == "No values available" else number(text) for text in texts]


def pmchart(pmcd: Pmcd, view: str, archive: Path, picture: Path, *args: object) -> None:
    """Draws a view. pmchart goes on after a metric that it cannot plot, so that is checked here."""
    command = ["xvfb-run", "-a", "pmchart", "-a", archive, "-c", view, "-o", picture, *args]
    done = pmcd.run("env", f"HOME={pmcd.dir}", f"XDG_RUNTIME_DIR={pmcd.dir}/run/qt", *command)
    if re.search("(?i)error|warning|cannot", done.stdout + done.stderr):
        raise RuntimeError(done.stdout + done.stderr)
