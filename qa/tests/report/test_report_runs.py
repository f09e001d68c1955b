"""What makes one job and one run of it: steps, pauses, requeues, ids, owners and the clock."""

import re

import pytest
from pytest import approx

from harness import archives, dropins, planted, run
from harness.archives import SINGULAR, ArchiveWriter
from harness.planted import HOUR, MIDNIGHT, MINUTE, Fault, Job, Load, SimulatedAgent
from harness.reports import always, report, report_json

BUSY, FIRST_RUN = always(Load(cpu=1)), {"restarts": 0}
SLUID = "s5K1KKYAYG5D00"


def write(directory, jobs, faults=(), end=2 * HOUR, **more):
    return planted.write(directory, jobs, faults, (0, end), **more)


def samples(jobs, faults=(), end=2 * HOUR):
    """Those of the node `a`, with their times since 1970."""
    return [(MIDNIGHT + now, one) for now, one in SimulatedAgent("a", jobs, faults).samples(0, end)]


def step(nodes, start, end, facts=FIRST_RUN, load=BUSY, **more):
    """Of job 1, from and to a minute."""
    return Job("1", nodes, start * MINUTE + 10, end * MINUTE + 10, load, facts=facts, **more)


def ranked(top, *args):
    return report_json("-a", top, *(args or ["--since", 0]))["jobs"]


def codes(result):
    return [finding["code"] for finding in result["findings"]]


def says(result, words):
    return any(words in caveat for caveat in result["caveats"])


def test_steps_and_the_pauses_between_them_are_one_run(tmp_path):
    steps = [step("a", 0, 10, gpus=[0]), step("a", 40, 50, gpus=[0]), step("a", 59, 60, gpus=[0])]
    result = report_json(1, "-a", write(tmp_path, steps))
    totals = result["totals"]
    assert len(result["runs"]) == len(ranked(tmp_path)) == 1
    assert result["job"]["seconds"] == HOUR
    assert totals["cpu_seconds"] == approx(16 * 21 * MINUTE)
    assert totals["granted_core_seconds"] == approx(16 * HOUR)
    assert totals["gpu_busy_percent"] == approx(90 * 21 / 60)


def test_a_node_is_granted_also_before_its_first_step_and_after_its_last(tmp_path):
    facts = FIRST_RUN | {"allocation_start": MIDNIGHT + 10 * MINUTE + 10}
    write(tmp_path, [step("a", 20, 70, facts), step("b", 30, 40, facts)])
    result = report_json(1, "-a", tmp_path)
    assert result["job"]["start"] == facts["allocation_start"]
    loads = [node["totals"]["cpu_percent"] for node in result["nodes"]]
    assert loads == approx([100 * 50 / 60, 100 * 10 / 60])


def test_a_pause_in_which_nothing_was_logged_is_not_idle(tmp_path):
    steps = [step("a", 0, 10), step("a", 25, 35), step("a", 50, 60)]
    write(tmp_path, steps, [Fault("logger_down", "a", 12 * MINUTE, 49 * MINUTE)])
    result = report_json(1, "-a", tmp_path)
    assert result["totals"]["cpu_percent"] == approx(100) and codes(result) == []
    assert says(result, "Nothing was logged for 38m00s on a")


@pytest.mark.parametrize(
    "second",
    [{"restarts": 1}, {"restarts": 0, "allocation_start": MIDNIGHT + 30 * MINUTE + 10}],
    ids=["requeued", "id used again"],
)
def test_a_requeue_is_another_run(tmp_path, second):
    first = FIRST_RUN | {"allocation_start": MIDNIGHT + 10}
    write(tmp_path, [step("a", 0, 10, first), step("a", 30, 35, second), step("a", 40, 45, second)])
    seconds = [report_json(1, "-a", tmp_path, "--run", n)["job"]["seconds"] for n in (1, 2)]
    assert seconds == [10 * MINUTE, 15 * MINUTE] and len(ranked(tmp_path)) == 2


