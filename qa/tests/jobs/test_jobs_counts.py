"""Jobs in real cgroups, charged with real page faults and CPU time."""

import os
import re
import time
from pathlib import Path

import pytest

from harness import NOBODY, cgroups, kernel, wait_for
from harness.cgroups import let_agent_catch_up, wait_for_values

FAULTS, CLOCK = "hwperf.job.event.faults", "hwperf.job.event.clock"
NODE_FAULTS = "hwperf.event.faults.value"
EVENTS = '[perf.events]\nfaults = "page-faults"\nclock = "cpu-clock"\n'
PERF = f'[gpu]\nengine = "off"\n[perf]\npresets = []\nmin_interval = "0s"\n{EVENTS}'
EXACT = "exact = true"
A, B = (sorted(os.sched_getaffinity(0)) * 2)[:2]
# What a workload's interpreter may fault on its own account.
SLACK = 200


def wait_for_counts(pmcd, *jobs, event=FAULTS):
    wait_for(lambda: set(pmcd.values(f"{event}.value")) == set(jobs), f"counts for {jobs}")


def wait_for_reason(pmcd, pattern):
    """The reason is published a moment after the values that it explains."""
    wait_for(lambda: re.fullmatch(pattern, pmcd.value("hwperf.job.source.reason")), pattern)


def growth(pmcd, action, *names):
    before = pmcd.fetch(*names)
    action()
    after = pmcd.fetch(*names)
    return {m: {i: after[m][i] - before[m][i] for i in before[m]} for m in before}


def test_a_job_comes_with_its_user_and_cpus_and_goes(pmcd, batch):
    pmcd.start(PERF + batch.config())
    wait_for_values(pmcd, "source.state", {"": "absent"})
    batch.add("job_41", B)
    batch.run("job_41", NOBODY)
    wait_for_values(pmcd, "user", {"job_41": "nobody"})
    job = {name: values.get("job_41") for name, values in pmcd.fetch("hwperf.job").items()}
    expected = {"id": "41", "uid": NOBODY, "cpu.list": str(B), "cpu.count": 1, "cpu.shared": 0}
    assert {name: job[f"hwperf.job.{name}"] for name in expected} == expected
    assert job["hwperf.job.cgroup"] == f"{batch.tops[0]}/job_41"
    assert job["hwperf.job.gpu.count"] is None
    labels = pmcd.pminfo("-l", "hwperf.job.uid")
    assert '"jobid":"41"' in labels and '"user":"nobody"' in labels
    batch.end("job_41")
    wait_for_values(pmcd, "id", {})
    assert (pmcd.value("hwperf.job.count"), pmcd.value("hwperf.job.seen")) == (0, 1)


def test_by_cpuset_each_job_gets_just_what_its_cpus_counted(pmcd, batch):
    pmcd.start(PERF + batch.config())
    batch.add("job_a", A)
    batch.add("job_b", B)
    a, b = batch.run("job_a"), batch.run("job_b")
    wait_for_counts(pmcd, "job_a", "job_b")
    grown = growth(pmcd, lambda: (a.fault(30_000), b.fault(10_000)), FAULTS, NODE_FAULTS)
    jobs, cpus = grown[f"{FAULTS}.value"], grown[NODE_FAULTS]
    assert jobs == {"job_a": cpus[f"cpu{A}"], "job_b": cpus[f"cpu{B}"]}
    assert jobs["job_a"] >= 30_000 and jobs["job_b"] >= 10_000


def test_exactly_each_job_gets_its_own_faults_even_on_a_shared_cpu(pmcd, batch):
    pmcd.start(PERF + batch.config(EXACT))
    batch.add("job_a", A)
    a = batch.run("job_a")
    batch.add("job_b", A)
    b = batch.run("job_b")
    wait_for_values(pmcd, "cpu.shared", {"job_a": 1, "job_b": 1})
    wait_for_counts(pmcd, "job_a", "job_b")
    assert pmcd.values("hwperf.job.cpu.exact") == {"job_a": 1, "job_b": 1}
    grown = growth(pmcd, lambda: (a.fault(30_000), b.fault(10_000), time.sleep(0.5)), FAULTS)
    assert 30_000 <= grown[f"{FAULTS}.value"]["job_a"] < 30_000 + SLACK
    assert 10_000 <= grown[f"{FAULTS}.value"]["job_b"] < 10_000 + SLACK
    # Time goes on while a job sleeps.
    assert grown[f"{FAULTS}.running"]["job_b"] >= 0.5e9 <= grown[f"{FAULTS}.enabled"]["job_b"]


