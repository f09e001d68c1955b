"""The agent as PCP's clients see it: names, help, reloads, archives and privilege."""

import os
import pwd
import re
import signal
import time

import pytest

from harness import AGENT, NOBODY, REPO, TOOL, compile_c, kernel, run, wait_for


def events(*names):
    return "[perf.events]\n" + "".join(f'{name} = "cpu-clock"\n' for name in names)


@pytest.mark.parametrize(
    ("what", "file"), [("pmns", "pmns"), ("help", "help"), ("reference", "docs/metrics.md")]
)
def test_generated_files_are_current(what, file):
    is_current = (REPO / file).read_text() == run(AGENT, "--print", what).stdout
    assert is_current, f"run: pmdahwperf --print {what} > {file}"


def test_only_the_agent_links_pcp_and_never_libpcp_itself():
    def needed(program):
        return re.findall(r"NEEDED.*\[(libpcp.*)\]", run("readelf", "-d", program).stdout)

    assert (needed(AGENT), needed(TOOL)) == (["libpcp_pmda.so.3"], [])


def test_every_metric_answers_with_descriptor_help_and_labels(pmcd):
    pmcd.start(events("clock"))
    names = pmcd.pminfo("hwperf").split()
    assert {"hwperf.event.clock.value", "hwperf.gpu.power", "hwperf.jetson.gpu.load"} <= {*names}
    assert list(pmcd.fetch("hwperf")) == names
    done = pmcd.run("pminfo", "-dtTlm", "hwperf")
    assert done.stdout.count("\nHelp:\n") == len(names)
    assert not re.search(
        r"Error:|not available|Unknown or illegal|\?\?\?", done.stdout + done.stderr
    )
    assert '"units":"mW"' in pmcd.pminfo("-l", "hwperf.gpu.power")
    assert "The count of clock, " in done.stdout
    assert "{name}" not in done.stdout


def test_names_and_ids_lead_to_each_other(pmcd):
    pmcd.start(events("clock"))
    pmid = pmcd.pminfo("-m", "hwperf.event.clock.value").split()[-1]
    assert pmcd.pminfo(pmid).startswith("hwperf.event.clock.value")
    assert not pmcd.has("hwperf.event.cloc")

    # A logger may still be looking the metric up when it leaves the config.
    pmcd.reload(events("other"))
    assert not pmcd.has("hwperf.event.clock.value")
    look_up = "from pcp import pmapi; c = pmapi.pmContext(); i = c.pmLookupName('%s')[0]; "
    script = f"{look_up % 'hwperf.event.clock.value'} c.pmLookupDesc(i); print(c.pmNameID(i))"
    assert pmcd.run("/usr/bin/python3", "-c", script).stdout == "hwperf.event.clock.value\n"


def test_a_client_gets_only_the_instances_it_asks_for(pmcd):
    pmcd.start()
    output = pmcd.run("pmval", "-s", 1, "-i", "gpu", "hwperf.lock.held").stdout
    assert output.split()[-2:] == ["gpu", "0"]
    assert pmcd.run("pmval", "-s", 1, "-i", "tpu", "hwperf.lock.held", check=False).returncode


def test_pmstore_is_refused(pmcd):
    pmcd.start()
    done = pmcd.run("pmstore", "hwperf.lock.held", 1, check=False)
    assert done.returncode and "No permission" in done.stdout + done.stderr
    assert pmcd.values("hwperf.lock.held") == {"cpu": 0, "gpu": 0}


def test_a_library_that_prints_cannot_corrupt_the_pipe(pmcd):
    library = compile_c(REPO / "qa/doubles/chatty.c", "-shared", "-fPIC", name="chatty.so")
    pmcd.start(launcher=f"/usr/bin/env LD_PRELOAD={library}")
    before = pmcd.log().count("chatter through stdio")
    pmcd.reload(events("clock"))
    assert pmcd.has("hwperf.event.clock.value")
    assert pmcd.log().count("chatter through stdio") > before > 0
    assert "chatter through the descriptor" in pmcd.log()


def test_a_running_logger_follows_config_edits(pmcd, root):
    def replay(name):
        return run("pmval", "-U", archive, "-r", f"hwperf.event.{name}.value", check=False).stdout

    value = r"\n[\d:.]+ +\d+"
    gap_and_value = rf"No values available\n\n.*cpu0.*{value}"
    pmcd.start(events("first", "gone"))
    with pmcd.logger("hwperf.event", "hwperf.lock") as archive:
        pmcd.reload(events("added", "first"))
        log = archive.with_name("logger.log")
        wait_for(lambda: "hwperf.event.added.value" in log.read_text(), "pmlogger to notice")
        wait_for(lambda: re.search(value, replay("added")), "the new event's values")
        with pmcd.locked():
            wait_for(lambda: replay("added").rstrip().endswith("No values available"), "the gap")
        wait_for(
            lambda: re.search(rf"{value}[\s\S]*{gap_and_value}", replay("added")),
            "values after the lock",
        )
    assert run("pmlogcheck", "-w", archive).stdout == ""
    for name in "first", "added":
        assert re.search(gap_and_value, replay(name)), replay(name)


