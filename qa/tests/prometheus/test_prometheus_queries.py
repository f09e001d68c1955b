"""The dashboards' and the manual's queries, against a real Prometheus and a simulated node."""

import http.client
import json
import os
import re
import shutil

import pytest

from harness import REPO, TOOL, run, users, wait_for
from harness.prometheus import address

pytestmark = [pytest.mark.prometheus, pytest.mark.xdist_group("prometheus-queries")]

NODE = os.uname().nodename
WINDOW = "20s"


def each(label, *values):
    names = {"socket": "{}", "instname": "gpu{}"}[label]
    return label, {names.format(n): value for n, value in enumerate(values)}


def whole(value):
    return "hostname", {NODE: value}


# By title: the label that tells a panel's series apart, and their values.
PLANTED = {
    "cluster": {
        "GFLOP/s": whole(160),
        "Instructions per cycle": whole(1.5),
        "Memory bandwidth": whole(192e9),
        "CPU package power": whole(400),
        "GPU utilisation": whole(0.625),
        "GPU SM activity": whole(0.6),
        "GPU power": whole(801),
        "Hottest GPU": whole(60),
        "Jobs": whole(2),
        "CPU counters measured": whole(1),
        "Nodes with the lock held": ("instname", {"cpu": 0, "gpu": 0}),
        "Failed sources": ("instname", {"perf": 0, "gpu": 0, "jetson": 0}),
    },
    "node": {
        "GFLOP/s": each("socket", 80, 80),
        "Instructions per cycle": each("socket", 1.5, 1.5),
        "CPU clock": each("socket", 3e9, 3e9),
        "Memory bandwidth": each("socket", 96e9, 96e9),
        "CPU package power": each("socket", 200, 200),
        "CPU counters measured": whole(1),
        "GPU utilisation": each("instname", 0.75, 0.5),
        "GPU SM activity": each("instname", 0.6, 0.6, 0.6),
        "GPU tensor activity": each("instname", 0.25, 0.25, 0.25),
        "GPU memory activity": each("instname", 0.4, 0.4, 0.4),
        "GPU memory used": each("instname", 1024, 2048, 3072),
        "MIG SM activity": ("instname", {"gpu2.gi1": 0.3, "gpu2.gi2": 0.1}),
        "GPU power": each("instname", 250.5, 300, 250.5),
        "GPU temperature": each("instname", 45, 60, 45),
        "GPU XID errors": each("instname", 1, 0, 0),
    },
    "job": {
        "CPUs busy": whole(0.5),
        "GFLOP/s": whole(40),
        "Instructions per cycle": whole(1.5),
        "Memory used": whole(3 << 30),
        "CPU counters measured": whole(1),
        "GPU utilisation": whole(0.5),
        "GPU SM activity": ("instname", {"gpu1": 0.6}),
        "GPU power": ("instname", {"gpu1": 300}),
        "GPU memory used": ("instname", {"gpu1": 2048}),
    },
}


def dashboard(name):
    text = (REPO / f"config/grafana/hwperf-{name}.json").read_text()
    for variable, value in ("__rate_interval", WINDOW), ("node", NODE), ("jobid", "7"):
        text = text.replace(f"${variable}", value)
    return json.loads(text)


def queries(name):
    return {panel["title"]: panel["targets"][0]["expr"] for panel in dashboard(name)["panels"]}


def expect(site, query, label, values):
    site.prometheus.expect(query, label, pytest.approx(values, rel=0.03))


def page(site, names):
    # pmproxy cuts a long page short for a client that asks it to close, as urllib does.
    connection = http.client.HTTPConnection("127.0.0.1", site.proxy)
    connection.request("GET", f"/metrics?names={names}&hostspec={address(site.pmcd)}")
    with connection.getresponse() as reply:
        text = reply.read().decode()
    connection.close()
    return text


@pytest.mark.parametrize("name", PLANTED)
def test_each_panel_gives_the_planted_values(site, name):
    assert queries(name).keys() == PLANTED[name].keys()
    for title, query in queries(name).items():
        expect(site, query, *PLANTED[name][title])
    _, variable = dashboard(name)["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    found = wait_for(lambda: site.prometheus.query(metric), metric)
    choices = {labels[label] for labels, _ in found}
    assert choices == ({"7", "8"} if name == "job" else {NODE})


def test_the_manuals_queries_work_as_written(site):
    manual = (REPO / "docs/clusters.md").read_text()
    found = [q.replace("5m", WINDOW) for q in re.findall(r"(?s)```promql\n(.*?)```", manual)]
    expected = [
        whole(160),
        each("socket", 200, 200),
        each("instname", 250.5, 250.5, 250.5),
        ("instname", {"gpu1": 60}),
    ]
    for query, planted in zip(found, expected, strict=True):
        expect(site, query, *planted)


def test_the_alerts_metrics_are_scraped(site):
    rules = (site.files / "hwperf-alerts.yml").read_text()
    for name in set(re.findall(r"hwperf_\w+", rules)):
        if "jetson" in name or name.endswith("duration"):
            known = site.pmcd.pminfo("hwperf.jetson", "hwperf.lock").replace(".", "_").split()
            assert name in known
        else:
            wait_for(lambda name=name: site.prometheus.query(name), name)
    site.prometheus.expect('ALERTS{alertname="HwperfGpuLost"}', "instname", {})


def test_scrapes_get_fresh_values_of_what_is_read_on_demand(site):
    """Unasked, busy time is read every 12 s, and would stand still for most scrapes."""
    scrapes = 'count_over_time(hwperf_gpu_enabled{gpu="0"}[20s])'
    changes = 'changes(hwperf_gpu_enabled{gpu="0"}[20s])'
    wait_for(lambda: site.prometheus.query(f"{changes} == {scrapes} - 1 >= 3"), "fresh values", 90)


def test_a_lock_reads_as_unmeasured_and_not_as_idle(site):
    masked = [q for name in PLANTED for q in queries(name).values() if "hwperf_lock_held{inst" in q]
    assert len(masked) == 17
    with site.pmcd.locked():
        for query in masked:
            expect(site, query, "", {})
        expect(site, 'DCGM_FI_PROF_SM_ACTIVE{gpu="0"}', "", {})
        expect(site, queries("job")["GPU utilisation"], *whole(0.5))
        expect(site, queries("job")["CPU counters measured"], *whole(0))
    site.pmcd.wait_for_held(False)


def test_a_name_that_is_not_ascii_leaves_the_page_valid(site):
    program = shutil.copy("/bin/sh", site.pmcd.dir / "débit")
    job = site.mapping.parents[1] / "sys/fs/cgroup/batch/job_été"
    site.node.cpus.write(f"sys/fs/cgroup/batch/{job.name}/cpuset.cpus.effective", "6")
    tool = shutil.copy(TOOL, site.pmcd.dir / "tool")
    try:
        with users.holding(site.pmcd, [str(tool), "lock", "--", str(program), "-c", users.HOLD]):
            wait_for(lambda: "bit" in page(site, "hwperf.lock.holder"), "the holder")
            wait_for(lambda: page(site, "hwperf.job.start").count("jobid=") == 3, "the job")
            gauges = page(site, "hwperf.lock.holder,hwperf.job.start")
            run("promtool", "check", "metrics", input=gauges)
            # pmproxy does not end its counters' names in _total, which is all that is left to say.
            said = run("promtool", "check", "metrics", input=page(site, "hwperf"), check=False)
    finally:
        shutil.rmtree(job)
    assert said.returncode == 3
    assert all(line.endswith(" suffix") for line in said.stderr.splitlines()), said.stderr
