"""The two opt-in traces. The context-switch device is simulated; tracefs is the kernel's own."""

import os
import signal
import struct
import threading
from pathlib import Path

import pytest

from harness import run, wait_for
from harness.jetson import Board, config

DEVICE = "/dev/nvgpu/igpu0/ctxsw"
LOAD = "/sys/devices/platform/gpu.0/load"
PERCEPTION, PLANNER = "3335 perception", "3390 planner"
POLL, ENABLE, DISABLE = "ioctl 4306", "ioctl 4301", "ioctl 4302"
SESSION = [POLL, ENABLE, POLL, DISABLE, "close 0"]
TRACING = 'interval = "50ms"\ncontext_trace = true'
# The kernel has one set of trace instances, and the agent's instance has a fixed name.
uses_tracefs = pytest.mark.xdist_group("jetson-tracefs")


class ContextDevice:
    def __init__(self, board):
        self.board, self.sequence, self.nanoseconds = board, 0, 0
        board.path(DEVICE).parent.mkdir(parents=True)
        os.mkfifo(board.path(DEVICE), 0o600)
        board.control(DEVICE, "calls").touch()
        self.fd = os.open(board.path(DEVICE), os.O_RDWR)

    def calls(self):
        return [call for _, call in self.board.calls(DEVICE)]

    def wait_for_calls(self, calls):
        wait_for(lambda: self.calls() == calls, f"the calls {calls}")

    def run(self, *slices):
        """Each time slice is a pid and its milliseconds on the GPU."""
        records = b""
        for pid, milliseconds in slices:
            for tag, lasts in (0x04, 0), (0x05, milliseconds), (0x01, 0), (0x0A, 0), (0x03, 0):
                records += struct.pack("<BBHIQQ", tag, 0, self.sequence, pid, pid, self.nanoseconds)
                self.sequence += 1
                self.nanoseconds += lasts * 1_000_000
        os.write(self.fd, records)


@pytest.fixture
def orin(pmcd):
    return Board(pmcd, "orin-nx-r36")


@pytest.fixture
def device(orin):
    simulated = ContextDevice(orin)
    yield simulated
    os.close(simulated.fd)


def test_shared_time_is_split_by_residency_and_none_is_lost(orin, device):
    orin.start(TRACING)
    device.wait_for_calls([POLL, ENABLE])
    device.run(*[(3335, 3), (3390, 1)] * 100)
    device.sequence += 7
    device.run((3390, 0))
    orin.wait_for_value("trace.context.lost", "", 7)
    orin.write(LOAD, 0)
    device.wait_for_calls(SESSION)

    now = orin.fetch()
    resident, estimate = now["proc.resident_time"], now["proc.busy_estimate"]
    assert resident == pytest.approx({PERCEPTION: 300_000, PLANNER: 100_000}, abs=1)
    assert now["proc.switches"] == {PERCEPTION: 100, PLANNER: 101}
    assert estimate[PERCEPTION] / estimate[PLANNER] == pytest.approx(3, rel=0.01)
    accounted = sum(estimate.values()) + now["proc.unattributed_time"][""]
    assert accounted == pytest.approx(now["gpu.busy_time"]["gpu0"], abs=5)
    assert now["proc.busy_time"] == {}


def test_the_device_is_closed_before_a_hand_over_is_acknowledged(orin, device):
    orin.start(TRACING)
    device.wait_for_calls([POLL, ENABLE])
    with orin.pmcd.locked("cpu"):
        assert device.calls() == [POLL, ENABLE]
    log = orin.control(DEVICE, "calls")
    seen = orin.pmcd.tool("lock", "--only", "gpu", "--", "cut", "-d", " ", "-f2-", log).stdout
    assert seen.splitlines() == SESSION
    device.wait_for_calls([*SESSION, POLL, ENABLE])

    with orin.pmcd.locked("gpu"):
        orin.let_pass(0.2)
        traced = orin.value("trace.context.enabled")
        orin.let_pass(0.3)
        now = orin.fetch()
        assert now["trace.context.enabled"] == {"": traced}
        assert now["proc.busy_estimate"] == now["proc.resident_time"] == {}
        assert orin.pmcd.value("hwperf.source.state", "jetson") == "released"
        assert device.calls() == SESSION * 2


