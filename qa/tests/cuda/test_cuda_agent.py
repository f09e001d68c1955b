"""The agent's end of the socket, with clients that are not the library."""

import fcntl
import os
import random
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from harness import NOBODY, TOOL, cuda, kernel, wait_for
from harness.cuda import by_thread, of_process, program, wait_for_threads

GREETING = b"hwperf1+"
COPY_BYTES = 64 + 256 * 80
FIXED_SIZE = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW


def table_file(size=2 * COPY_BYTES, seals=FIXED_SIZE):
    file = open(os.memfd_create("table", os.MFD_ALLOW_SEALING), "r+b")  # noqa: SIM115
    file.truncate(size)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    return file


def write_table(file, generation, times):
    body = struct.pack("<7Q", generation, len(times), 1, 0, 0, 0, 0)
    for name, nanoseconds in times.items():
        body += struct.pack("<47sB4Q", name.encode(), 1, nanoseconds, 0, 0, 0)
    checksum = 1
    for (word,) in struct.iter_unpack("<Q", body):
        checksum = (checksum ^ word) * 0x9E3779B97F4A7C15 % 2**64
        checksum = (checksum << 29 | checksum >> 35) % 2**64
    os.pwrite(file.fileno(), struct.pack("<Q", checksum) + body, generation % 2 * COPY_BYTES)


def connect(agent):
    client = socket.socket(socket.AF_UNIX)
    client.connect(f"{agent.lockfile}.cuda")
    client.settimeout(30)
    return client


def greet(client, files, greeting=GREETING):
    """Gives the agent's answer."""
    with suppress(BrokenPipeError):
        socket.send_fds(client, [greeting], [file.fileno() for file in files])
    return client.recv(1000).decode()


def descriptors(agent):
    return len(kernel.descriptors(agent.agent_pid()))


def test_rubbish_is_refused_and_leaves_nothing_behind(agent):
    # The jobs thread opens descriptors of its own as it starts.
    wait_for(lambda: agent.value("hwperf.job.source.state") != "starting", "the jobs thread")
    before, noise = descriptors(agent), random.Random(417)
    with (
        ExitStack() as stack,
        open(agent.config) as on_disk,
        socket.socket(socket.AF_UNIX) as other,
    ):
        files = table_file(), table_file(seals=0), table_file(size=10), table_file(size=1 << 40)
        good, *bad = map(stack.enter_context, files)
        attempts = [([file], GREETING) for file in (*bad, on_disk, other)]
        attempts += [([], GREETING), ([good] * 2, GREETING), ([good] * 200, GREETING)]
        attempts += [([good], text) for text in (b"hwperf2+", b"hw", GREETING * 2)]
        attempts += [([], noise.randbytes(noise.randrange(1, 5000))) for _ in range(100)]
        for files, greeting in attempts:
            with connect(agent) as client:
                assert "not of the same release" in greet(client, files, greeting)
    assert agent.value("hwperf.cuda.refused") == len(attempts)
    assert agent.value("hwperf.cuda.source.state") == "absent"
    wait_for(lambda: descriptors(agent) <= before, "the descriptors to be closed")
    with program(agent) as traced:
        traced.do("launch(1, 1000)")
        wait_for_threads(agent, {"python3": 1000})


def test_a_table_that_is_spoilt_or_goes_back_is_not_served(agent):
    with table_file() as file, connect(agent) as client:
        assert greet(client, [file]) == "\n"
        write_table(file, 1, {"a": 50})
        assert by_thread(agent) == {"a": 50}
        for generation, times in enumerate([{"a": 49}, {"b": 60}, {}], 2):
            write_table(file, generation, times)
            assert by_thread(agent) == {"a": 50}
        os.pwrite(file.fileno(), random.Random(417).randbytes(2 * COPY_BYTES), 0)
        assert by_thread(agent) == {"a": 50}
        write_table(file, 9, {"a": 2**64 - 1, "b": 1})
        assert by_thread(agent) == {"a": 2**64 - 1, "b": 1}
        client.send(b"more")
        wait_for(lambda: of_process(agent, "running") == 0, "it to be cut off")


