"""However archives are copied, split, merged, renamed or filed, they say the same of each job."""

import functools
import os
import random
import shutil

import pytest
from pytest import approx

from harness import archives, planted, run
from harness.archives import SINGULAR
from harness.planted import HOUR, MIDNIGHT, MINUTE, Fault, Job, Load, SimulatedAgent
from harness.reports import always, report, report_json

NODES, END = ("n1", "n2", "n3"), 80 * MINUTE


@functools.cache
def cluster(has_boots):
    """Each node's samples. Job 0 is on every node all the time, so any two archives share a run."""
    slow, first, second = always(Load(cpu=0.2, gpus=(0.1, 0.9))), {"restarts": 0}, {"restarts": 1}
    jobs = [
        Job("0", NODES, 5, END + HOUR, user="lin"),
        Job("1", ["n1", "n2"], 20, 3000, slow, gpus=(0, 1)),
        Job("2", ["n3"], 100, 900, slow, facts=first),
        Job("2", ["n3", "n2"], 1500, 1520, facts=first),
        Job("2", ["n2"], 2600, 3500, slow, facts=first),
        Job("2", ["n3"], 3600, 4200, facts=second),
        Job("3", ["n1"], 300, 1000, slow, user="bob"),
        Job("3", ["n1"], 2000, 2400, user="bob"),
        Job("3", ["n3"], 500, 2200, user="kim"),
        *(Job(str(10 + n), [NODES[n % 3]], 130 + 415 * n, 150 + 435 * n) for n in range(10)),
    ]
    faults = [
        Fault("restart", "n2", 1825),
        Fault("lock", "n1", 600, 1210),
        Fault("xid", "n1", 1400),
    ]
    logged = {}
    for node in NODES:
        logged[node] = []
        for now, sample in SimulatedAgent(node, jobs, faults).samples(0, END):
            # The GPUs that no job holds would be most of the time that it takes to write them.
            for name in [name for name in sample if name.startswith("gpu.")]:
                sample[name] = dict(list(sample[name].items())[:2])
            logged[node].append(
                (MIDNIGHT + now, planted.with_boot(node, now, sample) if has_boots else sample)
            )
    return logged


def pieces(chance, samples):
    """Archives that together have every sample."""
    cuts = sorted(chance.sample(range(1, len(samples)), chance.randrange(5)))
    split = [
        samples[max(0, start - chance.choice([0, 0, 1, 10])) : end]
        for start, end in zip([0, *cuts], [*cuts, len(samples)], strict=True)
    ]
    if len(split) > 2:
        # As pmlogextract merges two, with a gap between them that a third fills.
        split[0] += [one for one in split.pop() if one[0] > split[0][-1][0]]
    for _ in range(chance.randrange(3)):
        start = chance.randrange(len(samples))
        excerpt = samples[start : start + chance.randrange(1, 30)]
        names = chance.choice(
            [None, ["pid"], ["job.memory.used", "job.cpu.time"], ["gpu.time.busy"]]
        )
        if names:
            excerpt = [(time, {name: one.get(name, {}) for name in names}) for time, one in excerpt]
        split.append(excerpt)
    return split + chance.sample(split, chance.randrange(2))


def rearrange(chance, top, has_boots):
    bases = []
    for node, samples in cluster(has_boots).items():
        hosts = []
        for piece in pieces(chance, samples):
            # Without a run in it, nothing would show whose an archive of another name is.
            names = [node, f"{node}.example.org", *[f"was-{node}"] * has_boots]
            hosts.append(host := chance.choice(names if "job.run" in piece[0][1] else hosts))
            folders = [chance.choice(["2026", "a,b", node]) for _ in range(chance.randrange(5))]
            bases.append(
                archives.save(top.joinpath(*folders, f"{chance.random():.8f}"), host, piece)
            )
            if chance.random() < 0.3:
                run("xz", "-0", "--block-size=20KiB", f"{bases[-1]}.0", f"{bases[-1]}.meta")
    chance.shuffle(bases)
    return chance.choice([["-a", top], [word for base in bases for word in ("-a", base)]])


