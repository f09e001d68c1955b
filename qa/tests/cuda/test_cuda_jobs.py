"""The job that a traced process belongs to."""

import os

import pytest

from harness import NOBODY, TOOL, cgroups, cuda, wait_for
from harness.cgroups import fake_job, wait_for_values
from harness.cuda import by_thread, program


def job_of(pmcd, traced):
    """The process's job and how that was found, once the process is listed."""

    def fetch():
        fetched = pmcd.fetch("hwperf.cuda.proc")
        listed = fetched["hwperf.cuda.proc.running"]
        for name in (name for name in listed if name.startswith(f"{traced.pid} ")):
            return [fetched[f"hwperf.cuda.proc.{leaf}"].get(name) for leaf in ("job", "job_source")]
        return None

    return wait_for(fetch, "the process")


def test_outside_any_job_a_process_belongs_to_its_owners_only_one(pmcd, root):
    os.chown(fake_job(pmcd.dir / "jobs/job_1"), NOBODY, NOBODY)
    cuda.start_agent(pmcd, f'[jobs]\ncgroups = ["{pmcd.dir}/jobs/job_*"]\n')
    wait_for_values(pmcd, "uid", {"job_1": NOBODY})
    with program(pmcd, uid=NOBODY) as first, program(pmcd) as of_root:
        first.do("launch(1, 1000)")
        wait_for(lambda: by_thread(pmcd, "job") == {"python3": "1"}, "the thread's job")
        assert job_of(pmcd, of_root) == [None, None]
        os.chown(fake_job(pmcd.dir / "jobs/job_2"), NOBODY, NOBODY)
        wait_for_values(pmcd, "uid", {"job_1": NOBODY, "job_2": NOBODY})
        with program(pmcd, uid=NOBODY) as second:
            assert job_of(pmcd, second) == [None, None]
    cuda.wait_for_end(pmcd)
    assert job_of(pmcd, first) == ["1", "owner"]


def test_a_process_in_a_job_belongs_to_it_also_after_the_agent_restarts(pmcd, root):
    if not os.access(cgroups.cpuset_hierarchy() or "", os.W_OK):
        pytest.skip("needs cgroups that can be written")
    with cgroups.Batch() as batch:
        for job in "job_1", "job_2":
            batch.add(job)
            batch.run(job)
        cuda.start_agent(pmcd, batch.config())
        wait_for_values(pmcd, "count", {"": 2})
        enter = f'echo $$ >{batch.tops[0]}/job_2/cgroup.procs && exec "$@"'
        with program(pmcd, ["/bin/sh", "-c", enter, "sh", TOOL, "trace", "--"]) as traced:
            assert job_of(pmcd, traced) == ["2", "cgroup"]
            pmcd.restart_agent()
            wait_for(lambda: job_of(pmcd, traced) == ["2", "cgroup"], "its job")
