"""The MailProg, called as slurmctld calls it, with a mail program that writes to a file."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from harness import REPO, TOOL, planted, wait_for
from harness.planted import MINUTE, Job

SUBJECT = "Slurm Job_id=7 Name=fold Ended, Run time 00:10:00, COMPLETED, ExitCode 0"
# The name is long enough to be wrapped, so that its last word begins a line.
JOB = Job("7", ["a"], 20, 10 * MINUTE, facts={"name": "x" * 74 + " ~!id", "array_id": "7_1"})


class Controller:
    def __init__(self, directory):
        self.dir, self.archives = directory, directory / "pmlogger"
        (directory / "bin").mkdir()
        self.program("mail", f'cd {directory}; {{ printf "%s\\n" "$@"; cat; }} >new; mv new sent')
        self.program("logger", f'echo "$@" >>{directory}/syslog')
        self.program(
            "hwperf", f'{TOOL} "$@"; status=$?; echo "$@" >>{directory}/tries; exit $status'
        )
        # Each pause lasts until the test ends it.
        os.mkfifo(directory / "pause")
        self.program("sleep", f"echo $$ >{directory}/sleeper; read -r _ <{directory}/pause")
        self.script = shutil.copy(REPO / "config/slurm/hwperf-mail", directory)

    def program(self, name, text):
        (self.dir / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.dir / "bin" / name).chmod(0o755)

    def log_until(self, end):
        planted.write(self.archives, [JOB], [], (0, end))

    def call(self, kind, subject=SUBJECT, **more):
        """It waits for the end of the output and for the exit, as slurmctld does."""
        env = {"PATH": f"{self.dir}/bin", "PCP_ARCHIVE_DIR": str(self.archives)}
        env |= {"PCP_SYSCONF_DIR": "/nonexistent", "SLURM_JOB_ID": "7", "SLURM_JOB_MAIL_TYPE": kind}
        process = subprocess.Popen(
            [self.script, "-s", subject, "ada@example.org"],
            env=env | more,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert (process.communicate(timeout=60)[0], process.returncode) == (b"", 0)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def sleeper(self):
        file = self.dir / "sleeper"
        pid = int(wait_for(lambda: file.exists() and file.read_text(), "the script's pause"))
        file.unlink()
        return pid

    def end_pause(self):
        self.sleeper()
        Path(self.dir / "pause").write_text("\n")

    def mail(self):
        wait_for((self.dir / "sent").exists, "the mail", 60)
        flag, subject, address, *body = (self.dir / "sent").read_text().splitlines()
        assert (flag, address) == ("-s", "ada@example.org") and subject.startswith("Slurm")
        return body


@pytest.fixture
def controller(tmp_path):
    return Controller(tmp_path)


def test_it_returns_at_once_and_mails_the_final_totals(controller):
    controller.log_until(5 * MINUTE)
    controller.call("Ended")
    controller.end_pause()
    wait_for((controller.dir / "tries").exists, "the first try")
    controller.log_until(12 * MINUTE)
    controller.end_pause()
    body = controller.mail()
    assert body[0] == "Job 7 (7_1) of ada" and body[4].endswith(", 9m40s")
    assert body[2] == " ~!id"


def test_an_arrays_summary_lists_its_tasks(controller):
    controller.log_until(12 * MINUTE)
    controller.call("Failed", "Slurm Array Summary Job_id=7_* (7)", SLURM_ARRAY_JOB_ID="7")
    controller.end_pause()
    assert controller.mail()[0].startswith("Array 7: 1 task")


def test_the_last_try_takes_the_job_as_far_as_it_is_known(controller):
    controller.log_until(5 * MINUTE)
    controller.call("Ended")
    for _ in range(5):
        controller.end_pause()
    assert "so far" in " ".join(controller.mail())


def test_mail_is_sent_without_a_report_and_an_earlier_run_is_none(controller):
    controller.log_until(12 * MINUTE)
    controller.call("Ended", SLURM_JOB_RUN_TIME="1-00:09:08", SLURM_JOB_RESTART_COUNT="1")
    for _ in range(5):
        controller.end_pause()
    assert controller.mail() == ["There is no report of this job yet. Try: hwperf report 7"]
    assert "job 7: no report" in (controller.dir / "syslog").read_text()


def test_mail_is_sent_when_slurmctld_is_stopped(controller):
    controller.call("Ended")
    os.killpg(os.getpgid(controller.sleeper()), signal.SIGTERM)
    assert "no report" in controller.mail()[0]


def test_other_mail_is_passed_on(controller):
    controller.call("Began")
    assert (controller.dir / "sent").exists() and controller.mail() == []
