"""The Slurm prolog and epilog, run as slurmd runs them. test_slurm.py uses Slurm itself."""

import fcntl
import grp
import json
import os
import pwd
import shutil
import signal
import time
from pathlib import Path

import pytest

from harness import NOBODY, REPO, TOOL, run, wait_for

SCRIPTS = {"now": REPO / "config/slurm", "0.2": REPO / "qa/data/slurm-0.2"}
SLUID = "sEKNKTV3WPV500"


def stand_in(pmcd, name, body):
    program = pmcd.dir / "bin" / name
    program.unlink(missing_ok=True)
    program.write_text(f"#!/bin/sh\n{body}\n")
    program.chmod(0o755)


@pytest.fixture
def script(pmcd, root):
    mapping = f'[jobs]\n# gpu_mapping_dir = "/old"\ngpu_mapping_dir="{pmcd.dir}/gpus" # ours\r\n'
    pmcd.start(f'[gpu]\nengine = "off"\n{mapping}')
    programs = pmcd.dir / "bin"
    programs.mkdir()
    shutil.copy(TOOL, programs)
    # Stand-ins, so that neither a real controller nor the machine's syslog hears of this.
    stand_in(pmcd, "squeue", f"cat {pmcd.dir}/state")
    stand_in(pmcd, "logger", f'echo "$*" >>{pmcd.dir}/syslog')
    (pmcd.dir / "state").write_text("7 RUNNING\n8 RUNNING\n")
    environment = {"PATH": str(programs), "HWPERF_SLURM_DIR": str(pmcd.dir / "slurm")}
    environment |= {name: pmcd.env[name] for name in ("PCP_PMDAS_DIR", "PCP_SYSCONF_DIR")}
    environment |= {"HWPERF_SLURM_CHECK": "0.1", "SLURM_JOB_UID": str(NOBODY)}
    environment |= {"SLURM_JOB_NUM_NODES": "1", "SLURM_CONF": str(pmcd.dir / "slurm.conf")}

    def call(stage, job=7, release="now", env=None, **variables):
        given = {f"SLURM_JOB_{key.upper()}": value for key, value in variables.items()}
        given |= {"SLURM_JOB_ID": str(job)} | (env or {})
        return run(SCRIPTS[release] / f"hwperf-{stage}", env=environment | given)

    yield call
    for job in 7, 8:
        call("epilog", job, "0.2")


def mapping(pmcd):
    files = filter(Path.is_file, (pmcd.dir / "gpus").iterdir())
    return {file.name: file.read_text().splitlines() for file in files}


def records(pmcd):
    return {file.name: json.loads(file.read_text()) for file in pmcd.dir.glob("gpus/jobs/*")}


def wait_for_holders(pmcd, *uids):
    holders = "hwperf.lock.holder.uid"
    wait_for(lambda: tuple(pmcd.values(holders).values()) == uids, f"holders {uids}")


def wait_for_jobs(pmcd, *ids):
    wait_for(lambda: tuple(pmcd.values("hwperf.job.id").values()) == ids, f"jobs {ids}")


def test_a_job_asks_with_a_word(pmcd, script):
    for request, cpu, gpu in [
        ({"comment": "run 3, perflock"}, 1, 1),
        ({"constraints": "intel&perflock_cpu"}, 1, 0),
        ({"comment": "perflock_gpu"}, 0, 1),
        ({"comment": "perflock_gpu", "constraints": "perflock_cpu"}, 1, 1),
        ({"comment": "no-perflock perflocks *\n'\""}, 0, 0),
        ({}, 0, 0),
    ]:
        assert script("prolog", **request).stderr == ""
        assert pmcd.values("hwperf.lock.held") == {"cpu": cpu, "gpu": gpu}, request
        script("epilog")
        wait_for(lambda: not any(pmcd.values("hwperf.lock.held").values()), "the lock to end")
    assert list((pmcd.dir / "slurm").iterdir()) == []


