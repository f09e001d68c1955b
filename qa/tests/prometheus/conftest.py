import re
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest

from harness import outside_file, wait_for
from harness.downloads import Unavailable
from harness.fullnode import JOB, FullNode
from harness.pmcd import Pmcd
from harness.prometheus import Prometheus, address, pmproxy, put_on_path

OWN_CSV = """\
DCGM_FI_DEV_GPU_TEMP, gauge, A deprecated name
DCGM_FI_DEV_GPU_TEMP_CELSIUS, gauge, The same field
DCGM_FI_DEV_POWER_USAGE, gauge,
DCGM_FI_DEV_GPU_UTIL, gauge,
DCGM_FI_DEV_FB_USED, gauge,
DCGM_FI_DEV_XID_ERRORS, gauge,
DCGM_FI_PROF_SM_ACTIVE, gauge,
DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_L1, counter,
DCGM_FI_DRIVER_VERSION, label,
"""
NAMES = re.compile(r'names: \["(.*)"\]')
NVIDIA_CSVS = "default-counters", "dcp-metrics-included", "1.x-compatibility-metrics"
# By id, in DCGM's unit: the fields of those lists that a simulated GPU does not start with.
MORE_FIELDS = {394: 4, 401: 11, 449: 37, 526: 1}


@pytest.fixture(scope="session")
def prometheus_on_path():
    try:
        put_on_path()
    except Unavailable as error:
        pytest.skip(f"needs prometheus and promtool: {error}")


@contextmanager
def two_busy_cpus(cgroup):
    def account():
        while not done.wait(0.02):
            draft = cgroup / "draft"
            draft.write_text(f"usage_usec {int(2e6 * (time.monotonic() - start))}\n")
            draft.replace(cgroup / "cpu.stat")

    start, done = time.monotonic(), threading.Event()
    thread = threading.Thread(target=account)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Site:
    """GPU 0 is free, job 7 has GPU 1, and job 8 has the first of GPU 2's two MIG instances.

    The agent runs at its default interval, and so reads on demand. NVIDIA's lists, if they are
    at hand, are each recorded under the prefix `listN:`.
    """

    def __init__(self, stack):
        self.pmcd = pmcd = stack.enter_context(Pmcd())
        self.node = node = FullNode(pmcd, gpus=3)
        self.csvs = [file for name in NVIDIA_CSVS if (file := outside_file(f"dcgm/{name}.csv"))]
        node.gpus.links(True, True)
        node.gpus.mig(2, {1: ("3g.40gb", 30), 2: ("1g.10gb", 10)})
        node.gpus.set(1, power_watts=300, celsius=60, utilization=50)
        for gpu in range(3):
            for field, value in MORE_FIELDS.items():
                node.gpus.field(gpu, field, value)
        node.cpus.write("sys/fs/cgroup/batch/job_8/cpuset.cpus.effective", "4-5")
        node.cpus.write("var/gpu-jobs/2.1", "8")
        [cgroup] = pmcd.dir.glob(f"*/sys/fs/cgroup/batch/{JOB}")
        self.mapping = cgroup.parents[4] / "var/gpu-jobs"
        (cgroup / "memory.current").write_text(f"{3 << 30}\n")
        stack.enter_context(two_busy_cpus(cgroup))

        csv = pmcd.dir / "counters.csv"
        csv.write_text(OWN_CSV)
        keys = f'interval = "1s"\nfields = ["default"]\nfields_csv = "{csv}"'
        # Command names reach the page too, since they are the hardest text for it.
        privacy = "[privacy]\nshow_without_credentials = true\n"
        pmcd.write_config(node.config.replace('interval = "50ms"', keys) + privacy)
        wait_for(lambda: "driver_version" in pmcd.pminfo("-l", "hwperf.gpu.power"), "the CSV")
        node.gpus.xid(0, 13)

        self.proxy = stack.enter_context(pmproxy(pmcd))
        self.files = files = pmcd.dir / "prometheus"
        places = "--proxy", f"127.0.0.1:{self.proxy}", address(pmcd)
        pmcd.tool("prometheus", "--csv", csv, "-o", files, "-t", "5s", *places)
        for n, file in enumerate(self.csvs):
            other = files / f"list{n}"
            pmcd.tool("prometheus", "--csv", file, "-o", other, "-t", 5, "--prefix", f"list{n}:")
            # Their own label rules, since those of the 1.x differ.
            rules = (other / "hwperf-dcgm.yml").read_text().replace("hwperf:", f"list{n}:")
            (files / f"list{n}.yml").write_text(rules)
        config = files / "hwperf.yml"
        lists = (NAMES.search(file.read_text())[1] for file in files.glob("**/hwperf.yml"))
        names = ",".join({name for text in lists for name in text.split(",")})
        text = NAMES.sub(f'names: ["{names}"]', config.read_text())
        config.write_text(text.replace("rule_files: [", "rule_files: [list*.yml, "))
        self.prometheus = stack.enter_context(Prometheus().running(pmcd, config))
        wait_for(lambda: self.prometheus.query("DCGM_FI_DEV_XID_ERRORS > 0"), "the rules", 90)


@pytest.fixture(scope="module")
def site(prometheus_on_path):
    with ExitStack() as stack:
        yield Site(stack)
