"""What a release leaves for later ones to open: qa/compat/RELEASE. To add a release's archive:

PYTHONPATH=qa python3 -m harness.compat RELEASE
"""

import re
import shutil
import sys
from pathlib import Path

from harness import REPO, run, tree, wait_for
from harness.golden import COMPAT
from harness.gpu import World
from harness.pmcd import Pmcd


def record(pmcd: Pmcd, release: Path) -> Path:
    """Archives everything, with a release's config and id map, simulated GPUs and a Jetson."""
    root, conf = pmcd.dir / "root", pmcd.dir / "pmdas/perfevent/perfevent.conf"
    tree.unpack(REPO / "qa/data/jetson/orin-nx-r36.tree", root)
    for real in "/sys/bus/event_source", "/sys/devices/system":
        (root / real[1:]).symlink_to(real)
    for file, place in ("ids", pmcd.state_dir / "ids"), ("perfevent.conf", conf):
        place.parent.mkdir(parents=True)
        shutil.copyfile(release / file, place)
    world = World(pmcd.dir, gpus=1)
    config = (release / "hwperf.toml").read_text().replace('engine = "off"', 'engine = "embedded"')
    config = re.sub(r'"(lib.*\.so\.\d)"', rf'"{world.dir}/\1"', config)
    pmcd.start(config, ["--sysroot", root])
    ready = "hwperf.gpu.power", "hwperf.jetson.gpu.load"
    wait_for(lambda: all(pmcd.fetch(*ready).values()), "every source")
    wanted, archive = pmcd.dir / "logger.conf", pmcd.dir / "archive"
    wanted.write_text("log mandatory on every 200 msec { hwperf perfevent }\n")
    pmcd.run(
        "pmlogger", "-H", "node1", "-s", 3, "-c", wanted, "-l", pmcd.dir / "log/logger", archive
    )
    return archive


if __name__ == "__main__":
    with Pmcd() as private:
        for part in record(private, COMPAT / sys.argv[1]).parent.glob("archive.*"):
            kept = shutil.copy(part, COMPAT / sys.argv[1])
            if part.suffix != ".index":
                run("xz", "--force", kept)