@pytest.mark.parametrize("first", [FIRST_RUN, {}], ids=["of one", "of both"])
def test_two_batch_scripts_are_two_runs_although_the_facts_were_not_read(tmp_path, first):
    script = {"batch_step": 1}
    write(tmp_path, [step("a", 0, 10, first | script), step("a", 30, 35, script)])
    rows = ranked(tmp_path)
    assert sorted(row["job"]["seconds"] for row in rows) == [5 * MINUTE, 10 * MINUTE]


def test_without_the_facts_the_parts_are_summed_and_run_picks_one(tmp_path):
    write(tmp_path, [step("a", 0, 10, {}), step("a", 30, 35, {})])
    result, [row] = report_json(1, "-a", tmp_path), ranked(tmp_path)
    assert result["totals"]["cpu_seconds"] == row["totals"]["cpu_seconds"] == 16 * 15 * MINUTE
    assert result["totals"]["cpu_percent"] == approx(100)
    assert report_json(1, "-a", tmp_path, "--run", 2)["totals"]["cpu_seconds"] == 16 * 5 * MINUTE


def test_a_part_whose_owner_and_facts_were_never_read_joins_its_job(tmp_path):
    nothing = {"id": SLUID, "uid": None, "user": None}
    facts = FIRST_RUN | {"sluid": SLUID, "cluster": "north"}
    parts = [step("a", 0, 10, facts, cgroup=SLUID), step("ab", 11, 12, nothing, cgroup=SLUID)]
    [row] = ranked(write(tmp_path, parts), "--user", "ada")
    assert (row["job"]["id"], row["job"]["nodes"]) == ("1", 2)
    assert row["totals"]["cpu_seconds"] == 16 * 12 * MINUTE


def test_a_job_is_its_cluster_id_and_owner(tmp_path):
    jobs = [step("a", 0, 10, {"cluster": "north"}), step("b", 0, 20, {"cluster": "south"})]
    write(tmp_path, [*jobs, step("c", 0, 30, {"cluster": "south"}, user="bob")])
    rows = [
        (row["job"]["cluster"], row["job"]["user"], row["job"]["seconds"])
        for row in ranked(tmp_path)
    ]
    assert sorted(rows) == [("north", "ada", 600), ("south", "ada", 1200), ("south", "bob", 1800)]


def test_a_job_is_found_by_each_of_its_ids(tmp_path):
    def job(number, cgroup=None, **facts):
        return Job(str(number), [f"n{number}"], 10, 200, facts=facts, cgroup=cgroup)

    jobs = [job(4711, array_id="4711_9"), job(4714, array_id="4711_3"), job(12, array_id="4711_4")]
    # The first was submitted from the task 4711_3, and has inherited its variables.
    jobs += [job(4720, array_id="4711_3"), job(801, het_id="800+1"), job(5, sluid="s5K1KKYAYG5E00")]
    write(tmp_path, [*jobs, job(900, SLUID, sluid=SLUID)], end=10 * MINUTE)
    names = {"4711": 4711, "4711_9": 4711, "4711_3": 4714, "4711_3.0": 4714, "4711_4": 12}
    names |= {"800+1": 801, "4714.batch": 4714, "900": 900, SLUID: 900, "s5K1KKYAYG5E00": 5}
    assert {name: int(report_json(name, "-a", tmp_path)["job"]["id"]) for name in names} == names
    for name in "4711_5", "800+2", "471":
        assert report(name, "-a", tmp_path, check=False).returncode == 1


def test_the_grant_is_in_physical_cores_and_is_never_guessed(tmp_path):
    half, unknown = always(Load(cpu=0.5)), {"cpu.granted": None, "cpu.cores": None}
    jobs = [
        Job("1", "a", 10, HOUR, half, facts={"cpu.cores": 8}),
        Job("2", "b", 10, HOUR, half, facts=unknown),
    ]

    def as_of_0_2(_node, _now, sample):
        return {
            name: one for name, one in sample.items() if not name.endswith((".granted", ".cores"))
        }

    for edit, expected in (planted.with_boot, [100, None]), (as_of_0_2, [50, 50]):
        top = write(tmp_path / edit.__name__, jobs, edit=edit)
        assert [report_json(n, "-a", top)["totals"]["cpu_percent"] for n in (1, 2)] == expected


