"""Each check of `hwperf verify` on a simulated node that counts truly, double, half or nothing."""

import os
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest

from harness import REPO, TOOL, compile_c, cuda, gpu_loads, grace, wait_for
from harness.gpu import World
from harness.jetson import Board
from harness.pmu import ANY, HARDWARE, RAPL_COUNTS_PER_JOULE, RAW, SOFTWARE, SimulatedNode
from harness.verify import checks_of, judged

FACTORS = pytest.mark.parametrize("factor", [1, 2, 0.5, 0])
CPU = min(os.sched_getaffinity(0))
# More CPU time than a fetch takes, and less than a run of work.
RUN_US, STREAM_US = 250, 20_000
GIB = 1 << 30
GPU_LOAD = "sys/devices/*gpu*/load"


def silent_node(pmcd, name="intel-spr-2s"):
    node = SimulatedNode(pmcd, name)
    if CPU not in node.online():
        pytest.skip("this process may run on none of the simulated CPUs")
    node.rule(ANY, rate=0)
    return node


def check(node, workload):
    options = ["--sysroot", node.root, "--cpu", CPU, "--only", workload]
    env = node.environment()
    quiet = compile_c(REPO / "qa/doubles/quiet_cpu.c", "-shared", "-fPIC", "-ldl")
    env["LD_PRELOAD"] += f":{quiet}"
    return judged(node.pmcd, *options, env=env)


def assert_judged(found, factor, rel=0.01):
    assert found["result"] == ("pass" if factor == 1 else "fail"), found
    assert found["measured"] == pytest.approx(found["expected"] * factor, rel=rel, abs=1), found


@FACTORS
@pytest.mark.parametrize(
    ("name", "kind", "config", "size"),
    [
        ("page_faults", SOFTWARE, 2, 400),
        ("instructions", HARDWARE, 1, 40_000 * 102),
        ("cycles", HARDWARE, 0, 40_000 * 100),
    ],
)
def test_counts_of_work(pmcd, name, kind, config, size, factor):
    node = silent_node(pmcd)
    node.rule(kind, config, rate=0, step=size * factor, work_us=100 if size < 1000 else RUN_US)
    assert_judged(check(node, name)[name], factor)


@FACTORS
@pytest.mark.parametrize("name", ["cpu_time", "hand_over"])
def test_the_clock(pmcd, name, factor):
    node = silent_node(pmcd)
    node.rule(SOFTWARE, 0, rate=1e9 * factor)
    assert_judged(check(node, name)[name], factor, rel=0.25)


@FACTORS
def test_ref_cycles(pmcd, factor):
    if os.uname().machine != "x86_64":
        pytest.skip("needs a time stamp counter")
    node = silent_node(pmcd)
    rule = node.rule(HARDWARE, 9, rate=1e9)
    by_nanosecond = check(node, "ref_cycles")["ref_cycles"]
    rule.rate *= factor * by_nanosecond["expected"] / by_nanosecond["measured"]
    assert_judged(check(node, "ref_cycles")["ref_cycles"], factor, rel=0.1)


def test_rotated_groups_are_judged_by_runs_of_a_set_length(pmcd):
    if os.uname().machine != "x86_64":
        pytest.skip("needs a time stamp counter")
    node = silent_node(pmcd)
    node.set_model(6, 0x55)
    node.remove("cpu/events/slots")
    node.set_pmu("cpu", {"allow_tsx_force_abort": 0})
    assert any(group["rotated"] for group in node.check()["groups"])
    rule = node.rule(HARDWARE, 9, rate=1e9)
    by_nanosecond = check(node, "ref_cycles")["ref_cycles"]
    # 2,000 repeats of the work, which is a millisecond at the least, took 2 s or more.
    assert 0.4e9 < by_nanosecond["measured"] < 1.9e9
    rule.rate *= by_nanosecond["expected"] / by_nanosecond["measured"]
    assert check(node, "ref_cycles")["ref_cycles"]["result"] == "pass"