def test_the_lock_hides_no_fault_and_no_fault_hides_the_lock(orin, device):
    current = "/sys/class/hwmon/hwmon1/curr1_input"
    orin.start(TRACING + "\njob_trace = true")
    orin.write(current, "garbage")
    faults = "curr1_input: unexpected content", "no engine job trace"
    wait_for(lambda: all(fault in orin.reason() for fault in faults), "both faults")
    assert orin.pmcd.value("hwperf.source.state", "jetson") == "degraded"
    with orin.pmcd.locked("gpu"):
        assert orin.pmcd.value("hwperf.source.state", "jetson") == "released"
        reason = orin.reason()
        assert reason.startswith("the context trace is released")
        assert all(fault in reason for fault in faults)
    orin.pmcd.wait_for_state("jetson", "degraded")


@pytest.mark.parametrize("during", ["open", "close"])
def test_a_device_that_hangs_delays_no_fetch_and_no_cpu_hand_over(orin, device, during):
    hang = orin.control(DEVICE, "hang")
    if during == "open":
        hang.touch()
        orin.start(TRACING)
        stuck, finished = [POLL], [POLL, ENABLE]
    else:
        orin.start(TRACING)
        device.wait_for_calls([POLL, ENABLE])
        hang.touch()
        orin.pmcd.write_config(config('interval = "50ms"'))
        stuck, finished = [POLL, ENABLE, POLL], SESSION
    device.wait_for_calls(stuck)
    orin.pmcd.tool("lock", "--only", "cpu", "--", "true")
    orin.write(LOAD, 123)
    orin.wait_for_value("gpu.load", "gpu0", 12.3)
    assert device.calls() == stuck
    hang.unlink()
    device.wait_for_calls(finished)


def test_the_device_is_open_only_while_a_busy_gpu_is_shared(orin, device):
    orin.write(LOAD, 0)
    orin.start(TRACING).let_pass(0.3)
    orin.set_owners(3335)
    orin.wait_for_value("proc.channels", PLANNER, 0)
    orin.write(LOAD, 500)
    wait_for(lambda: orin.value("proc.busy_estimate", PERCEPTION), "the sole owner's time")
    assert device.calls() == []
    orin.set_owners(3335, 3390)
    device.wait_for_calls([POLL, ENABLE])
    orin.pmcd.write_config(config(""))
    device.wait_for_calls(SESSION)


def test_a_device_that_is_taken_is_reported_and_tried_again(orin, device):
    orin.control(DEVICE, "busy").touch()
    orin.start(TRACING)
    wait_for(lambda: "another program has" in orin.reason(), "the reason")
    assert orin.values("proc.busy_estimate") == {}
    orin.control(DEVICE, "busy").unlink()
    device.wait_for_calls([POLL, ENABLE])
    orin.pmcd.wait_for_state("jetson", "ok")


def test_a_device_that_users_could_replace_is_not_opened(orin, device):
    orin.path(DEVICE).parent.chmod(0o777)
    orin.start(TRACING)
    wait_for(lambda: "not trusted" in orin.reason(), "the reason")
    assert device.calls() == []


def test_a_kernel_without_job_tracepoints_says_so(orin):
    orin.path("/sys/kernel/tracing/instances").mkdir(parents=True)
    orin.start("job_trace = true")
    wait_for(lambda: "no job tracepoints" in orin.reason(), "the reason")
    assert orin.value("gpu.load", "gpu0") == 57.7


