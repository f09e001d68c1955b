"""The page, in Chromium."""

import re
import shutil

import pytest
from pytest import approx

from harness.browser import Browser
from harness.planted import MINUTE
from harness.reports import HOSTILE, report

pytestmark = [
    pytest.mark.browser,
    pytest.mark.xdist_group("report-page"),
    pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed"),
]

FIGURE = "[...document.querySelectorAll('figure')].find(f => f.innerText.startsWith({!r}))"
# The colour of each piece of text, with the first background behind it.
COLOURS = """[...document.querySelectorAll('body *')]
    .filter(e => [...e.childNodes].some(n => n.nodeType == Node.TEXT_NODE && n.data.trim()))
    .map(e => {
        let behind = e;
        const style = getComputedStyle(e), paper = () => getComputedStyle(behind).backgroundColor;
        while (paper() == 'rgba(0, 0, 0, 0)') behind = behind.parentNode;
        return [e.tagName == 'text' ? style.fill : style.color, paper()];
    })"""
# Labels that leave their chart, or cross another.
CLASHES = """[...document.querySelectorAll('svg')].flatMap(svg => {
    const frame = svg.getBoundingClientRect(), texts = [...svg.querySelectorAll('text')];
    const boxes = texts.map(text => text.getBoundingClientRect());
    const crosses = (a, b) => a != b && a.left < b.right && b.left < a.right
        && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
    return texts.filter((_, n) => boxes[n].left < frame.left || boxes[n].right > frame.right + 1
        || boxes[n].bottom > frame.bottom + 1 || boxes.some(box => crosses(box, boxes[n])));
}).map(text => text.textContent)"""


@pytest.fixture(scope="module")
def browser():
    with Browser() as started:
        yield started


@pytest.fixture
def page(cluster, tmp_path):
    def write(*args):
        report("-a", cluster.dir, "--html", tmp_path / "page.html", *args)
        return tmp_path / "page.html"

    return write


def luminance(colour):
    """As WCAG 2 defines it."""
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize(
    ("width", "scheme", "media"),
    [
        (1200, "light", "screen"),
        (1200, "dark", "screen"),
        (390, "light", "screen"),
        (720, "dark", "print"),
    ],
)
def test_it_is_legible_and_needs_no_other_file(browser, page, width, scheme, media):
    browser.open(file := page(4711), width, scheme, media)
    events = [(event["method"], event["params"]) for event in browser.events]
    requests = [
        what["request"]["url"] for method, what in events if method == "Network.requestWillBeSent"
    ]
    assert requests == [file.as_uri()]
    assert [what for method, what in events if method == "Log.entryAdded"] == []
    assert browser.evaluate("document.documentElement.scrollWidth") == width
    assert browser.evaluate(CLASHES) == []
    colours = {tuple(map(luminance, pair)) for pair in browser.evaluate(COLOURS)}
    assert len(colours) > 3
    for ink, paper in colours:
        assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5
        assert (paper < ink) == (scheme == "dark" and media == "screen")


def test_each_chart_has_axes_with_units_and_a_heat_map(browser, page):
    browser.open(page(4711))
    expected = {
        "CPU load": "%",
        "Arithmetic": "GFLOP/s",
        "Memory with page cache": "GiB",
        "Power of a GPU": "W",
    }
    for title, unit in expected.items():
        texts = browser.evaluate(
            f"[...{FIGURE.format(title)}.querySelectorAll('text')].map(t => t.textContent)"
        )
        assert {unit, "0", "00:00", "time, UTC+00:00"} <= set(texts)
        assert {"dgx3", "dgx6"} <= {text.split()[0] for text in texts}
    dots = browser.evaluate("document.querySelector('#scatter .dots').getAttribute('d')")
    assert dots.count("M") > 50


def test_a_value_is_drawn_where_the_axes_say_and_a_lock_is_a_shaded_gap(browser, cluster, tmp_path):
    report(101, "-a", cluster.dir / "node3", "--html", tmp_path / "page.html")
    browser.open(tmp_path / "page.html")
    figure = FIGURE.format("Arithmetic")
    ticks = "map(t => [t.textContent, [t.x.baseVal[0]?.value, t.y.baseVal[0]?.value]])"
    at = dict(browser.evaluate(f"[...{figure}.querySelectorAll('text')].{ticks}"))
    y = at["0"][1] + (at["100"][1] - at["0"][1]) * 16 * 0.95 * 8 / 100
    a_minute = (at["00:30"][0] - at["00:00"][0]) / 30

    def drawn(minute):
        point = f"new DOMPoint({at['00:00'][0] + minute * a_minute}, {y})"
        line, shade = (f"{figure}.querySelector('path.{name}')" for name in ("median", "locked"))
        return browser.evaluate(
            f"[{line}.isPointInStroke({point}), {shade}.isPointInFill({point})]"
        )

    assert [drawn(minute) for minute in (-50, -38, -25, -12, -5, 50)] == (
        [[True, False]] + [[False, True]] * 3 + [[True, False]] * 2
    )
    shaded = browser.evaluate(f"{figure}.querySelector('path.locked').getBBox().width")
    assert shaded / a_minute * MINUTE == approx(30 * MINUTE, abs=3 * MINUTE)
    # CPU time comes from the cgroup, so the lock leaves no gap in it.
    assert (
        browser.evaluate(
            f"{FIGURE.format('CPU load')}.querySelector('path.locked').getBBox().width"
        )
        == 0
    )


@pytest.mark.parametrize("args", [[206], ["--since", 0]], ids=["job", "ranking"])
def test_names_stay_text(browser, page, args):
    browser.open(page(*args))
    assert browser.evaluate("document.querySelectorAll('img, script').length") == 0
    assert HOSTILE.split("\x1b")[0] in browser.evaluate("document.body.innerText")


def test_it_prints_on_a_few_sheets(browser, page, tmp_path):
    browser.open(page(4711))
    browser.print(tmp_path / "page.pdf")
    assert 2 <= len(re.findall(rb"/Type /Page\b", (tmp_path / "page.pdf").read_bytes())) <= 5
