"""What the page's shapes say, read from its SVG with no browser."""

import re
from dataclasses import replace
from html import unescape

import pytest
from pytest import approx

from harness import flights, planted
from harness.flights import Second, troubled
from harness.planted import GIB, HOUR, Job
from harness.reports import report, report_json

LEFT, RIGHT = 104, 516


def page(*args):
    return report("--html", "-", *args).stdout


class Figure:
    def __init__(self, html, title):
        (self.svg,) = re.findall(rf"(?s)<figcaption><b>{title}</b>.*?</svg>", html)
        ticks = re.findall(r'<text class="end" x="98" y="([\d.]+)">([\d.]+)<', self.svg)
        self.ticks = [(float(y), float(value)) for y, value in ticks]

    def path(self, name):
        return re.search(rf'<path class="{name}" d="(.*?)"', self.svg)[1]

    def value(self, y):
        (y0, least), (y1, most) = self.ticks[0], self.ticks[-1]
        return least + (float(y) - y0) / (y1 - y0) * (most - least)

    def steps(self, name):
        """Each level of a line, with the share of the time axis at which it ends."""
        steps = re.findall(r"V([\d.]+)H([\d.]+)", self.path(name))
        return [(self.value(y), (float(x) - LEFT) / (RIGHT - LEFT)) for y, x in steps]

    def shades(self):
        """The shades that each labelled row of the heat map has."""
        rows = re.findall(r'class="end row[^>]* y="([\d.]+)">(.*?)<', self.svg)
        stripes = [
            (shade, float(top), float(height))
            for shade in range(8)
            for top, height in re.findall(r" ([\d.]+)H[\d.]+v([\d.]+)", self.path(f"shade{shade}"))
        ]
        return {
            name: {shade for shade, top, height in stripes if top < float(y) < top + height}
            for y, name in rows
        }


def test_a_flight_is_charted_by_the_second_up_to_its_last(tmp_path):
    html = page("-a", flights.write(tmp_path / "flight", 66, troubled))
    expected = {
        "Supply voltage": [(12, 40), (8.2, 43), (12, 66)],
        "Board power": [(15, 63), (30, 66)],
        "GPU load": [(60, 20), (95, 50), (60, 66)],
        "Throttled by heat": [(0, 20), (100, 50), (0, 66)],
        "Memory in use": [(6, 63), (15, 66)],
        "CPU load": [(40, 66)],
    }
    for title, steps in expected.items():
        drawn = [(value, end * 66) for value, end in Figure(html, title).steps("median")]
        assert drawn == [approx(step, abs=0.1) for step in steps], title
    assert Figure(html, "Load by CPU").shades()["cpu0"] == {6}
    longest = Figure(html, "Longest kernel by thread")
    assert longest.shades() == {"detector": {0, 7}} and ">400 ms<" in longest.svg
    assert not re.search("<h2>Nodes|</i>median|had the counters", html)


def test_a_sag_of_one_second_shows_in_a_long_flight(tmp_path):
    flights.write(tmp_path / "flight", 2400, lambda age: Second(volts=9 if age == 700 else 12))
    figure = Figure(page("-a", tmp_path), "Supply voltage")
    assert min(volts for volts, _ in figure.steps("range")) == approx(9, abs=0.01)


def test_the_tables_stand_above_the_charts_and_mark_what_findings_name(cluster):
    html = page(4711, "-a", cluster.dir)
    headings = re.findall("<h2>(.*?)</h2>", html)
    assert headings.index("Nodes") < headings.index("GPUs") < headings.index("Over time")
    named = re.findall(r'<tr class="named"><td class="text">(\w+)</td><td class="text">(\w+)', html)
    assert {("dgx3", "gpu2"), ("dgx5", "gpu1")} <= set(named) and ("dgx6", "gpu0") not in named
    for term in "SM", "IPC", "Covered":
        assert f"<b>{term}</b>: " in html
    heat = Figure(html, "Temperature")
    assert heat.ticks[0][1] >= 20 and re.search(r'row named"[^>]*>dgx5 gpu1<', heat.svg)
    shades = heat.shades()
    assert max(shades.pop("dgx5 gpu1")) >= 2 + max(map(max, shades.values()))


def test_the_verdict_follows_the_findings(tmp_path):
    job = Job("1", ["a"], 0, 900, lambda *_: planted.Load(intensity=-1), gpus=(0,))
    html = page(1, "-a", planted.write(tmp_path, [job], [], (0, 1020)))
    assert re.findall("<h2>(.*?)</h2>", html)[:4] == ["Findings", "Verdict", "Totals", "GPUs"]
    assert report_json(1, "-a", tmp_path)["bottleneck"]["text"] in unescape(html)


def test_a_long_table_is_folded_but_for_its_culprit(tmp_path):
    nodes = [f"n{number}" for number in range(30)]
    job = Job("1", nodes, 0, 600, lambda node, _: planted.Load(cpu=0.2 if node == "n27" else 0.9))
    html = page(1, "-a", planted.write(tmp_path, [job], [], (0, 720)))
    shown, folded = html.split("<details><summary>10 more")
    assert '<tr class="named"><td class="text">n27<' in shown and ">n29</td>" in folded


def test_one_locked_node_neither_bends_the_median_nor_shades_the_others(cluster):
    figure = Figure(page(204, "-a", cluster.dir), "Arithmetic")
    assert [rate for rate, _ in figure.steps("median")] == approx([16 * 0.95 * 8] * 2, rel=0.01)
    assert figure.path("locked") == ""
    assert re.search(r'class="map">.*?<path class="locked" d="M', figure.svg)


def test_memory_has_a_line_at_its_limit(cluster):
    figure = Figure(page(100, "-a", cluster.dir), "Memory with page cache")
    assert figure.value(re.search(r" ([\d.]+)H", figure.path("limit"))[1]) == approx(64, abs=0.1)


PINNED = Job("1", ["a"], 0, HOUR, cpus=4, memory_limit=64 * GIB, facts={"cpu.list": "4-7"})


def with_cpus(_node, now, sample):
    """All the job's work is on cpu4 and cpu5, and another job keeps cpu0 busy."""
    busy = {(cpu, f"cpu{cpu}"): cpu in (0, 4, 5) for cpu in range(8)}
    sample["cpu.cycles"] = {cpu: is_busy * 3e9 * now for cpu, is_busy in busy.items()}
    sample["cpu.ipc_enabled"] = dict.fromkeys(busy, now * 1e9)
    return sample


def test_the_map_of_a_jobs_cores_shows_bad_pinning(tmp_path):
    planted.write(tmp_path, [replace(PINNED)], [], (0, HOUR + 120), with_cpus)
    shades = Figure(page(1, "-a", tmp_path), "Cycles by CPU").shades()
    assert shades == {"cpu4": {7}, "cpu5": {7}, "cpu6": {0}, "cpu7": {0}}


@pytest.mark.parametrize("facts", [{"cpu.shared": 2}, {"cpu.granted": 2}], ids=str)
def test_cpus_that_others_may_use_are_not_mapped_as_the_jobs(tmp_path, facts):
    job = replace(PINNED, facts={**PINNED.facts, **facts})
    html = page(1, "-a", planted.write(tmp_path, [job], [], (0, HOUR + 120), with_cpus))
    assert "CPU load" in html and "Cycles by CPU" not in html