def test_a_table_of_release_0_2_is_served_without_a_longest_kernel(agent):
    with table_file() as file, connect(agent) as client:
        assert greet(client, [file]) == "\n"
        write_table(file, 1, {"a": 50})
        assert (by_thread(agent), by_thread(agent, "longest_kernel")) == ({"a": 50}, {})


def run_to_end(agent, times):
    with table_file() as file, connect(agent) as client:
        write_table(file, 1, times)
        assert greet(client, [file]) == "\n"


def test_ended_programs_that_make_room_are_counted_unless_the_logger_has_them(agent):
    running, dropped = "hwperf.cuda.proc.running", "hwperf.cuda.dropped"
    for _ in range(130):
        run_to_end(agent, {"early": 1})
    cuda.wait_for_end(agent)
    assert (len(agent.values(running)), agent.value(dropped)) == (128, 2)
    with agent.logger("hwperf.cuda.thread.kernel_time") as archive:
        cuda.wait_until_logged(agent, archive, "hwperf.cuda.thread.kernel_time", "early")
        for _ in range(10):
            run_to_end(agent, {"late": 1})
        assert (len(agent.values(running)), agent.value(dropped)) == (128, 2)


def test_ended_programs_give_their_threads_places_to_a_running_one(agent):
    for _ in range(16):
        run_to_end(agent, {f"t{n}": 1 for n in range(256)})
    cuda.wait_for_end(agent)
    run_to_end(agent, {"brief": 1})
    cuda.wait_for_end(agent)
    with table_file() as file, connect(agent) as client:
        write_table(file, 1, {"detector": 5})
        assert greet(client, [file]) == "\n"
        assert by_thread(agent).get("detector") == 5
        assert len(agent.values("hwperf.cuda.thread.kernels")) == 15 * 256 + 2
        assert agent.value("hwperf.cuda.source.reason") == ""


def test_one_users_quotas_leave_room_for_another(agent, root):
    with ExitStack() as stack:
        answers = []
        for _ in range(129):
            file, client = stack.enter_context(table_file()), stack.enter_context(connect(agent))
            write_table(file, 1, {f"t{n}": 1 for n in range(40)})
            answers.append(greet(client, [file]))
        assert answers == ["\n"] * 128 + ["this user has 128 traced processes already\n"]
        assert len(agent.values("hwperf.cuda.thread.kernels")) == 4096
        assert "1024 thread names are over a quota" in agent.value("hwperf.cuda.source.reason")
        assert agent.value("hwperf.cuda.source.state") == "ok"
        assert agent.value("hwperf.cuda.dropped") == 128 - 4096 // 40
        with program(agent) as over, program(agent, uid=NOBODY) as other:
            other.do("launch(1, 1000)")
            wait_for(lambda: by_thread(agent).get("python3") == 1000, "the other user's")
            assert "128 traced processes already" in over.finish()
    cuda.wait_for_end(agent)
    with program(agent):
        running = "hwperf.cuda.proc.running"
        wait_for(lambda: 1 in agent.values(running).values(), "an ended one to make room")
        assert len(agent.values(running)) == 128 + 1


def test_a_client_that_says_nothing_is_dropped(agent):
    with connect(agent) as client:
        assert client.recv(1000) == b"the program sent nothing in time\n"


def test_the_agent_sleeps_while_a_program_counts(agent):
    pid = agent.agent_pid()
    [worker] = wait_for(lambda: kernel.threads_named(pid, "cuda"), "the thread to start")

    def switches():
        return int(kernel.status(pid, "voluntary_ctxt_switches", worker))

    with program(agent) as traced:
        traced.do("launch(1, 1000)")
        wait_for_threads(agent, {"python3": 1000})
        wait_for(lambda: "(sleeping)" in kernel.status(pid, "State", worker), "it to rest")
        before = switches()
        for count in 2, 3, 4:
            traced.do("launch(1, 1000)")
            wait_for_threads(agent, {"python3": count * 1000})
        # It looks once more for the job of a program that is in none.
        assert switches() <= before + 1


