"""Options as people type them give the clean form's result, or a message that names the cause."""

import os
import re
import shutil

import pytest

from harness import NOBODY, TOOL, run
from harness.reports import report, report_json
from harness.users import public_tool

pytestmark = pytest.mark.xdist_group("cli")


def ranked(*options, **more):
    done = report("--csv", "--since", 0, *options, **more)
    return sorted(re.findall(r"\b(ada|bob|lin)\b", done.stdout))


def test_users_in_any_case_and_with_commas(archives):
    assert ranked("-a", archives, "--user", "Ada") == ["ada"]
    assert ranked("-a", archives, "--user", "ada, BOB") == ["ada", "bob"]


def test_several_archives_after_one_flag(archives, tmp_path):
    first, second = archives / "gpu1", archives / "gpu2"
    assert ranked("-a", first, second) == ranked("-a", archives / "gpu[12]") == ["ada", "bob"]
    assert ranked("-a", "gpu1", "gpu2", "gpu3", cwd=archives) == ["ada", "bob", "lin"]
    assert report_json("-a", first, second, 12)["job"]["user"] == "bob"
    assert report_json("-a", first, second, "-j", 12)["job"]["user"] == "bob"
    # A job's id stays one beside a file of that name.
    for name in "12", "job_12":
        (tmp_path / name).mkdir()
        assert "Job 12 of bob" in report("-a", archives, name, cwd=tmp_path).stdout


def test_the_time_that_a_report_prints_can_be_given_back(archives):
    text = report("-a", archives, 11).stdout
    [(time, zone)] = re.findall(r"(?m)^(\S+ \S+) to .* ([+-]\d\d:\d\d)", text)
    since = report_json("-a", archives, "--since", f"{time} {zone}")["since"]
    assert since == report_json("-a", archives, 11)["job"]["start"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["report", "--since", "10M"], "minutes or months"),
        (["report", "--since", "03/02/26"], "order of day and month"),
        (["report", "--since", "0302"], "a number alone"),
        (["lock", "--timeout", "1M", "true"], "minutes or months"),
        (["lock", "--timeout", "1:30", "true"], "write 1m30s or 1h30m"),
    ],
)
def test_what_has_two_meanings_is_refused(words, cause):
    done = run(TOOL, *words, check=False)
    assert done.returncode != 0 and cause in done.stderr


def test_counters_and_workloads_in_any_case_and_with_commas(pmcd, root):
    pmcd.start()
    for only, held in ("CPU", "1 0"), ("cpu,GPU", "1 1"), ("gpu,gpu", "0 1"):
        pmcd.wait_for_held(False, "cpu")
        pmcd.wait_for_held(False, "gpu")
        probe = "pmprobe", "-v", "hwperf.lock.held"
        done = pmcd.tool("lock", "--only", only, "--timeout", "0:01:00", *probe)
        assert done.stdout == f"hwperf.lock.held 2 {held}\n"
    done = pmcd.tool("verify", "--only", "Page-Faults", check=False)
    assert re.findall(r"(?m)^([a-z_]+) +(?:pass|FAIL|skipped)", done.stdout) == ["page_faults"]


def scrape_config(directory, *options):
    done = run(TOOL, "prometheus", "-c", os.devnull, "-o", directory, *options)
    return (directory / "hwperf.yml").read_text(), done.stderr


def test_prometheus_takes_lists_and_ranges_of_nodes(tmp_path):
    clean = "n1", "n2:9", "node08", "node09", "node10", "[::1]:9"
    typed = "n1,n2:9", "node[08-10],n1", "[::1]:9"
    assert scrape_config(tmp_path, *typed) == scrape_config(tmp_path, *clean)


def test_prometheus_scrapes_extra_names_and_says_when_they_go(tmp_path):
    extra = "hwperf.event,hwperf.cpu.flops,kernel.all.load"
    text, said = scrape_config(tmp_path, "--names", extra)
    names = re.findall(r'names: \["(.*)"\]', text)[0].split(",")
    assert {"hwperf.event", "kernel.all.load", "hwperf.cpu"} <= set(names)
    assert "hwperf.cpu.flops" not in names and said == ""
    assert scrape_config(tmp_path)[1].endswith("add --names hwperf.event,kernel.all.load\n")


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs util-linux")
def test_lock_says_when_the_kernel_will_refuse_a_profiler(pmcd, root):
    lockfile, setting = pmcd.dir / "perflock", pmcd.dir / "paranoid"
    lockfile.touch()

    def said(level, uid, *options, task="0"):
        setting.write_text(f"{level}\n")
        script = f'mount --bind {setting} /proc/sys/kernel/perf_event_paranoid && exec "$@"'
        user = "setpriv", f"--reuid={uid}", "env", f"SLURM_PROCID={task}"
        lock = public_tool(pmcd), "lock", "-f", lockfile, *options, "echo", "ran"
        done = run("unshare", "--mount", "sh", "-c", script, "sh", *user, *lock)
        assert done.stdout == "ran\n"
        return done.stderr

    assert re.search("paranoid is 3.*sysctl kernel.perf_event_paranoid=2", said(3, NOBODY))
    assert said(2, NOBODY) == said(3, 0) == said(4, NOBODY, "--only=gpu") == ""
    assert said(3, NOBODY, task="1") == ""