def test_slurm_before_22_05_is_asked_for_the_comment(pmcd, script):
    answer = 'case "$*" in *"--jobs=7 --format=%k"*) echo "perflock_cpu (null)";; esac'
    stand_in(pmcd, "squeue", answer)
    assert script("prolog", num_nodes="").stderr == ""
    assert pmcd.values("hwperf.lock.held") == {"cpu": 1, "gpu": 0}
    stand_in(pmcd, "squeue", "exit 1")
    assert "cannot work: Slurm before 22.05" in script("prolog", 8, num_nodes="").stderr
    assert script("prolog", 8).stderr == ""


def test_a_job_is_on_record_from_its_prolog_to_its_epilog(pmcd, script):
    node = {"SLURMD_NODENAME": "n2", "SLURM_CLUSTER_NAME": "north"}
    job = {"account": "chem", "nodelist": "n[1-2]", "num_nodes": "2", "cpus_per_node": "8,1"}
    job |= {"restart_count": "1", "end_time": "4102444800", "comment": "private"}
    before = time.time()
    assert script("prolog", env=node, **job).stderr == ""
    [(name, record)] = records(pmcd).items()
    assert (name, record["uid"], record["time_limit"]) == ("7", NOBODY, 4102444800)
    assert int(before) <= record["written"]["secs_since_epoch"] <= time.time()
    facts = {name: fact for name, fact in record["facts"].items() if fact is not None}
    granted = {"nodes": 2, "cpus": 1, "gpus": []}
    assert facts == {"number": 7, "account": "chem", "cluster": "north", "restarts": 1} | granted
    wait_for(lambda: pmcd.values("hwperf.job.cpu.granted") == {"job_7": 1}, "the job")
    assert script("epilog").stderr == ""
    assert records(pmcd) == {}
    wait_for_jobs(pmcd)


def test_the_epilog_of_0_2_ends_a_job_that_has_no_gpu(pmcd, script):
    script("prolog")
    wait_for_jobs(pmcd, "7")
    script("epilog", release="0.2")
    wait_for_jobs(pmcd)


def test_the_scripts_keep_the_mapping_files(pmcd, script):
    # The first is a run of job 7 that had no epilog.
    script("prolog", 7, gpus="3")
    (pmcd.dir / "gpus/1").write_text("5 1000")
    script("prolog", 7, gpus="0,1")
    script("prolog", 77, gpus="1", sluid=SLUID)
    assert mapping(pmcd) == {"0": ["7"], "1": ["5 1000", "7", "77"], "1.sluid": [SLUID]}
    assert (pmcd.dir / "gpus/0").stat().st_mode & 0o777 == 0o644
    script("epilog", 7)
    assert mapping(pmcd) == {"1": ["5 1000", "77"], "1.sluid": [SLUID]}
    script("epilog", 77, sluid=SLUID)
    assert mapping(pmcd) == {"1": ["5 1000"]}
    assert list((pmcd.dir / "slurm").iterdir()) == []


def test_a_job_whose_gpus_cannot_be_named_is_recorded_without_them(pmcd, script):
    assert "cannot record its GPUs" in script("prolog", gpus="../x").stderr
    assert (mapping(pmcd), records(pmcd)["7"]["facts"]["gpus"]) == ({}, None)


def test_the_config_may_be_utf_16_have_a_slip_and_change_under_a_job(pmcd, script):
    pmcd.config.write_text(pmcd.config.read_text() + "keep_ended = soon\n", encoding="utf-16")
    assert script("prolog", gpus="0").stderr == ""
    assert mapping(pmcd) == {"0": ["7"]}
    pmcd.write_config(f'[jobs]\ngpu_mapping_dir = "{pmcd.dir}/elsewhere"\n')
    assert script("epilog").stderr == ""
    assert (mapping(pmcd), records(pmcd)) == ({}, {})


@pytest.mark.parametrize(("prolog", "epilog"), [("0.2", "0.2"), ("0.2", "now"), ("now", "0.2")])
def test_the_scripts_of_0_2_work_beside_these(pmcd, script, prolog, epilog):
    job = {"gpus": "0,1", "sluid": SLUID, "comment": "perflock"}
    # The holder of 0.2 waits in bash's `read -t`, which can lose a line that comes as it times out.
    assert script("prolog", 7, prolog, {"HWPERF_SLURM_CHECK": "300"}, **job).stderr == ""
    assert mapping(pmcd) == {"0": ["7"], "1": ["7"], "0.sluid": [SLUID], "1.sluid": [SLUID]}
    wait_for_holders(pmcd, NOBODY)
    wait_for_jobs(pmcd, "7")
    assert script("epilog", 7, epilog, **job).stderr == ""
    pmcd.wait_for_held(False)
    wait_for_jobs(pmcd)
    assert (mapping(pmcd), list((pmcd.dir / "slurm").iterdir())) == ({}, [])
    script("prolog", 8)
    assert list(records(pmcd)) == ["8"]


