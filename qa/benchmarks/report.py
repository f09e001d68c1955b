"""What `hwperf report` costs. `python3 -m benchmarks.report [PART...]` runs only some parts:

    job      a two-hour job in day-long compressed archives, beside pmlogsummary
    ranking  a ranking of such archives, beside `xz -dc` of them
    many     the time and memory of a ranking of up to 300,000 jobs in archives
    saved    the same, of up to a million jobs in saved rankings

In the first two, a node has 128 CPUs that count at random rates and 8 GPUs, and logs the default
groups every 60 s. Twelve jobs follow each other through the day. Every node has the same values, so
only the label need be compressed for each: it is in a block of its own, before blocks of 10 MiB.
"""

import functools
import json
import lzma
import os
import random
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.common import print_table
from harness import TOOL, dropins, planted
from harness.archives import LABEL_BYTES, ArchiveWriter, Instance, descriptors, label
from harness.planted import DAY, GPUS, HOUR, MIDNIGHT, MINUTE, Job, Load, SimulatedAgent
from harness.reports import ENV, always, report_json

NODES, CPUS, BLOCK = 64, 128, 10 << 20
# As pmlogger_daily packs them.
PRESET = 0
CPU_METRICS = "cycles instructions ref_cycles flops enabled running ipc_enabled flops_enabled"
JOBS_A_NODE, SAVED_JOBS_A_DAY = 3000, 10_000
# Each node's own number takes its place, so that one archive serves for all.
NODE_MARK = "#^#^"


def a_day(jobs: Sequence[Job]) -> ArchiveWriter:
    chance, writer = random.Random(417), ArchiveWriter(MIDNIGHT + 60)
    group = (dropins.CONFIG / "pmlogconf/gpu").read_text()
    of_gpus = set(re.findall(r"(?m)^\thwperf\.(gpu\.\S+)", group)) & descriptors().keys()
    of_gpus = {n for n in of_gpus if descriptors()[n].indom == descriptors()["gpu.power"].indom}
    instances = {f"cpu.{n}": [(i, f"cpu{i}") for i in range(CPUS)] for n in CPU_METRICS.split()}
    instances |= {name: [(i, f"gpu{i}") for i in range(GPUS)] for name in sorted(of_gpus)}
    counters: defaultdict[tuple[str, Instance], float] = defaultdict(float)
    for now, sample in SimulatedAgent("node", jobs, []).samples(0, DAY - 1):
        for name, wanted in instances.items():
            for instance in (one for one in wanted if one not in sample[name]):
                if "enabled" in name or "running" in name:
                    counters[name, instance] += 60e9 + chance.uniform(-1e6, 1e6)
                elif name.startswith("cpu.") or "time" in name or "bytes" in name:
                    counters[name, instance] += chance.uniform(0.2e9, 0.9e9) * 60
                elif not descriptors()[name].is_counter:
                    counters[name, instance] = chance.randrange(1, 80)
                sample[name][instance] = counters[name, instance]
        writer.add(MIDNIGHT + now, sample)
    return writer


class Block:
    """An xz block, taken out of a stream of its own."""

    def __init__(self, content: bytes) -> None:
        stream = lzma.compress(content, preset=PRESET)
        index = len(stream) - 12 - (struct.unpack("<I", stream[-8:-4])[0] + 1) * 4
        self.header, self.packed = stream[:12], stream[12:index]
        # Its two sizes, each of which ends with the first byte below 128.
        sizes = re.match(rb"(?:[\x80-\xff]*[\0-\x7f]){2}", stream[index + 2 :])
        assert sizes
        self.sizes = sizes[0]