def test_an_agent_under_another_user_still_takes_programs(pmcd, root):
    agent = cuda.start_agent(pmcd, args=["-U", "nobody"])
    with program(agent) as traced:
        traced.do("launch(1, 1000)")
        wait_for_threads(agent, {"python3": 1000})


def test_the_socket_follows_the_config(agent):
    first = Path(f"{agent.lockfile}.cuda")
    lockfile = agent.dir / ("longer-than-a-socket-address-" * 4) / "lock"
    second, moved = Path(f"{lockfile}.cuda"), f'[lock]\npath = "{lockfile}"\n'
    agent.write_config(cuda.NO_OTHER_SOURCES + moved)
    wait_for(lambda: second.exists() and not first.exists(), "the socket to move")
    agent.wait_for_held(False, "gpu")
    with program(agent, [TOOL, "trace", "-c", agent.config]) as traced:
        traced.do("launch(1, 1000)")
        wait_for_threads(agent, {"python3": 1000})

        agent.write_config(cuda.WITHOUT_COUNTERS + moved + "[cuda]\nenabled = false\n")
        wait_for(lambda: agent.value("hwperf.cuda.source.state") == "off", "it to be off")
        assert by_thread(agent) == {} and not second.exists()
        agent.write_config(cuda.NO_OTHER_SOURCES + moved)
        wait_for_threads(agent, {"python3": 1000})
    agent.halt()
    wait_for(lambda: not second.exists(), "the socket to be removed")


CARD = "sys/bus/pci/devices/0000:17:00.0"
NVIDIA_CARD = {f"{CARD}/vendor": "0x10de", f"{CARD}/class": "0x030200"}


def start_on(pmcd, files):
    """Starts the agent, with nothing said of the socket, on a machine that has just these files."""
    machine = pmcd.dir / "machine"
    machine.mkdir()
    for name, text in files.items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(f"{text}\n")
    pmcd.start(cuda.WITHOUT_COUNTERS, ["--sysroot", machine])
    return machine


@pytest.mark.parametrize(
    ("files", "has_socket"),
    [
        (NVIDIA_CARD | {f"{CARD}/vendor": "0x1002"}, False),
        (NVIDIA_CARD, True),
        ({"etc/nv_tegra_release": "# R36 (release), REVISION: 4.3"}, True),
    ],
)
def test_the_socket_is_made_only_for_an_nvidia_gpu_even_before_its_driver(pmcd, files, has_socket):
    machine = start_on(pmcd, files)
    assert Path(f"{pmcd.lockfile}.cuda").exists() == has_socket
    checked = pmcd.tool("check", "--sysroot", machine, check=False).stdout
    for text in checked, pmcd.value("hwperf.cuda.source.reason"):
        assert ("no socket for traced programs" in text) != has_socket


def test_a_driver_that_loads_later_brings_the_socket(pmcd):
    machine, path = start_on(pmcd, {}), Path(f"{pmcd.lockfile}.cuda")
    assert not path.exists()
    (machine / "proc/driver/nvidia/gpus/0000:17:00.0").mkdir(parents=True)
    # The agent looks once a minute, and whenever else it has upkeep to do.
    with pmcd.locked():
        wait_for(path.exists, "the socket")
    with program(pmcd) as traced:
        traced.do("launch(1, 1000)")
        wait_for_threads(pmcd, {"python3": 1000})


def test_a_socket_that_is_in_use_is_not_taken_but_is_waited_for(pmcd):
    pmcd.lockfile.parent.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(f"{pmcd.lockfile}.cuda")
        other.listen()
        agent = cuda.start_agent(pmcd)
        assert agent.value("hwperf.cuda.source.state") == "failed"
        assert "perflock.cuda: Address already in use" in agent.value("hwperf.cuda.source.reason")
    wait_for(lambda: agent.value("hwperf.cuda.source.state") == "absent", "it to listen")


def test_a_deleted_socket_is_made_again(agent):
    path = Path(f"{agent.lockfile}.cuda")
    path.unlink()
    # The agent looks once a minute, and whenever else it has upkeep to do.
    with agent.locked():
        wait_for(path.exists, "a new socket")