def test_the_holder_is_the_jobs_user_with_that_users_groups(pmcd, script):
    user = pwd.getpwnam("daemon")
    group = grp.getgrgid(user.pw_gid).gr_name
    pmcd.write_config(f'{pmcd.config.read_text()}[lock]\ngroup = "{group}"\n')
    wait_for(lambda: pmcd.lockfile.stat().st_mode & 0o777 == 0o640, "lock.group")
    assert "only members of the group" in script("prolog", 8, comment="perflock").stderr
    member = {"uid": str(user.pw_uid), "gid": str(user.pw_gid)}
    assert script("prolog", 7, comment="perflock_cpu", **member).stderr == ""
    wait_for_holders(pmcd, user.pw_uid)
    assert list(pmcd.values("hwperf.lock.holder.job").values()) == ["7"]
    [pid] = pmcd.values("hwperf.lock.holder.pid").values()
    assert f"Groups:\t{user.pw_gid} " in Path(f"/proc/{pid}/status").read_text()
    assert os.getsid(pid) == pid


def test_each_job_has_one_hold_of_its_own(pmcd, script):
    for job in 7, 8, 8:
        script("prolog", job, comment="perflock")
    wait_for_holders(pmcd, NOBODY, NOBODY)
    script("epilog", 8)
    wait_for_holders(pmcd, NOBODY)
    script("epilog", 7)
    pmcd.wait_for_held(False)


def test_without_an_epilog_the_hold_ends_once_slurm_says_so(pmcd, script):
    asked = pmcd.dir / "asked"
    asked.touch()
    asked.chmod(0o666)
    stand_in(pmcd, "squeue", f"echo >>{asked}; cat {pmcd.dir}/state")
    script("prolog", comment="perflock")
    for state in "slurm_load_jobs error: Unable to contact slurm controller", "8 FAILED\n7 RUNNING":
        (pmcd.dir / "state").write_text(f"{state}\n")
        asked.write_text("")
        wait_for(lambda: asked.stat().st_size >= 3, "three questions")
        assert pmcd.value("hwperf.lock.held", "cpu") == 1
    # Job 7 is an array's last task, and its others run on.
    (pmcd.dir / "state").write_text("8 RUNNING\n7 NODE_FAIL\n")
    pmcd.wait_for_held(False)


def test_a_fault_is_named_and_does_not_drain_the_node(pmcd, script):
    assert "must be numbers" in script("prolog", "x", comment="perflock").stderr
    (pmcd.dir / "gpus").mkdir()
    directory = os.open(pmcd.dir / "gpus", os.O_RDONLY)
    fcntl.flock(directory, fcntl.LOCK_EX)
    assert "keeps it locked" in script("prolog", gpus="0", comment="perflock").stderr
    os.close(directory)
    assert pmcd.value("hwperf.lock.held", "cpu") == 1
    stand_in(pmcd, "hwperf", "echo 'hwperf: no luck' >&2; exit 1")
    for stage in "prolog", "epilog":
        assert script(stage).stderr == f"hwperf-{stage}: job 7: hwperf: no luck\n"
        logged = (pmcd.dir / "syslog").read_text().splitlines()[-1]
        assert logged == f"-t hwperf-{stage} -p daemon.warning -- job 7: hwperf: no luck"


def test_a_job_starts_although_the_agent_or_the_tool_hangs(pmcd, script):
    agent = pmcd.agent_pid()
    os.kill(agent, signal.SIGSTOP)
    try:
        assert script("prolog", comment="perflock").stderr.startswith("hwperf-prolog: job 7: ")
    finally:
        os.kill(agent, signal.SIGCONT)
    pmcd.wait_for_held(True)
    stand_in(pmcd, "hwperf", "trap '' TERM; sleep 1000")
    assert "did not finish" in script("epilog").stderr