@pytest.mark.parametrize("gpus", [(), (0, 1)], ids=["cores", "GPUs"])
def test_suspended_time_is_neither_idle_nor_a_collapse(tmp_path, gpus):
    suspension = Fault("suspend", "a", 20 * MINUTE + 25, 2 * HOUR)
    write(tmp_path, [Job("1", "a", 10, 2 * HOUR, gpus=gpus)], [suspension], 2 * HOUR + MINUTE)
    result = report_json(1, "-a", tmp_path)
    assert codes(result) == [] and result["totals"]["cpu_percent"] == approx(95)
    assert result["totals"]["gpu_busy_percent"] == (approx(90) if gpus else None)
    assert [gpu["busy_percent"] for gpu in result["nodes"][0]["gpus"]] == [approx(90)] * len(gpus)


def test_time_that_was_not_read_is_not_idle(tmp_path):
    job = Job("1", "a", 10, HOUR + 50, lambda _, age: Load(cpu=age < HOUR))

    def unread(_node, _now, sample):
        return sample | {"job.ended.unread_time": dict.fromkeys(sample["job.ended.id"], 40e9)}

    write(tmp_path, [job], edit=unread)
    assert report_json(1, "-a", tmp_path)["totals"]["cpu_percent"] == approx(100)


@pytest.mark.parametrize(("seconds", "hertz"), [(0, approx(planted.HERTZ)), (300, None)])
def test_cycles_give_no_clock_where_much_cpu_time_was_not_read(tmp_path, seconds, hertz):
    def unread(_node, _now, sample):
        runs = sample["job.ended.id"]
        return sample | {"job.ended.unread_time": dict.fromkeys(runs, seconds * 1e9)}

    write(tmp_path, [Job("1", "a", 10, HOUR)], edit=unread)
    assert report_json(1, "-a", tmp_path)["totals"]["clock_hertz"] == hertz