@pytest.mark.parametrize("next_config", [events("other"), "[broken"])
def test_a_logger_survives_a_restart_without_its_metrics(pmcd, next_config):
    def samples():
        return run("pmdumplog", archive, "hwperf.pid", check=False).stdout.count("(hwperf.pid)")

    pmcd.start(events("gone"))
    pmcd.wait_for_state("perf", "ok", "degraded", "failed")
    with pmcd.logger("hwperf.event", "hwperf.pid") as archive:
        pmcd.wait_until_stored("names", "gone")
        # pmlogger exits if the agent dies during its look-ups, which follow the first sample and
        # any reload. So the first is over, and a stopped agent cannot reload.
        wait_for(lambda: samples() > 1, "two samples")
        os.kill(pmcd.agent_pid(), signal.SIGSTOP)
        pmcd.write_config(next_config)
        pmcd.restart_agent()
        log = archive.with_name("logger.log")
        wait_for(lambda: "Validating metrics" in log.read_text(), "pmlogger to notice")
        time.sleep(0.5)
    assert not pmcd.has("hwperf.event.gone.value")


def test_identifiers_survive_edits_restarts_and_lost_state(pmcd):
    def describe():
        return pmcd.pminfo("-md", "hwperf.event.b", "hwperf.cpu")

    pmcd.start(events("b"))
    first = describe()
    pmcd.reload(events("a", "b", "c"))
    assert describe() == first
    pmcd.wait_until_stored("ids", " b\n")
    pmcd.halt()
    (pmcd.state_dir / "ids").unlink()
    pmcd.start(events("z", "b"))
    assert describe() == first


def test_names_that_collide_keep_their_ids(pmcd):
    def ids():
        return dict(
            line.split(" PMID: ") for line in pmcd.pminfo("-m", "hwperf.event").splitlines()
        )

    names = [f"e{number}" for number in range(1500)]
    # With this machine's PMUs out of sight, the events get names but take no descriptors.
    config = "[perf.events]\n" + "".join(f'{name} = "none/x/"\n' for name in names)
    pmcd.start(config.replace("\ne1", "\n#e1"))
    pmcd.reload(config)
    first = ids()
    assert len(set(first.values())) == len(first) > len(names)
    pmcd.wait_until_stored("ids", " e1\n")
    pmcd.halt()
    pmcd.start(config)
    assert ids() == first
    pmcd.halt()
    (pmcd.state_dir / "ids").unlink()
    pmcd.start(config)
    assert ids() != first, "these names no longer collide, so the test proves nothing"


def test_a_bad_reload_keeps_the_last_good_config(pmcd, root):
    pmcd.start(events("clock"))
    wait_for(lambda: pmcd.values("hwperf.event.clock.value"), "values")
    pmcd.write_config("[perf]\n\npresest = []\n")
    error = wait_for(lambda: pmcd.value("hwperf.config.error"), "the error")
    assert error == f"{pmcd.config}:3: unknown key `presest`; did you mean `presets`?"
    assert pmcd.values("hwperf.event.clock.value")
    assert error in pmcd.log()
    wait_for(lambda: error in pmcd.tool("status").stdout, "hwperf status to show it")
    done = pmcd.tool("check", check=False)
    assert (done.returncode, done.stderr) == (1, f"hwperf: {error}\n")


def test_an_agent_started_on_a_bad_config_counts_nothing_until_it_is_fixed(pmcd, root):
    pmcd.start("[perf\n")
    assert pmcd.value("hwperf.config.error").startswith(f"{pmcd.config}:1: ")
    assert pmcd.value("hwperf.config.failed") == 1
    assert kernel.counting(pmcd.agent_pid()) == 0
    with pmcd.locked():
        pass
    pmcd.config.write_text(events("clock"))
    wait_for(lambda: pmcd.value("hwperf.config.error") == "", "the fixed config")
    wait_for(lambda: pmcd.values("hwperf.event.clock.value"), "values")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_works(pmcd, encoding):
    pmcd.config.write_bytes(events("clock").replace("\n", "\r\n").encode(encoding))
    assert pmcd.start(None).has("hwperf.event.clock.value")


