"""What a traced program's work comes to, through a real pmcd."""

import fcntl
import os
import signal
import time

import pytest

from harness import NOBODY, cuda, wait_for
from harness.cuda import RecordedRun, by_thread, of_process, program, wait_for_end, wait_for_threads

KERNEL, COPY, MEMSET, PEER_COPY, GRAPH = 10, 1, 2, 22, 51
CU_LAUNCH_KERNEL, CU_MEMCPY_ASYNC = 307, 306


def records(run):
    return [line for line in run.lines if line[2] != "callback"]


def covered_time(intervals):
    """A union's length, by counting how many intervals are open between each two ends."""
    ends = sorted([(start, 1) for start, _ in intervals] + [(end, -1) for _, end in intervals])
    total = depth = last = 0
    for instant, change in ends:
        total += (instant - last) * (depth > 0)
        depth, last = depth + change, instant
    return total


# Graph records are not used before CUDA 12.5.
RECORDINGS = [(r, "cb,copy") for r in cuda.PACKAGES] + [
    (r, "cb,graph") for r in cuda.PACKAGES if r != "11.8"
]


@pytest.mark.parametrize(("release", "title"), RECORDINGS, indirect=["release"])
def test_the_recording_gives_each_threads_true_time(agent, release, title):
    run = RecordedRun.load(title)
    env = {} if title == "cb,graph" else {"DOUBLE_NO_GRAPH_RECORDS": 1}
    with program(agent, env=env, release=release) as traced:
        offsets = run.replay(traced)
        assert traced.finish() == ""
    if release == cuda.RECORDED_RELEASE:
        assert offsets == [int(line[1]) for line in records(run)], "the double packs as CUPTI did"
    wait_for_end(agent)

    times, launches = by_thread(agent), by_thread(agent, "kernels")
    for name, seconds in run.true_seconds.items():
        assert times[name] == pytest.approx(seconds * 1e9, rel=0.01), name
    graph_records = 20 if title == "cb,graph" else 60
    assert launches == {"detector": 20, "camera": 20, "planner": graph_records, "python3": 2}
    copied = sum(int(line[5]) - int(line[4]) for line in records(run) if line[2] == str(COPY))
    assert by_thread(agent, "copy_time") == dict.fromkeys(launches, 0) | {"camera": copied}
    busy = covered_time([(int(line[4]), int(line[5])) for line in records(run)])
    assert of_process(agent, "busy_time") == busy < sum(times.values()) + copied
    assert of_process(agent, "lost") == of_process(agent, "unattributed_time") == 0


def test_every_kind_of_copy_counts_as_one(agent, release):
    with program(agent, release=release) as traced:
        for number, kind in enumerate((COPY, MEMSET, PEER_COPY), 1):
            traced.do(f"call({CU_MEMCPY_ASYNC}, {number})")
            traced.do(f"record(0, {kind}, {number}, 5000, {5000 + 10**number})")
        traced.finish()
    wait_for_end(agent)
    assert by_thread(agent, "copy_time") == {"python3": 1110}
    assert by_thread(agent) == by_thread(agent, "kernels") == {"python3": 0}


def test_instances_say_whose_they_are_and_count_traced_time(agent, root):
    before = time.monotonic()
    with program(agent, uid=NOBODY) as traced:
        traced.do("on(1, launch_as, b'camera left', 3, 1000)")
        wait_for_threads(agent, {"camera left": 3000})
        first = by_thread(agent, "enabled")["camera left"]
        wait_for(lambda: by_thread(agent, "enabled")["camera left"] > first, "the time to move")
        assert first < of_process(agent, "enabled") < (time.monotonic() - before) * 1e9
        assert of_process(agent, "running") == 1
        assert agent.value("hwperf.cuda.source.state") == "ok"
    process = {"pid": traced.pid, "uid": NOBODY, "command": "python3"}
    thread = cuda.labels(agent, "hwperf.cuda.thread.kernels")[f"{traced.pid}.0 camera left"]
    assert thread.items() >= (process | {"thread": "camera left", "method": "cupti"}).items()
    listed = cuda.labels(agent, "hwperf.cuda.proc.lost")[f"{traced.pid} python3"]
    assert listed.items() >= process.items()


def test_a_thousand_short_lived_threads_are_summed_by_name(agent):
    with program(agent) as traced:
        traced.do(
            "from threading import Thread\n"
            "for n in range(1000):\n"
            "    thread = Thread(target=launch_as, args=(b'worker%d' % (n % 4), 3, 1000))\n"
            "    thread.start(); thread.join()"
        )
        wait_for_threads(agent, {f"worker{n}": 250 * 3000 for n in range(4)})
    assert of_process(agent, "lost") == 0


def test_a_thousand_names_lose_no_time(agent):
    with program(agent) as traced:
        traced.do(
            "from threading import Thread\n"
            "for n in range(1000):\n"
            "    thread = Thread(target=launch_as, args=(b'task-%d' % n, 1, 1000))\n"
            "    thread.start(); thread.join()"
        )
        wait_for_threads(agent, {f"task-{n}": 1000 for n in range(254)} | {"(other)": 746_000})


def test_a_renamed_thread_is_charged_under_the_name_it_had_at_each_launch(agent):
    with program(agent) as traced:
        traced.do("for n in range(200): on(1, launch_as, [b'even', b'odd'][n % 2], 5, 1000)")
        # After a long run under one name, a new one is seen within a scheduler tick.
        traced.do("on(1, launch_as, b'long', 1000, 1000); import time; time.sleep(0.03)")
        traced.do("on(1, launch_as, b'last', 7, 1000)")
        wait_for_threads(agent, {"even": 500_000, "odd": 500_000, "long": 10**6, "last": 7000})


