import fcntl
import json
from types import SimpleNamespace

import pytest

from harness import reports


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, worker_id):
    """The archives of the simulated cluster, not to be changed, and its jobs.

    In a parallel run, the first worker that needs them writes them for all.
    """
    shared = tmp_path_factory.getbasetemp()
    if worker_id != "master":
        shared = shared.parent
    directory, work = shared / "report-cluster", shared / "report-cluster.json"
    with (shared / "report-cluster.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not work.exists():
            written = reports.write_cluster(directory)
            work.write_text(json.dumps({name: job.done for name, job in written.items()}))
    jobs = reports.jobs()
    for name, done in json.loads(work.read_text()).items():
        jobs[name].done.update(done)
    return SimpleNamespace(dir=directory, jobs=jobs)