@pytest.mark.parametrize("seconds", [HOUR, -HOUR // 3])
@pytest.mark.parametrize("at", [30 * MINUTE, HOUR + 20], ids=["midway", "at the end"])
def test_a_step_of_the_clock_wastes_nothing(tmp_path, seconds, at):
    stepped = []
    for time, sample in samples([Job("1", "a", 10, HOUR + 30)]):
        sample["job.ended.end"] = {
            one: end + seconds for one, end in sample["job.ended.end"].items()
        }
        sample["uptime"][SINGULAR] = (time - MIDNIGHT) * 1e6
        stepped.append((time + seconds * (time > MIDNIGHT + at), sample))
    archives.save(tmp_path / "a", "a", stepped)
    for result in report_json(1, "-a", tmp_path), *ranked(tmp_path):
        assert result["job"]["seconds"] == approx(HOUR + 20)
        assert result["totals"]["cpu_percent"] == approx(95)
        assert (codes(result), result["caveats"]) == ([], [])
    assert not says(report_json("-a", tmp_path), "Nothing was logged")


def test_final_totals_that_are_served_again_after_a_reboot_count_once(tmp_path):
    """The logger had those of job 1 before the reboot, and those of job 2 only after it."""
    jobs = [Job("1", "a", 10, HOUR - 100), Job("2", "a", 10, HOUR + 10)]
    logged = [(time, planted.with_boot("a", 0, one)) for time, one in samples(jobs)]
    archives.save(tmp_path / "before", "a", logged[:60])
    _, served = logged[60]
    assert len(served["job.ended.id"]) == 2
    served |= {"boot": {SINGULAR: "another"}, "pid": {SINGULAR: 7}}
    archives.save(
        tmp_path / "after", "a", [(MIDNIGHT + 5 * HOUR + n * MINUTE, served) for n in range(3)]
    )
    for job in jobs:
        result = report_json(job.id, "-a", tmp_path)
        assert result["totals"]["cpu_seconds"] == approx(job.done["cpu.time"] / 1e9)
        assert (result["nodes"][0]["final_totals"], result["caveats"]) == (True, [])
    assert len(ranked(tmp_path, "--since", 0, "--until", MIDNIGHT + 2 * HOUR)) == 2
    assert ranked(tmp_path, "--since", MIDNIGHT + 2 * HOUR) == []


def test_a_job_that_ended_while_no_agent_ran_has_what_the_agent_last_read(tmp_path):
    """The agent stopped 30 s after the last sample, and job 2 began in between."""
    jobs = [Job("1", "a", 10, HOUR + 30), Job("2", "a", HOUR + 10, HOUR + 30)]
    logged = samples(jobs)
    _, served = logged[60]
    later = MIDNIGHT + HOUR + 4 * MINUTE, served | {"job.ended.end": {}}
    archives.save(tmp_path / "a", "a", [*logged[:60], later])
    for job in jobs:
        result = report_json(job.id, "-a", tmp_path)
        assert result["totals"]["cpu_seconds"] == approx(job.done["cpu.time"] / 1e9)
        assert result["totals"]["cpu_percent"] == approx(95) and not result["job"]["running"]
        assert says(result, "up to the last 3m30s is missing")


def test_a_job_that_came_and_went_unseen_is_counted_and_has_no_figures(tmp_path):
    told = {"id": "1", "start": MIDNIGHT + 10, "end": MIDNIGHT + 10.5}
    sample = {name: {} for name in planted.job_metrics()}
    sample |= {
        f"job.ended.{leaf}": {(5, f"job_1@{MIDNIGHT + 10}"): one} for leaf, one in told.items()
    }
    archives.save(tmp_path / "a", "a", [(MIDNIGHT + MINUTE, sample)])
    [row] = ranked(tmp_path)
    assert (row["job"]["seconds"], row["totals"]["cpu_seconds"]) == (0.5, None)


@pytest.mark.parametrize("earlier", [0.001, 0.8], ids=["at the same time", "at another"])
def test_a_metric_that_is_logged_in_a_record_of_its_own_changes_nothing(tmp_path, earlier):
    """The second run is in the instance of the first, and soon has greater counts."""
    jobs = [Job("1", "a", 10, 100, gpus=[0], facts=FIRST_RUN)]
    jobs += [Job("1", "a", 105, 15 * MINUTE, gpus=[0], facts={"restarts": 1}, cpus=128)]
    logged = samples(jobs, [Fault("restart", "a", 8 * MINUTE + 20)], 17 * MINUTE)

    def figures(name, samples):
        rows = ranked(archives.save(tmp_path / name, "a", samples))
        # A rate rests on two metrics, which must be of the same time for it to be exact.
        is_exact = re.compile("." if earlier < 0.1 else "cpu_seconds|flops$|gpu_busy_seconds").match
        return [
            (
                {key: row["job"][key] for key in ("id", "user", "start", "end", "restarts")},
                row["caveats"],
                row["totals"].pop("events"),
                approx({key: one for key, one in row["totals"].items() if is_exact(key)}, rel=1e-4),
            )
            for row in sorted(rows, key=lambda row: row["job"]["start"])
        ]

    expected = [(*row[:3], row[3].expected) for row in figures("together", logged)]
    leaves = "memory.used cpu.time cpu.flops id run age start appeared ended.end ended.cpu.time"
    for apart in *(f"job.{leaf}" for leaf in leaves.split()), "pid", "gpu.prof.time.sm_active":
        split = []
        for time, sample in logged:
            rest = {name: values for name, values in sample.items() if name != apart}
            split += [(time - earlier, {apart: sample[apart]}), (time, rest)]
        assert figures(apart, split) == expected, apart


def test_a_period_that_begins_inside_a_job_has_all_of_it(tmp_path):
    job = Job(
        "1", "a", 10, 2 * HOUR, lambda _, age: Load(gpus=(0.9, 0.9 * (age < HOUR))), gpus=(0, 1)
    )
    write(tmp_path, [job], [Fault("xid", "a", 600), Fault("restart", "a", 1820)], 3 * HOUR)
    [whole] = ranked(tmp_path)
    assert "gpu_xid" in codes(whole) and "gpu_unused" not in codes(whole)
    assert ranked(tmp_path, "--since", MIDNIGHT + HOUR + 600) == [whole]


def test_a_job_that_is_between_steps_at_the_end_of_a_period_is_running(tmp_path):
    write(tmp_path, [step("a", 0, 10), step("b", 80, 90)])
    [so_far] = ranked(tmp_path, "--since", 0, "--until", MIDNIGHT + 30 * MINUTE)
    assert so_far["job"]["running"] and so_far["totals"]["cpu_seconds"] == 16 * 10 * MINUTE
    assert ranked(tmp_path, "--since", MIDNIGHT + 85 * MINUTE) == ranked(tmp_path)


def test_what_the_agent_dropped_and_multiplexed_counts_are_said(tmp_path):
    def edit(node, now, sample):
        is_late = node == "a" and now > 90 * MINUTE
        sample["job.ended.dropped"][SINGULAR] = 7 * is_late
        sample["cuda.refused"][SINGULAR] = 3 * is_late
        sample["cpu.enabled"][0, "cpu0"] = now * 1e9
        sample["cpu.running"][0, "cpu0"] = now * 1e9 / (3 if node == "a" else 1)
        return sample

    write(tmp_path, [Job("1", "a", 10, 100 * MINUTE), Job("2", "b", 10, 100 * MINUTE)], edit=edit)
    result = report_json(1, "-a", tmp_path)
    assert (
        says(result, "7 jobs on a")
        and says(result, "3 traced")
        and says(result, "multiplexed on a")
    )
    assert result["totals"]["coverage_percent"] == approx(100 / 3)
    assert report_json(2, "-a", tmp_path)["caveats"] == []
    assert says(report_json("-a", tmp_path, "--since", 0), "7 jobs on a")
    assert not says(report_json("-a", tmp_path, "--since", 0, "--until", MIDNIGHT + HOUR), "7 jobs")


def test_an_archive_that_pmlogreduce_has_thinned_says_so(tmp_path):
    write(tmp_path / "full", [Job(str(n), "a", n * 170 + 10, n * 170 + 170) for n in range(40)])
    run(
        dropins.PROGRAMS / "pmlogreduce",
        "-t",
        "10min",
        tmp_path / "full/a/20260302",
        tmp_path / "thin",
    )
    assert says(report_json("-a", tmp_path / "thin", "--since", 0), "Records are 10m00s apart")
    assert report_json("-a", tmp_path / "full", "--since", 0)["caveats"] == []


@pytest.mark.parametrize("has_job_metric", [True, False], ids=["by job", "by owner in 0.2"])
def test_a_job_has_its_traced_threads_once(tmp_path, has_job_metric):
    """Job 1 has two steps between the samples in which `ours` works. Job 2 has the same owner."""
    jobs = [Job("1", "a", 70, 80), Job("1", "a", 90, 100), Job("2", "a", 10, 300)]
    threads = {(1, "10.1 ours"): "1", (2, "20.1 other_job"): "2", (3, "30.1 other_user"): None}
    logged, writer = samples(jobs, end=10 * MINUTE), ArchiveWriter(MIDNIGHT + MINUTE)
    for time, sample in logged:
        listed = threads if time > MIDNIGHT + MINUTE else {}
        sample["cuda.thread.kernel_time"] = dict.fromkeys(listed, 5e9)
        sample["cuda.thread.enabled"] = dict.fromkeys(listed, 9e9)
        if has_job_metric:
            sample["cuda.thread.job"] = {one: job for one, job in listed.items() if job}
        writer.add(time, sample)
    [uid] = logged[0][1]["job.uid"].values()
    writer.label_owners(MIDNIGHT + 2 * MINUTE, "cuda.thread.enabled", {1: uid, 2: uid, 3: uid + 1})
    base = writer.save(tmp_path / "a", "a")
    assert f'{{"uid":{uid + 1}}}' in run("pmdumplog", "-e", base).stdout
    found = report_json(1, "-a", tmp_path)["nodes"][0]["threads"]
    expected = {"ours": 5} if has_job_metric else {"ours": 5, "other_job": 5}
    assert {thread["name"]: thread["kernel_seconds"] for thread in found} == expected
