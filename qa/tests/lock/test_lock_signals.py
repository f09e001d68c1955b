"""`hwperf lock` and its command behave as one process."""

import os
import pty
import select
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

from harness import TOOL, kernel, run, wait_for

# Prints the number of each signal that it gets. Real-time signals queue, so none is merged.
REPORT = """
import os, signal
watched = [signal.SIGUSR1, signal.SIGTERM, signal.SIGRTMIN, signal.SIGRTMAX]
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print(os.getpid(), flush=True)
while True:
    print(int(signal.sigwait(watched)), flush=True)
"""


@pytest.fixture
def lock(tmp_path):
    (tmp_path / "perflock").touch()
    return [str(TOOL), "lock", "-f", str(tmp_path / "perflock"), "--"]


@contextmanager
def running(command, **options):
    """Gives the process, and the pid on its first line."""
    options = options or {"process_group": 0}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        try:
            yield process, int(process.stdout.readline())
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_state(state, *pids):
    wait_for(lambda: all(kernel.status(pid, "State")[0] == state for pid in pids), f"state {state}")


def wait_for_stop(child):
    """Gives the signal that has stopped it."""
    status = wait_for(lambda: os.waitpid(child, os.WUNTRACED | os.WNOHANG)[1], "it to stop")
    return os.WSTOPSIG(status)


def children(pid):
    return [int(child) for child in run("pgrep", "-P", pid).stdout.split()]


def signal_each(pid, number):
    """As Slurm and systemd do. The wrapper is last, so that the test needs no luck."""
    for target in [*children(pid), pid]:
        os.kill(target, number)


@pytest.mark.parametrize("options", [{"process_group": 0}, {"start_new_session": True}], ids=str)
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGRTMIN])
def test_a_signal_arrives_once_however_it_is_sent(lock, number, options):
    with running([*lock, "/usr/bin/python3", "-Sc", REPORT], **options) as (wrapper, _):
        for send in os.killpg, os.kill, signal_each, os.kill, os.killpg:
            send(wrapper.pid, number)
            assert int(wrapper.stdout.readline()) == number
            # This one goes through the wrapper, and so after any copy of the first.
            wrapper.send_signal(signal.SIGRTMAX)
            assert int(wrapper.stdout.readline()) == signal.SIGRTMAX


def test_nothing_but_the_wrapper_goes_by_its_name(lock):
    with running([*lock, "sh", "-c", "echo $$; exec sleep 600"]) as (wrapper, _):

        def is_alone():
            return run("pgrep", "-g", wrapper.pid, "-f", "hwperf").stdout == f"{wrapper.pid}\n"

        wait_for(is_alone, "the wrapper alone")
        assert run("pgrep", "-g", wrapper.pid, "hwperf").stdout == f"{wrapper.pid}\n"


def test_a_command_in_a_group_of_its_own_gets_the_groups_signals(lock):
    script = f"import os; os.setpgid(0, 0){REPORT}"
    with running([*lock, "/usr/bin/python3", "-Sc", script]) as (wrapper, _):
        os.killpg(wrapper.pid, signal.SIGTERM)
        assert int(wrapper.stdout.readline()) == signal.SIGTERM


@pytest.mark.parametrize("stopped", ["wrapper", "command", "group"])
@pytest.mark.parametrize("continued", ["wrapper", "command", "group"])
def test_they_stop_and_go_on_together(lock, stopped, continued):
    with running([*lock, "sh", "-c", "echo $$; exec sleep 600"]) as (wrapper, pid):
        targets = {"wrapper": wrapper.pid, "command": pid, "group": -wrapper.pid}
        for _ in range(2):
            os.kill(targets[stopped], signal.SIGTSTP)
            assert wait_for_stop(wrapper.pid) == signal.SIGTSTP
            wait_for_state("T", pid)
            os.kill(targets[continued], signal.SIGCONT)
            wait_for_state("S", pid, wrapper.pid)


def test_a_group_that_is_stopped_just_after_it_was_continued_stays_stopped(lock):
    with running([*lock, "sh", "-c", "echo $$; exec sleep 600"]) as (wrapper, pid):
        for _ in range(5):
            os.killpg(wrapper.pid, signal.SIGTSTP)
            assert wait_for_stop(wrapper.pid) == signal.SIGTSTP
            wait_for_state("T", pid)
            os.killpg(wrapper.pid, signal.SIGCONT)
            # The wrapper takes 10 ms to decide whether to pass a signal on.
            time.sleep(0.004)


def test_killing_it_kills_all_that_the_command_started(lock):
    script = "sh -c 'setsid sleep 600 & echo $!; wait' & wait"
    with running([*lock, "sh", "-c", script]) as (wrapper, grandchild):
        others = children(wrapper.pid)
        wrapper.kill()
        wait_for(lambda: not any(map(kernel.is_running, [grandchild, *others])), "their end")


def test_it_leaves_no_process_behind(lock):
    with running([*lock, "sh", "-c", "echo $$"]) as (wrapper, _):
        wrapper.wait(30)
        assert run("pgrep", "-g", wrapper.pid, check=False).stdout == ""


@pytest.mark.parametrize("setup", ["trap '' PIPE CHLD HUP", "exec <&-", "exec 7</dev/null", ":"])
def test_the_command_inherits_what_it_would_without_the_wrapper(lock, setup):
    for probe in ["grep", "^Sig[BI]", "/proc/self/status"], ["ls", "/proc/self/fd"]:
        shell = ["bash", "-c", f'{setup}; exec "$@"', "bash"]
        assert run(*shell, *lock, *probe).stdout == run(*shell, *probe).stdout


def test_an_interactive_shell_can_be_suspended_and_resumed(lock):
    pid, terminal = pty.fork()
    if pid == 0:
        os.execvpe("bash", ["bash", "--norc", "-i"], {"PATH": os.defpath, "PS1": "outer> "})

    def ask(line, expected):
        os.write(terminal, f"{line}\n".encode())
        seen, deadline = b"", time.monotonic() + 30
        while expected.encode() not in seen:
            assert select.select([terminal], [], [], max(0, deadline - time.monotonic()))[0], seen
            seen += os.read(terminal, 1000)

    try:
        ask(f"PS1=in''ner\\> {' '.join(lock)} bash --norc -i", "inner>")
        ask("suspend", "outer>")
        ask("fg", "inner>")
        ask("echo $((6 * 7))$PS1", "42inner")
        ask("exit", "outer>")
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(terminal)
