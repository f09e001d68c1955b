"""`hwperf status` as a health check, and how the tools find the one agent that counts."""

import json
import os
import signal
from pathlib import Path

import pytest

from harness import NOBODY, TOOL, kernel, run, wait_for
from harness.pmcd import Pmcd
from harness.users import (
    CONFIG,
    HOLD,
    agent_file_holder,
    answering,
    holding,
    public_tool,
    tool_as,
    wait_until_counting,
)

QUIET = '[perf]\npresets = []\n[gpu]\nengine = "off"\n'


def check(pmcd):
    done = pmcd.tool("status", "--check", check=False)
    return done.returncode, done.stdout


def test_check_passes_under_the_lock_and_fails_on_a_bad_config_or_no_agent(pmcd):
    pmcd.start(QUIET)
    assert check(pmcd) == (0, "")
    with pmcd.locked():
        assert check(pmcd) == (0, "")
    pmcd.write_config("[perf]\npresest = []\n")
    error = wait_for(lambda: pmcd.value("hwperf.config.error"), "the error")
    assert check(pmcd) == (1, f"the config is bad: {error}\n")
    assert pmcd.tool("status").returncode == 0
    pmcd.halt()
    assert check(pmcd) == (1, "the agent is not running\n")


def test_check_notices_a_stopped_agent(pmcd):
    pid = pmcd.start(QUIET).agent_pid()
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_for(lambda: kernel.status(pid, "State").startswith("T"), "the agent to stop")
        code, said = check(pmcd)
        assert code == 1 and "does not answer" in said
    finally:
        os.kill(pid, signal.SIGCONT)
    assert check(pmcd) == (0, "")


@pytest.mark.parametrize(
    ("state", "is_fault", "code"),
    [("failed", True, 1), ("degraded", True, 1), ("released", True, 1), ("absent", False, 0)],
)
def test_check_judges_each_source_and_reasons_are_short_lines(pmcd, state, is_fault, code):
    notes = [{"text": text, "is_fault": is_fault} for text in ("first", "word " * 60)]
    source = {"name": "gpu", "state": state, "reason": "joined", "notes": notes}
    lockfile = pmcd.dir / "perflock"
    lockfile.touch()
    with answering(lockfile, {"version": "0.2.0", "pid": 7, "sources": [source]}):
        done = run(TOOL, "status", "--check", "-f", lockfile, check=False)
        lines = run(TOOL, "status", "-f", lockfile).stdout.splitlines()
    assert done.returncode == code and done.stdout.endswith(": first\n") == bool(code)
    assert lines[1].split() == ["gpu", state, "first"]
    assert max(map(len, lines)) <= 100 and " ".join(lines).count("word") == 60


def test_no_lock_of_a_users_makes_the_agent_look_dead(agent):
    with holding(agent, agent_file_holder(agent.lockfile)):
        agent.halt()
        agent.start(CONFIG + '[gpu]\nengine = "off"\n')
        wait_until_counting(agent)
        assert json.loads(agent.tool("status", "--json").stdout)["answers"]
        with holding(agent, [str(public_tool(agent)), "lock", "sh", "-c", HOLD]):
            assert kernel.counting(agent.agent_pid()) == 0


def test_a_second_agent_says_that_it_is_one_and_takes_over_when_the_first_ends(agent):
    with Pmcd() as second:
        second.start(f'{CONFIG}[lock]\npath = "{agent.lockfile}"\ngroup = "daemon"\n')
        second.wait_for_state("perf", "failed")
        first = f"another agent (pid {agent.agent_pid()})"
        assert first in second.value("hwperf.lock.error")
        assert first in second.value("hwperf.source.reason", "perf")
        assert second.values("hwperf.lock.held") == {"cpu": 0, "gpu": 0}
        assert kernel.counting(second.agent_pid()) == 0 < kernel.counting(agent.agent_pid())
        status = json.loads(agent.tool("status", "--json").stdout)
        assert (status["pid"], status["holders"]) == (agent.agent_pid(), [])
        assert agent.lockfile.stat().st_mode & 0o777 == 0o644
        agent.halt()
        wait_until_counting(second)
        assert json.loads(agent.tool("status", "--json").stdout)["pid"] == second.agent_pid()


def assert_reaches_agent(pmcd, *options):
    command = [str(public_tool(pmcd)), "lock", *map(str, options), "sh", "-c", HOLD]
    with holding(pmcd, command):
        assert kernel.counting(pmcd.agent_pid()) == 0
        assert pmcd.value("hwperf.lock.held", "cpu") == 1
        assert "nobody, pid" in tool_as(pmcd, NOBODY, "status", *options).stdout
    wait_until_counting(pmcd)


def test_a_moved_lockfile_is_found_without_the_config_and_by_its_old_name(agent):
    def move_to(path):
        draft = agent.dir / "draft"
        draft.write_text(f'{CONFIG}[lock]\npath = "{path}"\n')
        draft.chmod(0o600)
        draft.replace(agent.config)

    first, second = agent.dir / "first/lock", agent.dir / "second/lock"
    move_to(first)
    wait_for(lambda: str(first) in tool_as(agent, NOBODY, "status").stdout, "the move")
    assert_reaches_agent(agent)
    assert_reaches_agent(agent, "-f", agent.lockfile)
    agent.halt()
    agent.lockfile.unlink()
    move_to(second)
    agent.start(None)
    assert_reaches_agent(agent)
    assert_reaches_agent(agent, "-f", first)
    move_to(first)
    wait_for(lambda: str(first) in tool_as(agent, NOBODY, "status").stdout, "the move back")
    assert_reaches_agent(agent, "-f", second)
    agent.halt()
    assert tool_as(agent, NOBODY, "lock", "true").returncode == 0


def test_with_no_word_of_the_agent_an_unreadable_config_is_a_failure(agent):
    agent.halt()
    agent.config.chmod(0o600)
    assert tool_as(agent, NOBODY, "lock", "true").returncode == 0
    Path(f"{agent.lockfile}.agent").write_text("")
    done = tool_as(agent, NOBODY, "lock", "true")
    assert done.returncode == 125 and f"cannot read {agent.config}" in done.stderr