def figures(rows):
    """By run, flat enough to be compared approximately."""
    flat = {}
    for row in rows:
        key = row["job"]["id"], row["job"]["user"], row["job"]["start"]
        assert (*key, "id") not in flat
        events = row["totals"]["events"]
        found = {finding["code"]: finding["figure"] for finding in row["findings"]}
        # Hosts are renamed, so the fullest node's name may differ.
        fullest = (row["totals"]["fullest_node"] or {}).get("memory_peak_bytes")
        nested = {"events": 0, "fullest_node": fullest}
        for name, value in (row["job"] | row["totals"] | events | found | nested).items():
            flat[*key, name] = value
    return flat


def differences(rows, expected):
    ours, theirs = figures(rows), figures(expected)
    pairs = {key: (ours.get(key, "absent"), theirs.get(key, "absent")) for key in ours | theirs}
    return {key: (a, b) for key, (a, b) in pairs.items() if a != approx(b, rel=1e-5)}


@pytest.mark.parametrize("has_boots", [True, False], ids=["boots", "as of 0.2"])
def test_no_rearrangement_changes_a_job_and_periods_add_up(tmp_path, has_boots):
    for node, samples in cluster(has_boots).items():
        archives.save(tmp_path / "plain" / node, node, samples)
    plain = report_json("-a", tmp_path / "plain", "--since", 0)["jobs"]
    ended = [row for row in plain if not row["job"]["running"]]
    assert len(ended) == len(plain) - 1 == 15
    # In 8, one archive fills another's gap across a restart. In 36, one names no run at all.
    for seed in 8, 36, *range(100, 100 + int(os.environ.get("HWPERF_TEST_SEEDS", "1"))):
        print("seed", seed)
        chance = random.Random(seed)
        paths = rearrange(chance, tmp_path / str(seed), has_boots)
        whole = report_json(*paths, "--since", 0)
        assert differences(whole["jobs"], plain) == {}
        assert (whole["faults"], whole["caveats"], whole["nodes_not_logged"]) == ([], [], [])

        row = chance.choice([row for row in ended if row["job"]["id"] not in "23"])
        alone = report_json(*paths, row["job"]["id"])
        assert differences([alone], [row]) == {}

        # One cut is at the very end of a job.
        cuts = sorted(
            {0, row["job"]["end"], MIDNIGHT + chance.uniform(0, END), MIDNIGHT + END + HOUR}
        )
        counted = []
        for since, until in zip(cuts, cuts[1:], strict=False):
            rows = report_json(*paths, "--since", since, "--until", until)["jobs"]
            counted += [one for one in rows if not one["job"]["running"]]
            under_way = [one for one in ended if one["job"]["start"] < until <= one["job"]["end"]]
            running = [one for one in rows if one["job"]["running"] and one["job"]["id"] != "0"]
            assert len(running) == len(under_way)
        assert differences(counted, ended) == {}


def test_archives_are_found_at_any_depth_and_through_a_loop_of_links(tmp_path):
    month = planted.write(
        tmp_path / "a, b/2026/03/02", [Job("1", ["n1", "n2"], 20, 600)], [], (0, 900)
    )
    (month / "n1/up").symlink_to(tmp_path)
    result = report_json(1, "-a", tmp_path)
    assert (result["job"]["nodes"], result["faults"]) == (2, [])


@pytest.mark.parametrize("directories", [("left", "right"), ("both", "both")])
def test_machines_of_one_name_are_told_apart_by_their_records(tmp_path, directories):
    """Each has an archive for each of two hours."""
    job = Job("1", ["left", "right"], 20, 100 * MINUTE)
    for pid, (node, directory) in enumerate(zip(job.nodes, directories, strict=True)):
        logged = SimulatedAgent(node, [job], []).samples(0, 2 * HOUR)
        logged = [(MIDNIGHT + now + pid, one | {"pid": {SINGULAR: pid}}) for now, one in logged]
        for hour, piece in enumerate([logged[:60], logged[60:]]):
            archives.save(tmp_path / directory / f"{hour}{node}", "localhost", piece)
    result = report_json(1, "-a", tmp_path)
    names = ["left", "right"] if len(set(directories)) == 2 else ["localhost", "localhost#2"]
    assert [node["name"] for node in result["nodes"]] == names
    assert result["totals"]["cpu_seconds"] == approx(job.done["cpu.time"] / 1e9)


