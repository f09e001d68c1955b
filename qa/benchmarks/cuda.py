"""What libhwperf_cuda.so adds to a launch, and its memory, on the CUPTI double."""

import statistics
from dataclasses import dataclass

from benchmarks.common import HERE, print_table
from harness import TOOL, compile_c, cuda
from harness.pmcd import Pmcd

ROUNDS = 5
# As in cuda_launches.c.
KERNEL_NS = 2000


@dataclass
class Load:
    title: str
    launches: int
    threads: int = 1
    pause_us: int = 0


FLAT_OUT = Load("one thread, flat out", 10_000_000)
LOADS = [
    FLAT_OUT,
    Load("four threads, flat out", 10_000_000, threads=4),
    Load("one thread, every 0.2 ms", 5000, pause_us=200),
    Load("one thread, every 10 ms", 200, pause_us=10_000),
]


def gpu_time(agent: Pmcd) -> int:
    times = agent.fetch("hwperf.cuda.thread.kernel_time", "hwperf.cuda.proc.unattributed_time")
    return sum(int(value) for values in times.values() for value in values.values())


def launch(agent: Pmcd, load: Load, is_traced: bool) -> list[float]:
    """Nanoseconds a launch, then resident kB after each tenth."""
    doubles = cuda.cupti_double(), cuda.driver_double()
    flags = [*map(str, doubles), *(f"-Wl,-rpath,{double.parent}" for double in doubles)]
    flags += ["-pthread", *cuda.include_flags(cuda.RECORDED_RELEASE)]
    command = compile_c(HERE / "cuda_launches.c", *flags), load.launches, load.threads
    before = gpu_time(agent)
    done = agent.run(*([TOOL, "trace"] if is_traced else []), *command, load.pause_us)
    if is_traced:
        cuda.wait_for_end(agent)
        counted = (gpu_time(agent) - before) / KERNEL_NS
        assert counted == load.launches, f"the agent was given {counted}\n{done.stderr}"
    return [float(word) for word in done.stdout.split()]


def time_row(agent: Pmcd, load: Load) -> list[str]:
    rounds = [[launch(agent, load, traced)[0] for traced in (False, True)] for _ in range(ROUNDS)]
    idle, traced = (statistics.median(column) for column in zip(*rounds, strict=True))
    return [load.title, *(f"{time / 1000:.3f}" for time in (idle, traced, traced - idle))]


def main() -> None:
    with Pmcd() as agent:
        cuda.start_agent(agent, 'keep_ended = "1h"\n')
        columns = "Launches", "A client that does nothing", "hwperf", "Added"
        print_table("Microseconds a launch", columns, (time_row(agent, load) for load in LOADS))
        rows = (
            [title, *(f"{kb * 1.024 / 1000:.1f}" for kb in launch(agent, FLAT_OUT, traced)[1:])]
            for title, traced in (("A client that does nothing", False), ("hwperf", True))
        )
        print_table("Resident MB, after millions of launches", ["", *map(str, range(1, 11))], rows)


if __name__ == "__main__":
    main()