@pytest.fixture
def tracefs(orin, root):
    """Starts the agent on the kernel's tracefs, mounted where only the agent sees it.

    The job events are written to the instance's trace_marker, so that the kernel still names
    the thread and formats the line.
    """
    mount = orin.path("/tracefs")
    mount.mkdir()
    mounting = f"mount -t tracefs tracefs {mount}"
    probe = f"{mounting} && test -e {mount}/events/power/suspend_resume"
    if run("unshare", "-m", "sh", "-c", probe, check=False).returncode != 0:
        pytest.skip("tracefs cannot be mounted here, or has no power events")
    launcher = orin.pmcd.dir / "with-tracefs"
    launcher.write_text(f'{mounting} && exec "$@"\n')
    orin.write("/sys/kernel/tracing/events/nvdla_ftrace/job_timestamps/enable", 0)
    orin.path("/sys/kernel/tracing/instances").symlink_to("../../../tracefs/instances")
    for task in os.getpid(), threading.get_native_id():
        orin.path(f"/proc/{task}").unlink(missing_ok=True)
        orin.path(f"/proc/{task}").symlink_to(f"/proc/{task}")
    orin.start(
        'interval = "50ms"\njob_trace = true',
        env={"JETSON_STAND_IN_EVENT": "power/suspend_resume"},
        launcher=f"/usr/bin/unshare -m /bin/sh {launcher}",
    )
    wait_for(lambda: orin.values("trace.job.enabled"), "the trace to start")
    assert orin.value("trace.job.lost") == 0, orin.reason()
    seen = os.open(f"/proc/{orin.pmcd.agent_pid()}/root{mount}", os.O_PATH)
    yield Path(f"/proc/self/fd/{seen}")
    orin.pmcd.halt()
    leftover = Path(f"/proc/self/fd/{seen}/instances/hwperf-nvdla_ftrace")
    wait_for(lambda: not leftover.exists(), "the instance to be removed")
    os.close(seen)


@uses_tracefs
def test_jobs_are_charged_to_their_threads_from_a_private_instance(orin, tracefs):
    instance = tracefs / "instances/hwperf-nvdla_ftrace"
    event = "events/power/suspend_resume/enable"
    assert ((instance / event).read_text(), (tracefs / event).read_text()) == ("1\n", "0\n")

    def log(text):
        (instance / "trace_marker").write_text(text)

    def submit(job, engine):
        log(f"job_submit: 15880000.nvdla0 class={engine} id={job} fences=1 ts=1")

    def encoder():
        thread = threading.get_native_id()
        Path(f"/proc/self/task/{thread}/comm").write_text("en-1 [0]:\ncode")
        orin.path(f"/proc/{thread}").symlink_to(f"/proc/{thread}")
        submit(3, "21")
        done.wait()

    done = threading.Event()
    other = threading.Thread(target=encoder, daemon=True)
    other.start()
    submit(1, "f3")
    submit(2, "f4")
    wait_for(lambda: orin.path(f"/proc/{other.native_id}").exists(), "the other thread")
    for job, ticks in (1, 125_000), (2, 250_000), (3, 31_250), (4, 62_500):
        log(f"job_timestamps: job_id={job} begin=1000 end={1000 + ticks}")
    orin.wait_for_value("thread.unattributed_time", "", 2000)
    now = {
        name: {int(i.split()[0]): v for i, v in values.items() if i[:1].isdigit()}
        for name, values in orin.fetch().items()
    }
    me = threading.get_native_id()
    assert now["thread.dla_time"] == {me: 12_000, other.native_id: 0}
    assert now["thread.nvenc_time"] == {me: 0, other.native_id: 1000}
    assert orin.value("trace.job.lost") == 0
    assert orin.pmcd.pminfo("-fl", "hwperf.jetson.thread.jobs").count(f'"pid":{os.getpid()}') == 2
    done.set()

    orin.pmcd.write_config(config(""))
    wait_for(lambda: not instance.exists(), "the instance to be removed")
    assert orin.values("thread.jobs") == {}


@uses_tracefs
def test_a_full_trace_buffer_is_counted_as_loss(orin, tracefs):
    agent = orin.pmcd.agent_pid()
    os.kill(agent, signal.SIGSTOP)
    with (tracefs / "instances/hwperf-nvdla_ftrace/trace_marker").open("wb", 0) as marker:
        for job in range(40_000):
            marker.write(b"job_timestamps: job_id=%d begin=0 end=125" % job)
    os.kill(agent, signal.SIGCONT)

    def accounted():
        now = orin.fetch()
        return now["trace.job.lost"][""] + now["thread.unattributed_time"][""] // 4

    wait_for(lambda: accounted() == 40_000, "every record to be read or counted as lost")
    assert orin.value("trace.job.lost") > 0


@uses_tracefs
def test_a_killed_agent_stops_tracing(orin, tracefs):
    instance = tracefs / "instances/hwperf-nvdla_ftrace"
    assert (instance / "tracing_on").read_text() == "1\n"
    os.kill(orin.pmcd.agent_pid(), signal.SIGKILL)
    wait_for(lambda: (instance / "tracing_on").read_text() == "0\n", "tracing to stop")
    instance.rmdir()