@pytest.mark.parametrize("has_boots", [True, False], ids=["boots", "as of 0.2"])
@pytest.mark.parametrize(("later", "watts"), [(0, 20), (0.3, 10), (303, 10)])
def test_flights_of_a_robot_with_no_clock_are_separate_recordings(
    tmp_path, has_boots, later, watts
):
    def flight(name, start, watts):
        def sample(age):
            values = {
                "jetson.energy.total": watts * age * 1e3,
                "jetson.energy.total_enabled": age * 1e6,
            }
            return {
                n: {SINGULAR: one}
                for n, one in (values | ({"boot": name} if has_boots else {})).items()
            }

        archives.save(
            tmp_path / name, "robot", [(start + age, sample(age)) for age in range(10, 611, 10)]
        )

    flight("first", 30, 10)
    flight("second", 30 + later, watts)
    run("pmlogextract", tmp_path / "first", tmp_path / "copy")
    assert len(report_json("-a", tmp_path)["recordings"]) == 2
    nodes = report_json("-a", tmp_path, "--recording", "all")["nodes"]
    assert [node["name"] for node in nodes] == ["robot", "robot#2"]
    assert [node["totals"]["board_energy_joules"] for node in nodes] == approx([6000, 600 * watts])


def test_a_gap_in_a_merged_archive_is_said(tmp_path):
    jobs = [Job("1", ["a", "b"], HOUR, HOUR + 10 * MINUTE)]
    planted.write(
        tmp_path, jobs, [Fault("logger_down", "b", 30 * MINUTE, 100 * MINUTE)], (0, 2 * HOUR)
    )
    assert report_json(1, "-a", tmp_path)["nodes_not_logged"] == ["b"]
    [caveat] = report_json("--since", 0, "-a", tmp_path)["caveats"]
    assert "Nothing was logged for 1h11m on b" in caveat


def cut(file, count):
    os.truncate(file, max(0, os.path.getsize(file) - count))


HARMS = {
    "volume cut": lambda base: cut(f"{base}.0", 10),
    "metadata cut": lambda base: cut(f"{base}.meta", 10),
    "metadata ends in zeros": lambda base: cut(f"{base}.meta", -4096),
    "xz cut": lambda base: (
        run("xz", "-0", "--block-size=20KiB", f"{base}.0"),
        cut(f"{base}.0.xz", 900),
    ),
    "gzip cut": lambda base: (run("gzip", f"{base}.0"), cut(f"{base}.0.gz", 100)),
    "index empty": lambda base: cut(f"{base}.index", 10**9),
    "index ends in zeros": lambda base: cut(f"{base}.index", -4096),
    "half packed": lambda base: (run("xz", "-k", f"{base}.meta"), cut(f"{base}.meta.xz", 300)),
}


def test_what_precedes_a_damaged_tail_is_reported(tmp_path):
    jobs = [Job("1", ["a"], 20, HOUR), Job("2", ["a"], 100 * MINUTE, 3 * HOUR)]
    whole = planted.write(tmp_path / "whole", jobs, [], (0, 2 * HOUR))
    expected = report_json(1, "-a", whole)
    for name, harm in HARMS.items():
        top = shutil.copytree(whole, tmp_path / name)
        harm(top / "a/20260302")
        result = report_json(1, "-a", top)
        assert (result["totals"], result["caveats"]) == (expected["totals"], []), name
        last = report_json(2, "-a", top)
        assert len(last["faults"]) == (not name.startswith(("index", "half"))), name
        is_said = any("damaged from" in caveat for caveat in last["caveats"])
        assert is_said == (name in ("volume cut", "xz cut", "gzip cut")), name


def test_a_report_makes_no_file_that_an_interrupt_could_leave(tmp_path):
    """Long names make a few jobs too large to stay in memory."""
    ended = [(n, f"job_{n}@{MIDNIGHT}") for n in range(300)]
    values = {"start": MIDNIGHT, "end": MIDNIGHT + 5, "cpu.time": 4e9, "name": "n" * 5000}
    sample = {f"job.ended.{leaf}": dict.fromkeys(ended, one) for leaf, one in values.items()}
    base = archives.save(tmp_path / "a", "a", [(MIDNIGHT + MINUTE, sample)])
    run("xz", "-0", f"{base}.0")
    (temporary := tmp_path / "temporary").mkdir()
    # Any name that came or went in the directory would change its time.
    os.utime(temporary, (0, 0))
    for place in temporary, tmp_path / "missing":
        text = report("--since", 0, "-a", base, env={**os.environ, "TMPDIR": str(place)}).stdout
        assert text.startswith("300 jobs")
    assert temporary.stat().st_mtime == 0
