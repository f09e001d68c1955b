"""Three nodes through PCP's own pipeline, set up by the recipes in docs/clusters.md."""

import ctypes
import json
import os
import re
import shlex
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from harness import REPO, dropins, wait_for
from harness.dropins import PROGRAMS, pmval
from harness.fullnode import FullNode
from harness.pmcd import Pmcd
from harness.ports import reserve_port
from harness.prometheus import Prometheus, address, pmproxy, put_on_path, server

pytestmark = [
    pytest.mark.prometheus,
    pytest.mark.xdist_group("three-nodes"),
    pytest.mark.skipif(
        not os.environ.get("HWPERF_TEST_CLUSTER") or os.geteuid() != 0,
        reason="set HWPERF_TEST_CLUSTER=1, as root, with redis-server installed",
    ),
]

MANUAL = (REPO / "docs/clusters.md").read_text()
# Each node has its own number of CPUs, so that no node's values pass for another's.
CPUS = {"node1": 16, "node2": 20, "node3": 24}
CLONE_NEWUTS = 0x04000000


def recipe(language, word):
    blocks = re.findall(rf"(?s)```{language}\n(.*?)```", MANUAL)
    return next(block for block in blocks if word in block)


def start_node(pmcd, name):
    """A thread can have a host name of its own, which its children inherit."""

    def start():
        assert ctypes.CDLL(None).unshare(CLONE_NEWUTS) == 0
        socket.sethostname(name)
        FullNode(pmcd, cpus=CPUS[name])

    with ThreadPoolExecutor(1) as thread:
        thread.submit(start).result()
    return pmcd


class Cluster:
    def __init__(self, stack):
        self.nodes = {name: start_node(stack.enter_context(Pmcd()), name) for name in CPUS}
        self.host = host = stack.enter_context(Pmcd()).start('[gpu]\nengine = "off"\n')
        dropins.install(host)
        self.archives = host.dir / "log/pmlogger"
        self.archives.mkdir()
        (host.dir / "var/config/pmlogger").mkdir()
        host.env |= {"PCP_ARCHIVE_DIR": str(self.archives), "PCPQA_SYSTEMD": "no"}
        self.redis = reserve_port()
        redis = "redis-server", "--bind", "127.0.0.1", "--port", self.redis, "--save", ""
        stack.enter_context(server(host, self.redis, *redis))
        stack.callback(self.stop_loggers)
        self.start_loggers()
        # After the loggers, as the manual says: a running pmproxy can miss a new directory.
        self.proxy = stack.enter_context(pmproxy(host, self.pmproxy_settings()))
        self.prometheus = stack.enter_context(Prometheus().running(host, self.scrape_config()))

    def pmproxy_settings(self):
        """The stock config, but for the port of Redis."""
        stock = Path(dropins.PCP_CONF["PCP_SYSCONF_DIR"]) / "pmproxy/pmproxy.conf"
        text, edits = re.subn(r"localhost:6379", f"127.0.0.1:{self.redis}", stock.read_text())
        assert edits
        return text

    def start_loggers(self):
        version, line = recipe("sh", "$version").splitlines()
        options = line.removeprefix("node1").replace("-t 60s", "-t 1s")
        lines = [address(node) + options.replace("node1", n) for n, node in self.nodes.items()]
        control = self.host.dir / "control"
        control.write_text("\n".join([version, *lines, ""]))
        self.host.run(PROGRAMS / "pmlogger_check", "-c", control)

    def stop_loggers(self):
        for file in (self.host.dir / "tmp/pmlogger").glob("[0-9]*"):
            with suppress(ProcessLookupError):
                os.kill(int(file.name), signal.SIGTERM)
                wait_for(lambda file=file: not file.exists(), "a pmlogger to end")

    def scrape_config(self):
        places = {name: address(node) for name, node in self.nodes.items()}
        places |= {"localhost": f"127.0.0.1:{self.proxy}", "/etc/prometheus": self.host.dir}
        _, *words = recipe("sh", "hwperf prometheus").split()
        self.host.tool(*(places.get(word, word) for word in words), "-t", "10s")
        return self.host.dir / "hwperf.yml"

    def pmseries(self, *args):
        return self.host.run("pmseries", "-h", "127.0.0.1", "-p", self.redis, *args).stdout


@pytest.fixture(scope="module")
def cluster():
    put_on_path()
    with ExitStack() as stack:
        yield Cluster(stack)


@pytest.mark.parametrize("name", CPUS)
def test_the_logger_host_records_each_node(cluster, name):
    directory, last = cluster.archives / name, f"cpu{CPUS[name] - 1}"

    def gflops():
        with suppress(RuntimeError):
            values = pmval(cluster.host, "hwrate.cpu.gflops", last, "-a", directory, "-t", 1)
            return [value for value in values if value]

    assert wait_for(gflops, "the archive")[0] == pytest.approx(10, rel=0.02)
    assert (
        f"host {name}\n"
        in cluster.host.run("pmdumplog", "-l", next(directory.glob("*.meta"))).stdout
    )


@pytest.mark.parametrize("name", CPUS)
def test_pmseries_gives_values_and_labels(cluster, name):
    of_node = f'{{hostname=="{name}"}}'
    [series] = wait_for(lambda: cluster.pmseries(f"hwperf.cpu.flops{of_node}").split(), "a series")
    about = wait_for(lambda: cluster.pmseries("-il", series), "its labels")
    labels = {n: json.loads(text) for n, text in re.findall(r'"(cpu\d+)"\] labels (.*)', about)}
    assert len(labels) == CPUS[name]
    last = labels[f"cpu{CPUS[name] - 1}"]
    assert (last["hostname"], last["cpu"], last["socket"]) == (name, CPUS[name] - 1, 1)

    [gpu] = cluster.pmseries(f"hwperf.gpu.power{of_node}").split()
    assert '"uuid":"GPU-00000001-' in cluster.pmseries("-il", gpu)

    memory, flops = (shlex.split(line)[1] for line in recipe("sh", "pmseries").splitlines())

    def values(query, instances):
        found = re.findall(r"\] (\S+) [0-9a-f]{40}", cluster.pmseries(query.replace("node2", name)))
        return len(found) >= 4 * instances and list(map(float, found))

    assert min(wait_for(lambda: values(memory, 2), "five samples")) > 0
    rates = sorted(wait_for(lambda: values(flops, CPUS[name]), "rates"))
    assert rates[len(rates) // 2] == pytest.approx(10e9, rel=0.1)


def test_prometheus_gives_true_rates_and_labels(cluster):
    query = recipe("promql", "flops").replace("5m", "30s")

    def by_node(query):
        return {labels["hostname"]: value for labels, value in cluster.prometheus.query(query)}

    expected = pytest.approx({name: 10 * cpus for name, cpus in CPUS.items()}, rel=0.02)
    wait_for(lambda: by_node(query) == expected, "each node's GFLOP/s", 120)
    [(labels, _)] = cluster.prometheus.query('hwperf_cpu_cycles{hostname="node3",instname="cpu23"}')
    assert (labels["cpu"], labels["socket"]) == ("23", "1")
    [(labels, milliwatts)] = cluster.prometheus.query(
        'hwperf_gpu_power{hostname="node2",instname="gpu1"}'
    )
    assert labels["uuid"].startswith("GPU-00000001-") and milliwatts == 250500

    with cluster.nodes["node2"].locked():
        wait_for(lambda: {*by_node(query)} == {"node1", "node3"}, "node2 to drop out")
        assert cluster.prometheus.query('hwperf_cpu_cycles{hostname="node2"}') == []
