"""A job's watts, although its GPUs' energy is read only when clients ask."""

import json
import time

import pytest

from harness import dropins, wait_for
from harness.fullnode import JOB, FullNode
from harness.gpu import READINGS

WATTS = 2 * READINGS["power_watts"][4]


def test_a_new_clients_first_watts_are_right(pmcd):
    node = FullNode(pmcd)
    node.cpus.write("var/gpu-jobs/0", JOB.removeprefix("job_"))
    pmcd.write_config(node.config.replace('interval = "50ms"', 'interval = "1s"'))
    wait_for(lambda: pmcd.value("hwperf.gpu.engine.connections") == 2, "the new interval")
    wait_for(lambda: pmcd.value("hwperf.job.gpu.count", JOB) == 2, "the second GPU")
    pmcd.prioritize()

    def through_pmval():
        return dropins.pmval(pmcd, "hwrate.job.gpu.watts", JOB, "-t", 1.3, "-s", 4)

    def through_sample():
        names = "hwrate.job.gpu.watts", "job.gpu.energy"
        lines = pmcd.tool("sample", "--json", "-t", 1.3, "-s", 2, *names).stdout.splitlines()
        return [row["value"] for line in lines for row in json.loads(line)["values"]]

    for read in through_pmval, through_sample:
        # The last reading is then seconds old.
        time.sleep(4)
        watts = [value for value in read() if value is not None]
        assert watts and watts == pytest.approx([WATTS] * len(watts), rel=0.1), read.__name__