def test_names_stay_text(agent):
    names = [b'a"b\\', b"x\n\x1b[2Jy", b"caf\xc3", "détecteur".encode(), b"a b", b"a c", b""]
    with program(agent) as traced:
        traced.do(f"for name in {names}: on(1, launch_as, name, 1, 1000)")
        traced.finish()
    wait_for_end(agent)
    shown = ['a"b\\', "x\\n\\u{1b}[2Jy", "caf\ufffd", "détecteur", "a b", "a c", ""]
    assert by_thread(agent) == dict.fromkeys(shown, 1000)
    labels = cuda.labels(agent, "hwperf.cuda.thread.kernels").values()
    assert sorted(label["thread"] for label in labels) == sorted(shown)


def test_what_cannot_be_charged_is_counted(agent):
    with program(agent) as traced:
        traced.do(f"call({CU_LAUNCH_KERNEL}, 1)")
        traced.do(f"record(0, {KERNEL}, 1, 1000, 1100)")
        # Two with no launch, one of which would have the first one's place.
        traced.do(f"record(0, {KERNEL}, 9, 2000, 2020)")
        traced.do(f"record(0, {GRAPH}, 1 + 2**18, 3000, 3003)")
        # Never started, never ended, and across a setting of the clock.
        for start, end in (0, 0), (1000, 0), (1000, 10**18):
            traced.do(f"record(0, {KERNEL}, 1, {start}, {end})")
        wait_for(lambda: of_process(agent, "lost") == 3, "the lost records")
    assert by_thread(agent) == {"python3": 100}
    assert (of_process(agent, "unattributed_time"), of_process(agent, "busy_time")) == (23, 123)


def test_a_long_kernel_is_charged_after_a_million_launches_of_another_thread(agent):
    with program(agent) as traced:
        traced.do(f"on(1, rename, b'slow'); on(1, call, {CU_LAUNCH_KERNEL}, 2**30)")
        traced.do("on(2, launch_as, b'fast', 10**6, 10)")
        traced.do(f"record(0, {KERNEL}, 2**30, 1000, 6000)")
        wait_for_threads(agent, {"slow": 5000, "fast": 10**7})


def test_buffers_are_bounded_and_what_they_cannot_hold_is_counted(agent):
    with program(agent) as traced:
        traced.do(f"variable(cupti, 'double_holds_buffers').value = 1; call({CU_LAUNCH_KERNEL}, 1)")
        traced.do(f"for buffer in range(3000): record(buffer, {KERNEL}, 1, 1000, 1001)")
        traced.finish()
    wait_for_end(agent)
    # 64 MiB in buffers of 32 KiB, all of which the exit has flushed.
    assert (by_thread(agent), of_process(agent, "lost")) == ({"python3": 2048}, 3000 - 2048)


def test_a_killed_programs_totals_reach_the_archive_and_then_go(pmcd):
    agent = cuda.start_agent(pmcd)
    with program(agent) as traced:
        traced.do("on(1, launch_as, b'camera', 4, 1000)")
        # Without a fetch, so the agent has not seen the totals while the program lived.
        wait_for(lambda: (4000).to_bytes(8, "little") in table_bytes(traced), "the totals")
        os.kill(traced.pid, signal.SIGKILL)
    wait_for_end(agent)
    final = agent.fetch("hwperf.cuda")
    with agent.logger("hwperf.cuda") as archive:
        line = f'"{traced.pid}.0 camera"] value 4000\n'
        cuda.wait_until_logged(agent, archive, "hwperf.cuda.thread.kernel_time", line, times=2)
    assert agent.fetch("hwperf.cuda") == final

    agent.write_config(cuda.NO_OTHER_SOURCES + 'keep_ended = "1s"\n')
    wait_for(lambda: agent.value("hwperf.cuda.source.state") == "absent", "it to be dropped")
    assert by_thread(agent) == {}


def table_bytes(traced):
    for entry in os.scandir(f"/proc/{traced.pid}/fd"):
        if "memfd:hwperf" in os.readlink(entry):
            with open(entry, "rb") as file:
                return file.read()
    raise LookupError("the program has no table")


def test_totals_and_instances_carry_on_over_a_restart_of_the_agent(agent):
    with program(agent) as traced:
        traced.do("on(1, launch_as, b'camera', 4, 1000)")
        wait_for_threads(agent, {"camera": 4000})
        served = agent.pminfo("-f", "hwperf.cuda.thread.kernel_time")
        agent.restart_agent()
        wait_for_threads(agent, {"camera": 4000})
        assert agent.pminfo("-f", "hwperf.cuda.thread.kernel_time") == served

        agent.halt()
        traced.do("on(1, launch, 5, 1000)")
        # The lock keeps new programs out, but not one that is being traced already.
        with agent.lockfile.open() as lock:
            fcntl.lockf(lock, fcntl.LOCK_SH)
            cuda.start_agent(agent)
            wait_for_threads(agent, {"camera": 9000})
        assert traced.finish() == ""


def test_a_program_that_execs_is_listed_twice(agent):
    with program(agent) as traced:
        traced.do("on(1, launch_as, b'camera', 4, 1000)")
        wait_for_threads(agent, {"camera": 4000})
        traced.do("import os; print(0, flush=True); os.execv(sys.executable, sys.orig_argv)")
        traced.do("on(1, launch_as, b'camera', 1, 1000)")
        expected = {f"{traced.pid}.0 camera": 4000, f"{traced.pid}-2.0 camera": 1000}
        wait_for(lambda: agent.values("hwperf.cuda.thread.kernel_time") == expected, "both")
