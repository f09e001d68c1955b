"""The commands of docs/slurm.md, as written. Its recipe is set up and run by qa/tests/node."""

from harness import manual, slurm, wait_for

PAGE = "docs/slurm.md"
ON_THE_NODES = "install", "job=", "hwperf report"
HERE = ("srun hwperf lock",)


def test_each_block_of_commands_has_a_test():
    blocks = manual.blocks(PAGE, "sh")
    assert sorted(blocks) == sorted(manual.block(PAGE, start) for start in ON_THE_NODES + HERE)


@slurm.needed
def test_a_test_job_is_reported_and_a_step_borrows_the_counters(pmcd, root):
    with slurm.cluster(pmcd, '[gpu]\nengine = "off"\n') as cluster:

        def as_user(script):
            return cluster.as_user("bash", "-euc", script)

        with pmcd.logger("hwperf.job", interval="1 sec") as archive:
            job = as_user(f"{manual.block(PAGE, 'job=')}echo $job").stdout.strip()
            asked = "report", "-a", archive, "--ended", job
            wait_for(lambda: pmcd.tool(*asked, check=False).returncode == 0, "its final totals")
        archive.parent.chmod(0o755)
        report = manual.block(PAGE, "hwperf report")
        text = as_user(f"export PCP_ARCHIVE_DIR={archive.parent}; job={job}\n{report}").stdout
        assert f"Job {job} of nobody" in text and "name test" in text and "2 cores" in text

        said = as_user(f"cp /bin/true a.out\n{manual.block(PAGE, HERE[0])}").stderr
        assert "Performance counter stats for './a.out'" in said
        assert pmcd.value("hwperf.lock.count", "cpu") == 1