@pytest.mark.parametrize("min_interval", ["0s", "1m"])
def test_a_job_is_charged_from_when_it_appeared_without_a_fetch(pmcd, batch, min_interval):
    pmcd.start(PERF.replace("0s", min_interval) + batch.config())
    wait_for(lambda: pmcd.values("hwperf.event.clock.value"), "the node's counts")
    time.sleep(1)
    start = time.monotonic_ns()
    batch.add("job_a", A)
    wait_for_values(pmcd, "cpu.count", {"job_a": 1})
    time.sleep(1)
    # Another job's start takes a reading, however long min_interval is.
    batch.add("job_b", B)
    wait_for_values(pmcd, "cpu.count", {"job_a": 1, "job_b": 1})
    assert 1e9 <= pmcd.value(f"{CLOCK}.value", "job_a") <= time.monotonic_ns() - start


def test_sharing_between_two_fetches_is_flagged_and_charged_to_nobody(pmcd, batch):
    pmcd.start(PERF + batch.config())
    batch.add("job_a", A)
    wait_for_counts(pmcd, "job_a")

    def share_for_a_while():
        time.sleep(0.5)
        batch.add("job_b", A)
        wait_for_values(pmcd, "cpu.shared", {"job_a": 1, "job_b": 1})
        time.sleep(1)
        batch.end("job_b")
        wait_for_values(pmcd, "cpu.shared", {"job_a": 0})
        time.sleep(0.5)

    names = (f"{CLOCK}.value", f"{CLOCK}.enabled", "hwperf.job.cpu.shared_time", "hwperf.job.age")
    grown = growth(pmcd, share_for_a_while, *names)
    charged, enabled, shared, age = (grown[name]["job_a"] for name in names)
    assert charged >= 1e9 and shared >= 1e9
    assert charged == pytest.approx(enabled, rel=0.02)
    assert charged + shared == pytest.approx(age, rel=0.1)


def test_a_job_without_a_cpuset_inherits_and_keeps_only_what_nobody_shares(pmcd, batch):
    (batch.tops[0] / "cpuset.cpus").write_text(f"{A},{B}")
    pmcd.start(PERF + batch.config())
    batch.add("job_wide")
    batch.run("job_wide")
    batch.add("job_narrow", A)
    narrow = batch.run("job_narrow")
    wait_for_values(pmcd, "cpu.shared", {"job_wide": 1, "job_narrow": 1})
    assert pmcd.values("hwperf.job.cpu.count") == {"job_wide": 2, "job_narrow": 1}
    grown = growth(pmcd, lambda: narrow.fault(5000), FAULTS, NODE_FAULTS)
    assert grown[f"{FAULTS}.value"] == {"job_wide": grown[NODE_FAULTS][f"cpu{B}"]}
    assert grown[f"{FAULTS}.enabled"]["job_narrow"] == 0
    wait_for_reason(pmcd, "no counts for job_narrow, whose.*")
    assert pmcd.value("hwperf.job.source.state") == "ok"
    batch.set_cpus("job_wide", B)
    wait_for_counts(pmcd, "job_wide", "job_narrow")
    wait_for_values(pmcd, "source.reason", {"": ""})


@pytest.mark.parametrize("was_seen_alive", [True, False])
def test_the_cgroup_of_a_dead_job_gives_up_its_cpus(pmcd, batch, was_seen_alive):
    pmcd.start(PERF + batch.config())
    wait_for_values(pmcd, "source.state", {"": "absent"})
    batch.add("job_dead", A)
    if was_seen_alive:
        workload = batch.run("job_dead", NOBODY)
        wait_for_values(pmcd, "uid", {"job_dead": NOBODY})
        workload.stop()
    batch.add("job_next", A)
    batch.run("job_next")
    wait_for_values(pmcd, "abandoned", {"job_dead": 1, "job_next": 0})
    wait_for_counts(pmcd, "job_next")
    assert pmcd.values("hwperf.job.cpu.shared") == {"job_dead": 0, "job_next": 0}
    wait_for_reason(pmcd, ".*given no CPU: job_dead")
    assert pmcd.value("hwperf.job.source.state") == "ok"
    batch.run("job_dead")
    wait_for_values(pmcd, "cpu.shared", {"job_dead": 1, "job_next": 1})


