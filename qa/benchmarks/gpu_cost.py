"""What the agent costs for each GPU by default, with DCGM installed and a 60 s pmlogger.

The config only says where the simulated engine is installed, and where it would listen.
The GPUs are simulated, and each call burns the CPU time that it took on an H100 or H200. All the
nodes run at once, and are measured for one of the logger's periods, once it is known.
"""

import os
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.common import print_table
from harness import REPO, gpu_calls, gpu_details, gpu_loads, kernel, run
from harness.gpu import H100, World
from harness.pmcd import Pmcd

PERIOD, WARM_UP, LINKS = 60, 52, 18
TARGETS = "0.07 when idle and 0.1 when half busy, with eight GPUs"


@dataclass
class Node:
    title: list[int | str]
    pid: int
    world: World

    def costs(self) -> tuple[float, float, int]:
        """The agent's CPU seconds, the driver's part of them, and its wake-ups."""
        driver = gpu_calls.cost_seconds(self.world)
        return kernel.cpu_seconds(self.pid), driver, kernel.wakeups(self.pid)


def start(stack: ExitStack, pmcd: Pmcd, gpus: int, is_busy: bool) -> World:
    world = World(pmcd.dir, gpus, models=[H100])
    world.links(*[True] * LINKS * (gpus > 1))
    for gpu in range(gpus):
        gpu_details.fill_in(world, gpu)
        world.set(gpu, encoder=0, decoder=0)
        gpu_loads.idle(world, gpu)
        if is_busy:
            gpu_loads.start(world, gpu, period=1, busy=0.5, pid=os.getpid())
    gpu_calls.charge(world)
    root = pmcd.dir / "root"
    (root / "proc/driver/nvidia").mkdir(parents=True)
    (root / f"proc/{os.getpid()}").symlink_to(f"/proc/{os.getpid()}")
    (root / "dev").mkdir()
    (root / "dev/kmsg").touch()
    # Nothing listens on this port, and nothing else can take it.
    unused = stack.enter_context(socket.socket())
    unused.bind(("127.0.0.1", 0))
    search = f'["unix:{world.socket}", "127.0.0.1:{unused.getsockname()[1]}"]'
    config = f'[gpu]\nhostengine = "{world.hostengine}"\nsearch = {search}\n'
    pmcd.start(config, ["--sysroot", root], {"LD_LIBRARY_PATH": str(world.dir)})
    pmcd.wait_for_state("gpu", "ok")
    lines = (REPO / "config/pmlogconf/gpu").read_text().splitlines()
    logged = [line.strip() for line in lines if line.startswith("\thwperf.")]
    stack.enter_context(pmcd.logger(*logged, interval=f"{PERIOD} sec"))
    return world


def main() -> None:
    with ExitStack() as stack:
        nodes = []
        for gpus, is_busy in (1, False), (8, False), (1, True), (8, True):
            pmcd = stack.enter_context(Pmcd())
            world = start(stack, pmcd, gpus, is_busy)
            title = [gpus, "a process, half busy" if is_busy else "idle"]
            nodes.append((Node(title, pmcd.agent_pid(), world), time.monotonic()))

        def costs_after(seconds: float) -> list[tuple[float, float, int]]:
            costs = []
            for node, started in nodes:
                time.sleep(max(0, started + seconds - time.monotonic()))
                costs.append(node.costs())
            return costs

        before, after, rows = costs_after(WARM_UP), costs_after(WARM_UP + PERIOD), []
        for (node, _), first, last in zip(nodes, before, after, strict=True):
            agent, driver, wakeups = ((b - a) / PERIOD for a, b in zip(first, last, strict=True))
            percents = [f"{100 * seconds / node.world.gpus:.3f}" for seconds in (agent, driver)]
            others = run("pgrep", "-c", "-P", node.pid, check=False).stdout.strip()
            rows.append([*node.title, *percents, f"{wakeups:.1f}", others])
    print_table(
        f"Percent of a core for each GPU; the targets are {TARGETS}",
        ["GPUs", "Load", "The whole agent", "Of that, the driver's calls", "Wake-ups/s", "Engines"],
        rows,
    )


if __name__ == "__main__":
    main()