def test_the_config_may_come_late_and_behind_a_link(pmcd):
    pmcd.start(None)
    assert pmcd.value("hwperf.config.error") == ""
    real = pmcd.dir / "elsewhere.toml"
    real.write_text(events("one"))
    pmcd.config.symlink_to(real)
    wait_for(lambda: pmcd.has("hwperf.event.one.value"), "the new file")
    real.write_text(events("two"))
    wait_for(lambda: pmcd.has("hwperf.event.two.value"), "the edit behind the link")


def test_sighup_reloads(pmcd):
    os.kill(pmcd.start(None).agent_pid(), signal.SIGHUP)
    wait_for(lambda: pmcd.value("hwperf.config.loads") == 2, "the reload")


def test_a_deleted_config_is_not_taken_for_an_empty_one(pmcd):
    pmcd.start(events("clock")).config.unlink()
    assert "No such file" in wait_for(lambda: pmcd.value("hwperf.config.error"), "the error")
    assert pmcd.has("hwperf.event.clock.value")


def test_an_oversized_config_is_refused(tmp_path):
    (tmp_path / "big").write_text("#\n" * 3_000_000)
    assert "larger than 4 MiB" in run(TOOL, "check", "-c", tmp_path / "big", check=False).stderr


def test_a_config_that_a_user_can_write_is_refused(pmcd, root):
    pmcd.write_config(events("clock"))
    os.chown(pmcd.config, NOBODY, NOBODY)
    pmcd.start(None)
    assert f"belongs to uid {NOBODY}" in pmcd.value("hwperf.config.error")


def test_a_link_planted_as_the_log_is_not_followed(pmcd):
    (pmcd.dir / "log").mkdir()
    (pmcd.dir / "victim").write_text("precious")
    (pmcd.dir / "log/hwperf.log").symlink_to(pmcd.dir / "victim")
    assert "started" in pmcd.start().log()
    assert (pmcd.dir / "victim").read_text() == "precious"


def capabilities(pmcd, which):
    masks = {int(mask, 16) for mask in kernel.of_threads(pmcd.agent_pid(), which).values()}
    return {bit for mask in masks for bit in range(64) if mask >> bit & 1}


DAC_READ_SEARCH, SYS_PTRACE, SYS_ADMIN, PERFMON = 2, 19, 21, 38


def test_root_keeps_only_the_capabilities_it_needs(pmcd, root):
    if os.path.exists("/dev/nvidiactl") or os.path.exists("/etc/nv_tegra_release"):
        pytest.skip("this machine's GPU needs further capabilities")
    pmcd.start()
    for which in "CapPrm", "CapEff", "CapBnd":
        assert capabilities(pmcd, which) <= {DAC_READ_SEARCH, SYS_PTRACE, SYS_ADMIN, PERFMON}


def test_as_another_user_it_reopens_events_and_answers_the_lock(pmcd, root):
    pmcd.start(args=["-U", "pcp"])
    uid = str(pwd.getpwnam("pcp").pw_uid)
    assert kernel.status(pmcd.agent_pid(), "Uid").split() == [uid] * 4
    assert capabilities(pmcd, "CapPrm") <= {SYS_ADMIN, PERFMON}
    pmcd.reload(events("late"))
    wait_for(lambda: pmcd.values("hwperf.event.late.value"), "values")
    pmcd.wait_until_stored("ids", "late")
    assert "released" in pmcd.tool("lock", "sh", "-c", f"sleep 1; {TOOL} status").stdout
    pmcd.lockfile.unlink()
    assert "Permission denied" in wait_for(lambda: pmcd.value("hwperf.lock.error"), "the reason")


def test_without_privilege_it_stays_up_and_says_what_to_grant(pmcd, root):
    with open("/proc/sys/kernel/perf_event_paranoid") as level:
        if int(level.read()) <= 0:
            pytest.skip("perf_event_paranoid lets everybody count here")
    pmcd.start(events("clock"), launcher="/usr/bin/setpriv --bounding-set=-all")
    pmcd.wait_for_state("perf", "failed")
    assert "CAP_" in pmcd.value("hwperf.source.reason", "perf")
    assert pmcd.values("hwperf.event.clock.value") == {}


def test_the_descriptor_limit_is_raised(pmcd, root):
    config = events(*(f"e{number}" for number in range(100)))
    pmcd.start(config, launcher="/usr/bin/prlimit --nofile=64:")
    values = wait_for(lambda: pmcd.values("hwperf.event.e99.value"), "values")
    assert len(values) == os.cpu_count()