def test_a_helper_of_another_user_does_not_keep_the_job(pmcd, batch):
    pmcd.start(PERF + batch.config())
    batch.add("job_5", A)
    helper = batch.run("job_5", 64030)
    wait_for_values(pmcd, "uid", {"job_5": 64030})
    helper.stop()
    batch.run("job_5", 1005)
    wait_for_values(pmcd, "uid", {"job_5": 1005})


def test_a_job_in_two_hierarchies_is_one_and_its_remains_claim_no_cpu(pmcd, batch):
    if len(batch.tops) < 2:
        pytest.skip("needs cgroup v1")
    globs = ", ".join(f'"{top}/job_*"' for top in batch.tops)
    pmcd.start(f"{PERF}[jobs]\ncgroups = [{globs}]\n")
    # In this order, the scan that finds job_a finds all of job_b's directories too.
    batch.add("job_b", B)
    batch.add("job_a", A)
    wait_for_values(pmcd, "cpu.list", {"job_a": str(A), "job_b": str(B)})
    cgroups.remove(batch.tops[0] / "job_b")
    wait_for_values(pmcd, "cpu.count", {"job_a": 1, "job_b": 0})
    assert pmcd.values("hwperf.job.cpu.shared") == {"job_a": 0, "job_b": 0}


@pytest.mark.parametrize("mode", ["", EXACT])
def test_a_hardware_pmu_gives_a_job_its_instructions(pmcd, batch, mode):
    pmcd.start('[gpu]\nengine = "off"\n' + batch.config(mode))
    pmcd.wait_for_state("perf", "ok", "degraded", "absent")
    if not pmcd.values("hwperf.cpu.instructions"):
        pytest.skip("this machine has no hardware PMU; test_jobs_guest.py emulates one")
    batch.add("job_a", A)
    a = batch.run("job_a")
    wait_for(lambda: pmcd.values("hwperf.job.cpu.instructions"), "the job's counts")
    grown = growth(pmcd, lambda: a.fault(30_000), "hwperf.job.cpu.instructions")
    assert grown["hwperf.job.cpu.instructions"]["job_a"] > 30_000 * 100


@pytest.mark.parametrize("mode", ["", EXACT])
def test_the_lock_stops_a_jobs_counts_and_its_time(pmcd, batch, mode):
    pmcd.start(PERF + batch.config(mode))
    batch.add("job_a", A)
    a = batch.run("job_a")
    wait_for_counts(pmcd, "job_a")
    before = pmcd.value(f"{FAULTS}.value", "job_a")
    a.fault(5000)
    with pmcd.locked("cpu"):
        batch.add("job_b", B)
        b = batch.run("job_b")
        wait_for(lambda: len(pmcd.values(f"{FAULTS}.enabled")) == 2, "job_b's time")
        grown = growth(pmcd, lambda: (a.fault(40_000), b.fault(40_000)), FAULTS)
        assert grown[f"{FAULTS}.value"] == {}
        assert grown[f"{FAULTS}.enabled"] == {"job_a": 0, "job_b": 0}
        assert pmcd.value("hwperf.job.source.state") == "released"
    let_agent_catch_up(pmcd)
    b.fault(7000)
    after = pmcd.values(f"{FAULTS}.value")
    assert after["job_a"] - before >= 5000 and after["job_b"] >= 7000
    if mode == EXACT:
        assert after["job_a"] - before < 5000 + SLACK and after["job_b"] < 7000 + SLACK


def test_past_the_cap_a_job_is_charged_by_cpuset_and_named(pmcd, batch):
    pmcd.start(PERF + batch.config(f"{EXACT}\nmax_exact = 1"))
    batch.add("job_a", A)
    wait_for_counts(pmcd, "job_a")
    batch.add("job_b", B)
    wait_for_counts(pmcd, "job_a", "job_b")
    assert pmcd.values("hwperf.job.cpu.exact") == {"job_a": 1, "job_b": 0}
    wait_for_values(pmcd, "source.state", {"": "degraded"})
    assert re.match("job_b .*jobs.max_exact", pmcd.value("hwperf.job.source.reason"))
    clock = pmcd.values(f"{CLOCK}.value")
    assert clock["job_a"] == 0 < clock["job_b"]


