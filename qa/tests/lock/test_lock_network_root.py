"""Nodes that share their PMDA directory, each with a run directory that is PCP's user's."""

import json
import os
import shutil

import pytest

from harness import NOBODY, REPO, compile_c
from harness.pmcd import Pmcd
from harness.users import CONFIG, HOLD, assert_released, holding, public_tool, wait_until_counting

PCP_USER = 4321
ON_NODE = """#!/bin/sh
export PCP_PMDAS_DIR={image}/pmdas PCP_RUN_DIR={image}/run
export NETWORK_MOUNT={image}/pmdas LD_PRELOAD={image}/network_mount.so
exec unshare --mount sh -c 'mount --bind {run} $PCP_RUN_DIR && exec "$@"' sh "$@"
"""
AS_NOBODY = "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"


@pytest.fixture
def image(pmcd, root):
    """What the nodes share, as Install leaves it."""
    directory = pmcd.dir / "image"
    for name in "pmdas/hwperf", "run":
        (directory / name).mkdir(parents=True)
    for name in "perflock", "perflock.agent":
        (directory / "pmdas/hwperf" / name).touch()
    source = REPO / "qa/doubles/network_mount.c"
    shutil.copy(compile_c(source, "-shared", "-fPIC", name="network_mount.so"), directory)
    return directory


def boot(node, image):
    """Gives the command that runs another on the node, as an ordinary user."""
    run, launcher = node.dir / "node-run", node.dir / "on-node"
    run.mkdir(exist_ok=True)
    run.chmod(0o775)
    os.chown(run, PCP_USER, PCP_USER)
    launcher.write_text(ON_NODE.format(image=image, run=run))
    launcher.chmod(0o755)
    node.start(CONFIG, launcher=str(launcher))
    wait_until_counting(node)
    assert node.value("hwperf.lock.error") == ""
    return [str(launcher), *AS_NOBODY]


def test_each_node_counts_and_has_a_lock_of_its_own(pmcd, image):
    usual, local = image / "pmdas/hwperf/perflock", image / "run/hwperf/perflock"
    tool = str(public_tool(pmcd))
    with Pmcd() as other:
        as_user = boot(pmcd, image)
        boot(other, image)
        assert json.loads(usual.with_suffix(".agent").read_text()) == {"moved_to": str(local)}
        for way in (
            [tool, "lock", "--"],
            [tool, "lock", "-f", str(usual), "--"],
            ["flock", "-s", str(usual)],
        ):
            with holding(pmcd, [*as_user, *way, "sh", "-c", HOLD], uid=0):
                assert_released(pmcd)
                assert other.values("hwperf.event.clock.value")
            wait_until_counting(pmcd)
        assert other.value("hwperf.lock.count", "cpu") == 0

    pmcd.halt()
    shutil.rmtree(pmcd.dir / "node-run")
    boot(pmcd, image)
    held = pmcd.run(
        *as_user, tool, "lock", "--", "pmprobe", "-h", pmcd.host, "-v", "hwperf.lock.held"
    )
    assert held.stdout.split()[-2:] == ["1", "1"]
    pmcd.run(*as_user, tool, "status", "--check")


def test_the_tool_finds_the_lockfile_where_no_pointer_can_be_left(pmcd, image):
    # The pointer cannot be written, as on a root that is mounted read-only.
    (image / "pmdas/hwperf/perflock.agent").unlink()
    (image / "pmdas/hwperf/perflock.agent").mkdir()
    as_user = boot(pmcd, image)
    assert f"flock(1) must be given {image}/run/hwperf/perflock" in pmcd.log()
    with holding(pmcd, [*as_user, str(public_tool(pmcd)), "lock", "sh", "-c", HOLD], uid=0):
        assert_released(pmcd)


def test_a_directory_that_pcps_user_has_put_in_the_run_directory_is_not_trusted(pmcd, root):
    directory = pmcd.dir / "run/hwperf"
    directory.mkdir(parents=True)
    os.chown(directory, PCP_USER, PCP_USER)
    pmcd.start(f'[lock]\npath = "{directory}/perflock"\n')
    assert f"{directory} belongs to uid {PCP_USER}" in pmcd.value("hwperf.lock.error")