@FACTORS
def test_flops_at_each_width(pmcd, factor):
    """Whatever runs, this node counts it as 4-wide, which is right for only two of the loops."""
    if os.uname().machine != "x86_64":
        pytest.skip("needs x86's instructions")
    node = silent_node(pmcd)
    node.rule(RAW, 0x18C7, rate=0, step=4_000_000 * factor, work_us=RUN_US)
    checks = check(node, "flops")
    assert_judged(checks["flops_128_single"], factor)
    for name, found in checks.items():
        _, bits, precision, *fused = name.split("_")
        width = 1 if bits == "scalar" else int(bits) // {"double": 64, "single": 32}[precision]
        operations = width * (2 if fused else 1)
        assert found["expected"] == 4_000_000 * operations
        assert (found["result"] == "pass") == (operations == 4 * factor), found


@FACTORS
def test_memory(pmcd, factor):
    node = silent_node(pmcd)
    node.write(node.cpus / f"cpu{CPU}/cache/index3/size", "8192K")
    # Some traffic on both sockets, or they would count as frozen. Each controller of the first has
    # some, or a reader that is held up between the two would find that socket silent.
    node.rule(node.type_of("uncore_imc_1"), rate=1000)
    for config in (0xCF05, 0xF005):
        step = 4 * GIB / 64 * factor
        node.rule(node.type_of("uncore_imc_0"), config, 0, rate=1000, step=step, work_us=STREAM_US)
    checks = check(node, "memory")
    for name in ("memory_read", "memory_write"):
        assert checks[name]["result"] == ("pass" if factor == 1 else "fail"), checks
        assert checks[name]["measured"] / GIB == pytest.approx(4 * factor, abs=0.01)


def test_a_socket_whose_memory_is_idle_fails_nothing(pmcd):
    node = silent_node(pmcd)
    node.write(node.cpus / f"cpu{CPU}/cache/index3/size", "8192K")
    node.rule(node.type_of("uncore_imc_1"), cpu=0, rate=1000)
    for config in (0xCF05, 0xF005):
        step = 4 * GIB / 64
        node.rule(node.type_of("uncore_imc_0"), config, 0, rate=1000, step=step, work_us=STREAM_US)
    checks = check(node, "memory")
    assert [found["result"] for found in checks.values()] == ["pass", "pass"], checks


def test_graces_memory_and_flops(pmcd):
    node = grace.grace_node(pmcd)
    if CPU not in node.online():
        pytest.skip("this process may run on none of the simulated CPUs")
    for config, size in (grace.CMEM_RD_DATA, 32), (grace.CMEM_WR_TOTAL_BYTES, 1):
        node.rule(grace.FABRICS[0], config, rate=0, step=4 * GIB / size, work_us=STREAM_US)
    checks = check(node, "memory")
    assert [found["result"] for found in checks.values()] == ["pass", "pass"], checks
    node.rule(grace.CORE, grace.FP_FIXED_OPS_SPEC, rate=0, step=4_000_000, work_us=RUN_US)
    checks = check(node, "flops")
    assert_judged(checks["flops_scalar_double"], 1)
    assert_judged(checks["flops_128_double"], 0.5)


def test_memory_controllers_that_never_count_fail(pmcd):
    assert {found["result"] for found in check(silent_node(pmcd), "memory").values()} == {"fail"}


@contextmanager
def powercap(node, zone, name, joules):
    """A zone whose counter gains that much between any two reads, and soon wraps."""
    directory, limit = node.root / "sys/class/powercap" / zone, 250_000_000
    node.write(directory / "name", name)
    node.write(directory / "max_energy_range_uj", limit)
    file, draft, done = directory / "energy_uj", directory / "draft", threading.Event()

    def serve():
        energy = limit - 1
        while not done.is_set():
            with file.open("w") as reader:
                os.mkfifo(draft)
                draft.replace(file)
                reader.write(f"{energy % limit}\n")
            energy += joules * 10**6

    os.mkfifo(file)
    server = threading.Thread(target=serve, daemon=True)
    server.start()
    try:
        yield
    finally:
        done.set()
        last = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        server.join()
        os.close(last)