def xz_file(blocks: Sequence[Block]) -> bytes:
    def checked(content: bytes) -> bytes:
        return struct.pack("<I", zlib.crc32(content))

    index = bytes([0, len(blocks)]) + b"".join(block.sizes for block in blocks)
    index += bytes(-len(index) % 4)
    footer = struct.pack("<I", len(index) // 4) + blocks[0].header[6:8]
    packed = b"".join(block.packed for block in blocks)
    return blocks[0].header + packed + index + checked(index) + checked(footer) + footer + b"YZ"


def write_nodes(writer: ArchiveWriter, directory: Path) -> None:
    """NODES nodes under `few`, and ten times as many, which share those files, under `many`."""
    data = bytes(writer.data)
    blocks = [Block(data[start : start + BLOCK]) for start in range(0, len(data), BLOCK)]
    files = writer.files("")
    meta = Block(files["meta"][LABEL_BYTES:])
    for number in range(NODES):
        host, volume = f"node{number}", directory / f"volume{number}"
        volume.write_bytes(xz_file([Block(label(host, writer.start, 0)), *blocks]))
        places = [directory / "few" / host, *(directory / f"many/{host}-{n}" for n in range(10))]
        for node in places:
            node.mkdir(parents=True)
            (node / "20260302.0.xz").hardlink_to(volume)
            (node / "20260302.meta.xz").write_bytes(
                xz_file([Block(label(node.name, writer.start, -1)), meta])
            )
            index = label(node.name, writer.start, -2) + files["index"][LABEL_BYTES:]
            (node / "20260302.index").write_bytes(index)


def timed(commands: Sequence[Sequence[object]]) -> tuple[float, float]:
    """Wall and CPU seconds."""
    before = os.times()
    for command in commands:
        subprocess.run(list(map(str, command)), env=ENV, stdout=subprocess.DEVNULL, check=True)
    spent = [now - then for now, then in zip(os.times(), before, strict=True)]
    return spent[4], spent[2] + spent[3]


def cost(*args: object) -> tuple[str, float, float, float]:
    """A report's first line, its wall and CPU seconds, and its peak of memory in MB.

    The peak that wait4 gives would be at least that of this program, which started it.
    """
    before, peak = os.times(), 0
    with tempfile.TemporaryFile("w+") as output:
        command = list(map(str, [TOOL, "report", *args]))
        with subprocess.Popen(command, env=ENV, stdout=output) as process:
            while process.poll() is None:
                with suppress(OSError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
                time.sleep(0.01)
        assert process.returncode == 0
        spent = [now - then for now, then in zip(os.times(), before, strict=True)]
        output.seek(0)
        return output.readline(), spent[4], spent[2] + spent[3], peak * 1024 / 1e6


def speed(few: Path, jobs: Sequence[Job]) -> Iterator[list[object]]:
    result = report_json(jobs[0].id, "-a", few)
    assert len(result["nodes"]) == NODES and not result["faults"]
    assert abs(result["totals"]["flops"] / (NODES * jobs[0].done["cpu.flops"]) - 1) < 1e-6
    # How far into a block a job begins decides how much is decompressed in vain.
    walls, cpus = zip(*(timed([[TOOL, "report", job.id, "-a", few]]) for job in jobs), strict=True)
    ours, spread = statistics.mean(walls), f"({min(walls):.2f}-{max(walls):.2f})"
    title = f"hwperf report, mean of {len(jobs)} jobs"
    yield [title, f"{ours:.2f} {spread}", f"{statistics.mean(cpus):.2f}", ""]
    job = jobs[len(jobs) // 2]
    window = ["-z", "-S", f"{job.start - 60}s", "-T", f"{job.end - job.start}s"]
    for title, options in ("pmlogsummary", []), ("pmlogsummary, told the job's times", window):
        wall, cpu = timed([["pmlogsummary", *options, node / "20260302"] for node in few.iterdir()])
        yield [title, f"{wall:.2f}", f"{cpu:.2f}", f"{wall / ours:.1f}"]


@functools.cache
def busy_nodes(directory: Path) -> tuple[list[Job], str]:
    """Writes them, and gives their jobs and the size of their archives."""

    def job(n: int) -> Job:
        start = n * 2 * HOUR + 90
        return Job(str(n), ["node"], start, start + 2 * HOUR - 10, cpus=CPUS, gpus=range(GPUS))

    jobs = [job(n) for n in range(12)]
    write_nodes(writer := a_day(jobs), directory)
    packed = (directory / "volume0").stat().st_size
    return jobs, f"in days of {len(writer.data) / 1e6:.1f} MB packed to {packed / 1e6:.1f} MB"


def one_job(directory: Path) -> None:
    jobs, size = busy_nodes(directory)
    columns = "Command", "Wall s", "CPU s", "Times as long"
    title = f"A two-hour job on {NODES} nodes, {size}"
    print_table(title, columns, speed(directory / "few", jobs[1:-1:2]))
    page = jobs[0].id, "--html", directory / "page.html", "-a"
    sizes = ("few", NODES), ("many", 10 * NODES)
    rows = ([nodes, f"{cost(*page, directory / name)[3]:.0f}"] for name, nodes in sizes)
    print_table("Memory, with --html", ("Nodes", "Peak MB"), rows)


def ranking(directory: Path) -> None:
    jobs, size = busy_nodes(directory)
    nodes = sorted((directory / "few").iterdir())[: NODES // 4]
    args = ["--since", 0, *(word for node in nodes for word in ("-a", node))]
    ranked = report_json(*args)["jobs"]
    assert [one["job"]["nodes"] for one in ranked] == [len(nodes)] * len(jobs)
    unpack = ["xz", "-dc", "-T1", *(file for node in nodes for file in node.glob("*.xz"))]
    # They take turns, so that a busy spell of the machine falls on both.
    rounds = [(timed([[TOOL, "report", *args]])[1], timed([unpack])[1]) for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print_table(
        f"A ranking of {len(nodes)} nodes, {size}; the median of {len(rounds)}",
        ("hwperf report, CPU s", "xz -dc, CPU s", "Ratio"),
        [[f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"]],
    )


def short_jobs() -> ArchiveWriter:
    """Twenty end each minute. They have 400 owners, and each has a name of its own."""
    writer = ArchiveWriter(MIDNIGHT)
    for first in range(0, JOBS_A_NODE, 20):
        now = MIDNIGHT + first * 3
        sample: defaultdict[str, dict[Instance, float | str]] = defaultdict(dict)
        for n in range(first, first + 20):
            id, start = f"{NODE_MARK}{n:04}", now - 50
            values: dict[str, float | str] = {"id": id, "name": f"run_{id}", "boot": NODE_MARK}
            values |= {"uid": 1000 + n % 400, "user": f"user{n % 400}", "account": f"lab{n % 40}"}
            values |= {"cluster": "north", "nodes": 1, "restarts": 0, "memory.peak": 1e9}
            values |= {"start": start, "end": start + 45, "age": 45e9, "cpu.time": n % 90 * 1e9}
            values |= dict.fromkeys(["cpu.count", "cpu.granted", "cpu.cores"], 2)
            values |= {"array_id": f"{NODE_MARK}0000_{n}"} if n % 400 == 0 else {}
            for leaf, value in values.items():
                sample[f"job.ended.{leaf}"][n, f"job_{id}@{start}"] = value
        writer.add(now, sample)
    return writer


def ranking_row(title: str, jobs: int, *args: object) -> list[object]:
    first_line, wall, cpu, peak = cost("--since", 0, *args)
    assert first_line.startswith((f"{jobs} jobs", "{", "id,")), first_line
    return [
        f"{jobs:,}",
        title,
        f"{wall:.2f}",
        f"{cpu:.2f}",
        f"{cpu / jobs * 1e6:.1f}",
        f"{peak:.0f}",
    ]


RANKING_COLUMNS = "Jobs", "Output", "Wall s", "CPU s", "CPU us a job", "Peak MB"


def many_jobs(directory: Path) -> None:
    writer, top = short_jobs(), directory / "short"
    for number in range(1000, 1100):
        (node := top / ("some" if number < 1025 else "more") / f"node{number}").mkdir(parents=True)
        for suffix, content in writer.files(node.name).items():
            own = content.replace(NODE_MARK.encode(), str(number).encode())
            (node / f"20260302.{suffix}").write_bytes(own)
    sizes = (25 * JOBS_A_NODE, top / "some"), (100 * JOBS_A_NODE, top)
    rows = (ranking_row("text", jobs, "-a", path) for jobs, path in sizes)
    print_table("A ranking of short jobs, from archives", RANKING_COLUMNS, rows)


def saved_entries(directory: Path) -> list[str]:
    """Those of a real ranking, with gaps for a job's id, owner and times. Half have a finding."""
    loads = Load(), Load(cpu=0.31), Load(cpu=0.07, gpus=[0.13] * GPUS), Load(cpu=0.83)
    facts = {"name": "fold_ID", "account": "chem", "partition": "main", "cluster": "north"}
    jobs = [
        Job(str(n), [f"node{n}"], 20, 20 * MINUTE, always(load), gpus=range(n // 2), facts=facts)
        for n, load in enumerate(loads)
    ]
    planted.write(directory / "four", jobs, [], (0, 22 * MINUTE))
    entries = []
    for n, entry in enumerate(report_json("--since", 0, "-a", directory / "four")["jobs"]):
        entry["job"] |= {
            "id": "ID",
            "user": "USER",
            "uid": "@uid",
            "start": "@start",
            "end": "@end",
        }
        entry["job"]["array_id"] = "ARRAY_ID" if n == 0 else None
        # Real figures have all their digits, which take longer to read.
        totals = entry["totals"]
        totals |= {
            key: value * 0.999_123_456_789 for key, value in totals.items() if type(value) is float
        }
        text = json.dumps(entry, separators=(",", ":")).replace("%", "%%")
        text = re.sub(r'"@(\w+)"', r"%(\1)s", text)
        entries.append(re.sub("ID|USER|ARRAY", r"%(\g<0>)s", text))
    return entries


def saved(directory: Path) -> None:
    entries, top, days = saved_entries(directory), directory / "saved", 100

    def write(file: Path, first_day: int, end_day: int) -> None:
        since, until = (MIDNIGHT + day * DAY for day in (first_day, end_day))
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("w") as out:
            out.write(f'{{"version": 1, "since": {since}, "until": {until}, "jobs": [')
            numbers = range(first_day * SAVED_JOBS_A_DAY, end_day * SAVED_JOBS_A_DAY)
            for n in numbers:
                end, owner = MIDNIGHT + n * DAY / SAVED_JOBS_A_DAY, n // 400 % 500
                own = {"ID": n, "ARRAY": n // 400 * 400, "USER": f"user{owner}", "uid": owner}
                out.write("\n" if n == numbers.start else ",\n")
                out.write(entries[n % len(entries)] % (own | {"start": end - 1180, "end": end}))
            out.write("]}\n")

    write(top / "first.json", 0, 30)
    for day in range(30, days):
        write(top / f"day{day}.json", day, day + 1)
    size = sum(file.stat().st_size for file in top.iterdir())
    runs = [
        ("text, from one file", 30, top / "first.json", []),
        ("text", days, top, []),
        ("JSON", days, top, ["--json"]),
        ("CSV", 30, top / "first.json", ["--csv"]),
    ]
    rows = (
        ranking_row(title, count * SAVED_JOBS_A_DAY, "-a", path, *flags)
        for title, count, path, flags in runs
    )
    print_table(f"A ranking of saved jobs, which take {size / 1e9:.1f} GB", RANKING_COLUMNS, rows)


def main() -> None:
    parts = {"job": one_job, "ranking": ranking, "many": many_jobs, "saved": saved}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"no part is called {min(unknown)}; there are {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