def test_totals_survive_new_events_new_cpus_and_a_change_of_mode(pmcd, batch):
    pmcd.start(PERF + batch.config(EXACT))
    batch.add("job_a", A)
    a = batch.run("job_a")
    wait_for_counts(pmcd, "job_a")
    a.fault(5000)
    batch.set_cpus("job_a", B)
    more = PERF + 'again = "page-faults"\n'
    pmcd.write_config(more + batch.config(EXACT))
    wait_for(lambda: pmcd.has("hwperf.job.event.again.value"), "the new event")
    wait_for_counts(pmcd, "job_a", event="hwperf.job.event.again")
    a.fault(3000)
    assert 8000 <= pmcd.value(f"{FAULTS}.value", "job_a") < 8000 + SLACK
    assert 3000 <= pmcd.value("hwperf.job.event.again.value", "job_a") < 3000 + SLACK
    a.fault(2000)
    pmcd.write_config(more + batch.config())
    wait_for_values(pmcd, "cpu.exact", {"job_a": 0})
    assert pmcd.value(f"{FAULTS}.value", "job_a") >= 10_000


def test_a_thousand_short_jobs_leave_nothing_behind(pmcd, batch):
    pmcd.start(PERF + batch.config(f"{EXACT}\nmax_exact = 40\nkeep_ended = '0s'"))
    pid = pmcd.agent_pid()

    def come_and_go(first, last):
        for start in range(first, last, 50):
            names = [f"job_{number}" for number in range(start, start + 50)]
            for name in names:
                batch.add(name, A)
            wait_for(lambda: len(pmcd.values(f"{FAULTS}.value")) == 40, "the jobs' counts")
            wait_for_values(pmcd, "count", {"": 50})
            for name in names:
                batch.end(name)
            wait_for_values(pmcd, "id", {})

    def held():
        # The lock's threads have files of /proc open now and then.
        opened = {
            fd: to for fd, to in kernel.descriptors(pid).items() if not to.startswith("/proc")
        }
        inotifies = [fd for fd, target in opened.items() if "inotify" in target]
        watches = "".join(Path(f"/proc/{pid}/fdinfo/{fd}").read_text() for fd in inotifies)
        return len(opened), watches.count("inotify wd")

    def heap_kib():
        return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])

    wait_for_values(pmcd, "source.state", {"": "absent"})
    let_agent_catch_up(pmcd)
    # This is the last file that a new agent has open while it saves it.
    pmcd.wait_until_stored("names", "faults")
    at_rest = held()
    come_and_go(0, 200)
    warm = heap_kib()
    come_and_go(200, 1200)
    wait_for(lambda: held() == at_rest, f"descriptors and watches to be {at_rest}")
    assert pmcd.value("hwperf.job.seen") == 1200
    print(f"heap: {warm} KiB after 200 jobs, {heap_kib()} KiB after 1200")
    # The allocator's own drift is below this, and a thousand leaked jobs are far above it.
    assert heap_kib() - warm < 400


def test_an_archive_of_jobs_is_sound_and_names_them(pmcd, batch):
    pmcd.start(PERF + batch.config())

    def wait_for_logged(metric, text):
        dump = "pmdumplog", archive, f"hwperf.job.{metric}"
        wait_for(lambda: text in pmcd.run(*dump, check=False).stdout, f"{text} in the archive")

    with pmcd.logger("hwperf.job") as archive:
        for name in "job_7", "job_8":
            batch.add(name, A)
            # The job is logged first without a user, and then with one.
            wait_for_logged("id", f'"{name}"]')
            batch.run(name, NOBODY)
            wait_for_logged("user", f'"{name}"] value "nobody"')
            batch.end(name)
    checked = pmcd.run("pmlogcheck", "-w", archive)
    assert checked.stdout + checked.stderr == ""
    dump = pmcd.run("pmdumplog", "-em", archive).stdout
    assert '"jobid":"7"' in dump
    assert set(re.findall(r'or "(job_\d)"\] value "nobody"', dump)) == {"job_7", "job_8"}