@FACTORS
def test_energy(pmcd, factor):
    node = silent_node(pmcd)
    for config, joules in (2, 100), (3, 20):
        step = joules * RAPL_COUNTS_PER_JOULE * factor
        node.rule(node.type_of("power"), config, rate=0, step=step, work_us=5000)
    with (
        powercap(node, "intel-rapl:0", "package-0", 100),
        powercap(node, "intel-rapl:1", "package-1", 100),
        powercap(node, "intel-rapl:0:0", "dram", 40),
    ):
        checks = check(node, "energy")
    assert [checks[name]["expected"] for name in checks] == [200e6, 40e6]
    for found in checks.values():
        assert_judged(found, factor)


@pytest.mark.parametrize(("tree", "joules"), [("amd-zen4-2s", 200), ("intel-spr-2s", 400)])
def test_only_cascade_lake_has_energy_of_its_own_in_each_dies_zone(pmcd, tree, joules):
    node = silent_node(pmcd, tree)
    if tree.startswith("intel"):
        node.set_model(6, 0x55)
    step = joules / 2 * RAPL_COUNTS_PER_JOULE
    node.rule(node.type_of("power"), 2, rate=0, step=step, work_us=5000)
    with ExitStack() as zones:
        for zone in range(4):
            name = f"package-{zone // 2}-die-{zone % 2}"
            zones.enter_context(powercap(node, f"intel-rapl:{zone}", name, 100))
        found = check(node, "energy")["energy_package"]
    assert (found["expected"], found["result"]) == (joules * 1e6, "pass")


def with_gpu(pmcd, bus_id, work, *options):
    """`work` is called with the seconds of each burst."""
    flags = ["-shared", "-fPIC", *cuda.include_flags(cuda.RECORDED_RELEASE)]
    driver = compile_c(REPO / "qa/doubles/spin_driver.c", *flags, name="spin/libcuda.so.1")
    ours, theirs = socket.socketpair()
    env = {"LD_LIBRARY_PATH": driver.parent, "SPIN_BUS_ID": bus_id, "SPIN_SOCKET": theirs.fileno()}
    with (
        ours,
        subprocess.Popen(
            [TOOL, "verify", "--json", "--only", "gpu", *options],
            env=pmcd.env | {name: str(value) for name, value in env.items()},
            pass_fds=[theirs.fileno()],
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        theirs.close()
        for line in ours.makefile():
            work(int(line) / 1e9)
            ours.send(b"!")
        return checks_of(process.communicate()[0], process.returncode)


def with_world(pmcd, world, work):
    (pmcd.dir / "gpu.toml").write_text(world.config("nvml"))
    # CUDA writes the domain with four digits, where NVML has eight.
    bus_id = next(v for k, v in world.keys.items() if str(v).startswith("00000000:"))[4:].lower()
    return with_gpu(pmcd, bus_id, work, "-c", pmcd.dir / "gpu.toml")["gpu0_busy"]


@FACTORS
def test_a_gpu(pmcd, factor):
    with World(pmcd.dir, gpus=1) as world:
        gpu_loads.idle(world, 0)

        def work(seconds):
            if factor:
                gpu_loads.start(world, 0, seconds=seconds * factor).wait()

        assert_judged(with_world(pmcd, world, work), factor, rel=0.05)


def test_a_gpu_that_is_in_use_is_left_alone(pmcd):
    with World(pmcd.dir, gpus=1) as world:
        found = with_world(pmcd, world, lambda _: pytest.fail("a kernel was launched"))
    assert "other work is using this GPU" in found["reason"]


@FACTORS
def test_a_jetson(pmcd, factor):
    board = Board(pmcd, "nano-r32")
    [load] = {path.resolve() for path in board.root.glob(GPU_LOAD)}

    def set_load(permille):
        """In place, since the agent keeps the file open."""
        with load.open("r+") as file:
            file.write(f"{permille:04}\n")

    def work(seconds):
        set_load(1000 if factor else 0)
        time.sleep(seconds * factor)
        set_load(0)

    set_load(0)

    def is_judged_rightly():
        """A busy machine can stretch the load, so this may take more than one try."""
        found = with_gpu(pmcd, "0000:00:00.0", work, "--sysroot", board.root)["jetson_gpu0_busy"]
        near = found["measured"] == pytest.approx(6000 * factor, abs=1190)
        assert not near or found["result"] == ("pass" if factor == 1 else "fail")
        return near

    wait_for(is_judged_rightly, "a load of the right length", timeout=90)
