"""The library never harms the program."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from harness import NOBODY, TOOL, cuda, run, wait_for
from harness.cuda import by_thread, of_process, program, wait_for_end, wait_for_threads

DIRECTLY = {"CUDA_INJECTION64_PATH": cuda.LIBRARY}


def complaint(traced):
    """Runs a program that is not being traced to its end, and gives the one line that it got."""
    assert traced.do("launch(10, 1000); result = cupti.double_is_subscribed()") == 0
    [line] = traced.finish().splitlines()
    assert line.startswith("hwperf: not tracing: ")
    return line


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"HWPERF_CUPTI": "/no/such/libcupti.so"}, "/no/such/libcupti.so: cannot open"),
        ({"HWPERF_CUPTI": "libm.so.6"}, "undefined symbol: cupti"),
        ({"DOUBLE_SUBSCRIBE_ERROR": 39}, "another profiler"),
        ({"DOUBLE_SUBSCRIBE_ERROR": 15}, "CUPTI_ERROR_NOT_INITIALIZED"),
        ({"DOUBLE_ENABLE_ERROR": 35}, "no permission"),
        ({"DOUBLE_ENABLE_ERROR": 999}, "error 999"),
    ],
)
def test_without_a_usable_cupti_the_program_runs_and_is_not_listed(agent, env, cause):
    with program(agent, env=env) as traced:
        assert of_process(agent, "running") is None
        assert cause in complaint(traced)
    wait_for(lambda: agent.value("hwperf.cuda.source.state") == "absent", "it to be forgotten")


def test_nvidias_own_cupti_without_a_driver_is_one_line(agent, release):
    script = f"import ctypes; print(ctypes.CDLL('{cuda.LIBRARY}').InitializeInjection())"
    if os.path.exists("/dev/nvidiactl"):
        pytest.skip("this machine has a driver")
    agent.env["HWPERF_CUPTI"] = str(cuda.real_cupti(release))
    done = agent.run("/usr/bin/python3", "-c", script)
    [line] = done.stderr.splitlines()
    assert done.stdout == "1\n" and "not tracing: CUPTI gave " in line


@pytest.mark.parametrize("way", ["loader", "toolkit", "already loaded"])
def test_cupti_is_found(agent, tmp_path, way):
    double, driver = cuda.cupti_double(), cuda.driver_double().parent
    (tmp_path / "extras/CUPTI").mkdir(parents=True)
    (tmp_path / "extras/CUPTI/lib64").symlink_to(double.parent)
    env = {
        "loader": {"LD_LIBRARY_PATH": f"{driver}:{double.parent}"},
        "toolkit": {"CUDA_HOME": tmp_path},
        "already loaded": {"LD_PRELOAD": double},
    }[way]
    if way == "toolkit" and "libcupti" in run("/sbin/ldconfig", "-p").stdout:
        pytest.skip("the loader has a CUPTI, which comes first")
    with program(agent, launcher=[], env=DIRECTLY | env | {"HWPERF_CUPTI": ""}) as traced:
        traced.do("launch(1, 1000)")
        wait_for_threads(agent, {"python3": 1000})


@pytest.mark.parametrize(
    ("version", "kernels", "copied"), [(18, 2, 1000), (22, 2, 1000), (23, 1, 0), (130000, 1, 0)]
)
def test_a_graph_is_traced_whole_only_where_that_cannot_crash(agent, version, kernels, copied):
    with program(agent, env={"DOUBLE_VERSION": version}) as traced:
        traced.do("cupti.double_launch_graph(1000)")
        assert traced.finish() == ""
    wait_for_threads(agent, {"python3": 3000 - copied})
    assert by_thread(agent, "kernels") == {"python3": kernels}
    assert by_thread(agent, "copy_time") == {"python3": copied}


def test_a_flush_that_waits_for_the_streams_is_left_for_the_exit(agent):
    with program(agent, env={"DOUBLE_VERSION": 12}) as traced:
        traced.do("launch(3, 1000)")
        wait_for(lambda: (of_process(agent, "enabled") or 0) > 10**8, "a second table")
        assert traced.do("result = variable(cupti, 'double_synchronizations').value") == 0
        assert traced.finish() == ""
    wait_for_threads(agent, {"python3": 3000})


@pytest.mark.parametrize(
    ("release", "cause"),
    [("11.8", "CUPTI_ERROR_NOT_INITIALIZED"), ("13.0", "error 999")],
    indirect=["release"],
)
def test_once_cupti_has_given_up_the_program_does_not_read_as_idle(agent, release, cause):
    with program(agent, release=release) as traced:
        traced.do("launch(3, 1000)")
        wait_for_threads(agent, {"python3": 3000})
        traced.do("cupti.double_fail(999); launch(5, 1000)")
        tasks = Path(f"/proc/{traced.pid}/task")
        wait_for(lambda: len(list(tasks.iterdir())) == 1, "the library's thread to end")
        traced_time = of_process(agent, "enabled")
        assert traced.finish() == f"hwperf: no longer counting: CUPTI gave {cause}\n"
    wait_for_end(agent)
    assert (of_process(agent, "enabled"), by_thread(agent)) == (traced_time, {"python3": 3000})


def test_without_an_agent_cupti_is_left_alone(agent):
    agent.halt()
    with program(agent) as traced:
        assert traced.do("result = variable(cupti, 'double_subscriptions').value") == 0
        assert f"no agent at {agent.lockfile}.cuda" in complaint(traced)


def test_an_agent_that_does_not_answer_only_delays_the_start(pmcd):
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(f"{pmcd.dir}/lock.cuda")
        silent.listen()
        with program(pmcd, launcher=[TOOL, "trace", "-f", pmcd.dir / "lock"]) as traced:
            assert "does not answer" in complaint(traced)


def test_it_stays_out_under_the_gpus_lock_and_is_never_switched_later(agent):
    with agent.locked("cpu"), program(agent) as early:
        with agent.locked("gpu"), program(agent) as late:
            early.do("launch(2, 1000)")
            wait_for_threads(agent, {"python3": 2000})
            assert "locked" in complaint(late)
        assert early.finish() == ""
    assert agent.value("hwperf.cuda.refused") == 1


@pytest.mark.parametrize(
    ("release", "mode", "cause"),
    [("12.9", "666", "needs root"), ("13.0", "660", "igpu0/prof-ctx"), ("13.0", "666", None)],
    indirect=["release"],
)
def test_on_a_jetson_cupti_is_not_called_without_permission(agent, root, release, mode, cause):
    if run("unshare", "-m", "true", check=False).returncode != 0:
        pytest.skip("needs a mount namespace")
    board = f"""mount -t tmpfs -o mode=755 dev /dev; mkdir -p /dev/nvgpu/igpu0; cd /dev/nvgpu/igpu0
        touch prof prof-ctx; chmod 666 prof; chmod {mode} prof-ctx; cd /
        exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups "$@" """
    launcher = ["unshare", "-m", "sh", "-ec", board, "sh", TOOL, "trace"]
    with program(agent, launcher, release=release, uid=0) as traced:
        subscriptions = traced.do("result = variable(cupti, 'double_subscriptions').value")
        assert subscriptions == (cause is None)
        assert cause in complaint(traced) if cause else traced.finish() == ""


def test_forked_children_exit_and_do_not_keep_the_parent_listed(agent):
    with program(agent) as traced:
        traced.do("import os, time; launch(3, 1000); span(b'span', 500)")
        fork = "pid = os.fork()\nif pid == 0: launch(5, 1000); span(b'span', 500); "
        assert traced.do(fork + "libc.exit(7)\nresult = os.waitpid(pid, 0)[1]") == 7 << 8
        child = traced.do(fork + "os.closerange(0, 3); time.sleep(600)\nresult = pid")
        try:
            assert traced.finish() == ""
            wait_for_end(agent)
        finally:
            os.kill(child, signal.SIGKILL)
    assert by_thread(agent) == {"python3": 3000, "span": 500}


def test_a_driver_that_hangs_does_not_hang_the_exit(agent):
    with program(agent) as traced:
        traced.do("variable(cupti, 'double_flush_hangs').value = 1")
        assert traced.finish() == ""


def test_the_librarys_thread_takes_no_signal_and_the_programs_mask_stays(agent):
    with program(agent) as traced:

        def masks():
            tasks = Path(f"/proc/{traced.pid}/task").iterdir()
            texts = ((task / "status").read_text() for task in tasks)
            found = {t.split()[1]: int(t.split("SigBlk:")[1].split()[0], 16) for t in texts}
            return "hwperf" in found and found

        found = wait_for(masks, "the thread")
    assert found["python3"] == 0
    assert all(found["hwperf"] >> (s - 1) & 1 for s in (signal.SIGINT, signal.SIGUSR1))


def test_descriptors_that_the_program_closes_and_reuses_are_left_alone(agent):
    with program(agent) as traced:
        wait_for(lambda: of_process(agent, "running"), "the first totals")
        opened = f"[os.open('{agent.dir}/own', os.O_RDWR | os.O_CREAT) for _ in range(20)]"
        traced.do(f"import os, time; os.closerange(3, 100); own = {opened}")
        traced.do("time.sleep(1.2); [os.fstat(descriptor) for descriptor in own]")
        assert traced.finish() == ""
    assert (agent.dir / "own").read_bytes() == b""


def test_neither_a_file_size_limit_nor_a_closed_stderr_kills_the_program(agent):
    script = (
        "import ctypes, resource as r, signal as s;"
        "s.signal(s.SIGPIPE, s.SIG_DFL); s.signal(s.SIGXFSZ, s.SIG_DFL);"
        "r.setrlimit(r.RLIMIT_FSIZE, (0, 0));"
        f"ctypes.CDLL('{cuda.LIBRARY}').InitializeInjection()"
    )
    command = ["/usr/bin/python3", "-c", script]
    agent.env["HWPERF_CUPTI"] = str(cuda.cupti_double())
    assert "File too large" in agent.run(*command).stderr
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as broken:
        assert subprocess.run(command, env=agent.env, stderr=broken).returncode == 0
