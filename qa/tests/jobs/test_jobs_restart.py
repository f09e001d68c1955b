"""What is kept of jobs when the agent stops, crashes or the node reboots."""

import os
import signal
import time

import pytest

from harness import wait_for
from harness.cgroups import let_agent_catch_up, wait_for_usage, wait_for_values

CONFIG = '[gpu]\nengine = "off"\n[perf]\npresets = []\n'
FAULTS = '[perf.events]\nfaults = "page-faults"\n'
BOOT_ID = "proc/sys/kernel/random/boot_id"
ENDED = "hwperf.job.ended"


def start(pmcd, slurm, extra=""):
    pmcd.start(CONFIG + extra, ["--sysroot", slurm.root])


def run_job(pmcd, slurm, number):
    task = slurm.task(number, {"SLURM_JOB_ID": number, "SLURM_JOB_NAME": "fold"})
    slurm.start(f"job_{number}", task, "1", cpu_seconds=number)
    wait_for(lambda: pmcd.value("hwperf.job.name", f"job_{number}"), "the job's facts")


def ended_ids(pmcd):
    return sorted(pmcd.values(f"{ENDED}.id").values())


def state_file(pmcd):
    [file] = pmcd.dir.rglob("jobs.*")
    return file


def test_ended_runs_outlast_a_crash_a_stop_and_a_reboot_and_then_expire(pmcd, fake_slurm):
    for number in 1, 2:
        run_job(pmcd, fake_slurm, number)
    fake_slurm.end("job_1")
    wait_for_values(pmcd, "ended.count", {"": 1})
    before = pmcd.fetch(ENDED)
    let_agent_catch_up(pmcd)
    pmcd.restart_agent()
    wait_for(lambda: pmcd.fetch(ENDED) == before, "the same run again")

    # Job 2 runs until the node goes down, so its end is not known.
    wait_for(lambda: pmcd.value("hwperf.job.name", "job_2"), "the job's facts")
    pmcd.halt()
    fake_slurm.end("job_2")
    fake_slurm.write(BOOT_ID, "another boot")
    start(pmcd, fake_slurm, '[jobs]\nkeep_ended = "1s"\n')
    # The time for which they are kept begins when a logger first asks.
    wait_for_values(pmcd, "count", {"": 0})
    time.sleep(1.5)
    after = pmcd.fetch(ENDED)
    assert sorted(after[f"{ENDED}.cpu.time"].values()) == [10**9, 2 * 10**9]
    assert set(after[f"{ENDED}.boot"].values()) == set(before[f"{ENDED}.boot"].values())
    assert after[f"{ENDED}.end"] == before[f"{ENDED}.end"]
    wait_for_values(pmcd, "ended.count", {"": 0})
    pmcd.halt()
    assert not list(pmcd.dir.rglob("jobs.*"))


@pytest.mark.parametrize("mode", ["", "exact = true"])
def test_a_running_job_keeps_its_totals_across_a_stop_but_not_a_crash(pmcd, batch, mode):
    config = CONFIG + FAULTS + batch.config(mode)
    pmcd.start(config)
    batch.add("job_1", min(os.sched_getaffinity(0)))
    workload = batch.run("job_1")
    first = wait_for_usage(pmcd, "job_1", "event.faults.value")
    # No fetch reads these before the agent stops.
    workload.fault(20_000)
    # At a shutdown the agent gets a signal just as pmcd closes its pipe.
    os.kill(pmcd.agent_pid(), signal.SIGTERM)
    pmcd.halt()
    pmcd.start(config)
    second = wait_for_usage(pmcd, "job_1", "event.faults.value")
    assert second["event.faults.value"] >= first["event.faults.value"] + 20_000
    assert (second["appeared"], second["run"]) == (first["appeared"], first["run"])
    assert first["age"] < second["age"] and second["event.faults.enabled"] < second["age"]

    # The totals that were saved are by now lower than those served, so they are not used again.
    pmcd.restart_agent()
    third = wait_for_usage(pmcd, "job_1", "event.faults.value")
    assert third["appeared"] > second["appeared"] and pmcd.value(f"{ENDED}.count") == 0


def test_jobs_are_saved_before_their_cgroups_are_read_since_pmcd_soon_kills_the_agent(pmcd, batch):
    config = CONFIG + FAULTS + batch.config()
    pmcd.start(config)
    batch.add("job_0")
    wait_for_values(pmcd, "count", {"": 1})
    batch.end("job_0")
    wait_for(lambda: list(pmcd.dir.rglob("jobs.*")), "the ended run to be saved")
    batch.add("job_1", min(os.sched_getaffinity(0)))
    workload = batch.run("job_1")
    before = wait_for_usage(pmcd, "job_1", "event.faults.value")
    workload.fault(20_000)
    # The agent's last step replaces the file, so a second link keeps what a kill would leave.
    file, link = state_file(pmcd), pmcd.dir / "link"
    link.hardlink_to(file)
    pmcd.halt()
    if_killed, if_left_alone = link.read_text(), file.read_text()

    file.write_text(if_killed)
    pmcd.start(config)
    after = wait_for_usage(pmcd, "job_1", "event.faults.value")
    assert after["event.faults.value"] >= before["event.faults.value"] + 20_000
    assert after["appeared"] == before["appeared"]
    batch.end("job_1")

    def final_totals(saved):
        pmcd.halt()
        file.write_text(saved)
        pmcd.start(config)
        wait_for_values(pmcd, "ended.count", {"": 2})
        [run] = (run for run in pmcd.values(f"{ENDED}.id") if run.startswith("job_1@"))
        return {name: pmcd.value(f"{ENDED}.{name}", run) for name in ("age", "unread_time")}

    first, second = final_totals(if_killed), final_totals(if_left_alone)
    assert first["unread_time"] > 0
    assert first["age"] < second["age"] - second["unread_time"]


def test_a_damaged_or_unwritable_state_file_costs_only_itself(pmcd, fake_slurm):
    for number in 1, 2:
        run_job(pmcd, fake_slurm, number)
        fake_slurm.end(f"job_{number}")
        wait_for_values(pmcd, "ended.count", {"": number})
    pmcd.halt()
    file = state_file(pmcd)
    assert file.read_text().startswith("hwperf-jobs 1\n") and file.stat().st_mode & 0o77 == 0
    file.write_bytes(file.read_bytes()[:-20] + b"\0\xff")
    start(pmcd, fake_slurm)
    wait_for(lambda: ended_ids(pmcd) == ["1"], "the run that is whole")
    assert "1 of its lines are damaged" in pmcd.log()

    pmcd.halt()
    file.unlink()
    file.mkdir()
    start(pmcd, fake_slurm)
    run_job(pmcd, fake_slurm, 3)
    assert pmcd.value("hwperf.job.source.state") == "ok"
    fake_slurm.end("job_3")
    wait_for(lambda: ended_ids(pmcd) == ["3"], "the job's end")
    assert pmcd.log().count("may be lost at a restart") == 1
