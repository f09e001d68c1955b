"""A simulated cluster whose jobs do known work, archived as the agent and pmlogger would."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.archives import SINGULAR, ArchiveWriter, Instance, Sample, descriptors

# 2026-03-02 00:00 UTC. All other times here are seconds from then, in multiples of TICK.
MIDNIGHT = 1_772_409_600
MINUTE, HOUR, DAY, GIB = 60, 3600, 86400, 1 << 30
TICK, INTERVAL, KEEP_ENDED = 5, 60, 300
HERTZ, SLOTS_A_CYCLE, GPUS = 3e9, 6, 8
LOCKS: tuple[Instance, ...] = (0, "cpu"), (1, "gpu")
# These have no value under the lock.
CORE_COUNTS = "cpu.cycles", "cpu.instructions", "cpu.flops", "event.switches.value"
CORE_TIMES = "cpu.enabled", "cpu.ipc_enabled", "cpu.flops_enabled", "event.switches.enabled"
PROFILED = {"sm_active": 0.85, "tensor_active": 0.55, "fp32_active": 0.2, "dram_active": 0.4}

Values = defaultdict[str, dict[Instance, float | str]]


@dataclass(frozen=True)
class Load:
    """What a job does on one node at one time."""

    cpu: float = 0.95
    flops_a_core: float = 8e9
    ipc: float = 1.5
    # What is resident.
    memory: float = 50 * GIB
    # By GPU number.
    gpus: Sequence[float] = (0.9,) * GPUS
    # How the GPUs' work lies between their memory and their pipes, from -1 to 1.
    intensity: float = 0
    # The share of their SMs that the GPUs use while they are busy, as a factor on PROFILED.
    filled: float = 1
    # The page cache, beside `memory`.
    cache: float = 0
    # Shares of the time, by the names below hwperf.job.wait.
    waits: Mapping[str, float] = field(default_factory=dict)
    # Shares of the slots, by the names below hwperf.job.cpu.topdown. With none, it is not counted.
    topdown: Mapping[str, float] = field(default_factory=dict)
    vector_share: float | None = None


@dataclass
class Job:
    id: str
    nodes: Sequence[str]
    start: int
    end: int
    # Of a node's name and the time since the start.
    load: Callable[[str, int], Load] = lambda node, age: Load()
    user: str = "ada"
    cpus: int = 16
    gpus: Sequence[int] = ()
    memory_limit: int = 64 * GIB
    shares_cpus: bool = False
    # What it did, by its metrics' names and in their units: all but its counts under the lock.
    done: Counter[str] = field(default_factory=Counter)
    # What the scheduler says of it, by the metrics' names below hwperf.job. None is no value.
    facts: Mapping[str, float | str | None] = field(default_factory=dict)
    # The name of its cgroup, if that is not job_ID.
    cgroup: str | None = None
    # It has only the MIG instance with this number of each of its GPUs.
    mig: int | None = None

    @property
    def instance(self) -> Instance:
        return zlib.crc32((self.cgroup or self.id).encode()) >> 1, self.cgroup or f"job_{self.id}"

    def run(self, node: str) -> int:
        return zlib.crc32(f"{self.id}@{self.start} {node}".encode()) >> 1


@dataclass
class Fault:
    """Lock, restart, suspend, oom or logger_down; or of a GPU hot, capped, lost, xid or ecc."""

    kind: str
    node: str
    start: int
    end: int = 0
    gpu: int = 0
    xid: int = 79


class JobAccount:
    def __init__(self, job: Job, node: str, appeared: int) -> None:
        self.job, self.run, self.appeared = job, job.run(node), appeared
        self.counts: defaultdict[str, float] = defaultdict(float)
        # The kernel's, which outlive the agent.
        self.kept: defaultdict[str, float] = defaultdict(float)

    def values(self) -> dict[str, float | str]:
        job = self.job
        values: dict[str, float | str] = {
            "id": job.id,
            "user": job.user,
            "uid": 1000 + zlib.crc32(job.user.encode()) % 1000,
            "run": self.run,
            "start": MIDNIGHT + job.start,
            "appeared": (MIDNIGHT + self.appeared) * 1e6,
            "cpu.count": job.cpus,
            "cpu.granted": job.cpus,
            "cpu.cores": job.cpus,
            "gpu.granted": len(job.gpus),
            "memory.limit": job.memory_limit,
            **self.kept,
            **self.counts,
        }
        if job.gpus:
            values["gpu.list"] = ",".join(f"gpu{gpu}" for gpu in job.gpus)
            values["gpu.memory.used"] = 30_000 * len(job.gpus)
        if job.mig is not None:
            values["gpu.mig"] = ",".join(f"gpu{gpu}.gi{job.mig}" for gpu in job.gpus)
            values["gpu.shared"] = len(job.gpus)
        return {leaf: value for leaf, value in {**values, **job.facts}.items() if value is not None}


class SimulatedAgent:
    def __init__(self, name: str, jobs: Sequence[Job], faults: Sequence[Fault]) -> None:
        self.name, self.pid = name, 100
        self.jobs = [job for job in jobs if name in job.nodes]
        self.faults = [fault for fault in faults if fault.node == name]
        self.gpus = range(GPUS if any(job.gpus for job in self.jobs) else 0)
        self.running: list[JobAccount] = []
        self.ended: list[JobAccount] = []
        self.counters: defaultdict[tuple[str, Instance], float] = defaultdict(float)
        # The driver's, which outlive the agent.
        self.kept: defaultdict[tuple[str, Instance], float] = defaultdict(float)
        self.gpu_load: dict[int, float] = {}

    def faults_at(self, kind: str, now: int, gpu: int = 0) -> list[Fault]:
        faults = (fault for fault in self.faults if (fault.kind, fault.gpu) == (kind, gpu))
        return [fault for fault in faults if fault.start <= now < max(fault.end, fault.start + 1)]

    def suffers(self, kind: str, now: int, gpu: int = 0) -> bool:
        return bool(self.faults_at(kind, now, gpu))

    def tick(self, now: int) -> None:
        if self.suffers("restart", now):
            self.pid, self.ended = self.pid + 1, []
            self.counters.clear()
            for account in self.running:
                account.counts.clear()
                account.appeared = now
        self.running += [JobAccount(job, self.name, now) for job in self.jobs if job.start == now]
        is_locked, loads = self.suffers("lock", now), dict[int, Load]()
        for kind in LOCKS:
            self.counters["lock.time", kind] += is_locked * TICK * 1e6
        for account in self.running:
            load = account.job.load(self.name, now - account.job.start)
            if is_suspended := self.suffers("suspend", now):
                load = replace(load, cpu=0, gpus=(0,) * GPUS, waits={})
            self._work(account, load, is_locked, is_suspended)
            account.kept["memory.oom_kills"] += self.suffers("oom", now)
            if account.job.mig is None:
                loads |= dict.fromkeys(account.job.gpus, load)
            else:
                self._run_mig(account.job, load, is_locked)
        for gpu in self.gpus:
            self._run_gpu(gpu, loads.get(gpu, Load(gpus=(0,) * GPUS)), now, is_locked)
        self.ended += [account for account in self.running if account.job.end == now + TICK]
        self.running = [account for account in self.running if account.job.end > now + TICK]

    def _work(self, account: JobAccount, load: Load, is_locked: bool, is_suspended: bool) -> None:
        job, busy = account.job, load.cpu * account.job.cpus * TICK
        step = {"age": TICK * 1e9, "lock_time": is_locked * TICK * 1e9}
        step["cpu.shared_time"] = job.shares_cpus * TICK * 1e9
        step["suspended_time"] = is_suspended * TICK * 1e9
        is_counted = not (is_locked or is_suspended or job.shares_cpus)
        step |= dict.fromkeys(CORE_TIMES, is_counted * TICK * 1e9)
        if is_counted:
            counts = HERTZ, HERTZ * load.ipc, load.flops_a_core, 20
            step |= {name: busy * rate for name, rate in zip(CORE_COUNTS, counts, strict=True)}
        if load.vector_share is not None:
            step["cpu.scalar_flops"] = step.get("cpu.flops", 0) * (1 - load.vector_share)
        if load.topdown:
            slots = step.get("cpu.cycles", 0) * SLOTS_A_CYCLE
            step |= {"cpu.topdown.enabled": step["cpu.enabled"], "cpu.topdown.slots": slots}
            step |= {f"cpu.topdown.{name}": slots * share for name, share in load.topdown.items()}
        if job.mig is not None:
            step["gpu.shared_time"] = TICK * 1e9
        elif job.gpus:
            step["gpu.enabled"] = len(job.gpus) * TICK * 1e6
            step["gpu.busy_time"] = sum(load.gpus[gpu] for gpu in job.gpus) * TICK * 1e6
            step["gpu.energy"] = sum(watts(load.gpus[gpu]) for gpu in job.gpus) * TICK * 1e3
        for name, amount in step.items():
            account.counts[name] += amount
            job.done[name] += round(amount)
        job.done["cpu.time"] += round(busy * 1e9)
        kept = account.kept
        kept["cpu.time"] += busy * 1e9
        for name in "cpu", "io", "memory":
            kept[f"wait.{name}"] += load.waits.get(name, 0) * TICK * 1e9
        kept["memory.resident"], kept["memory.used"] = load.memory, load.memory + load.cache
        for peak, level in ("resident_peak", "resident"), ("peak", "used"):
            kept[f"memory.{peak}"] = max(kept[f"memory.{peak}"], kept[f"memory.{level}"])

    def _run_mig(self, job: Job, load: Load, is_locked: bool) -> None:
        for gpu in job.gpus:
            instance = gpu * 100 + (job.mig or 0), f"gpu{gpu}.gi{job.mig}"
            shares = profile(load, gpu) | {"gr_engine_active": load.gpus[gpu]}
            step = {"enabled": 1} | {f"time.{name}": share for name, share in shares.items()}
            for name, share in step.items():
                self.counters[f"mig.prof.{name}", instance] += (not is_locked) * share * TICK * 1e9

    def _run_gpu(self, gpu: int, load: Load, now: int, is_locked: bool) -> None:
        instance, busy = (gpu, f"gpu{gpu}"), load.gpus[gpu]
        self.gpu_load[gpu] = busy
        step = {"enabled": 1, "time.busy": busy, "prof.enabled": not is_locked}
        for name, share in profile(load, gpu).items():
            step[f"prof.time.{name}"] = (not is_locked) * share
        for name, share in step.items():
            self.counters[f"gpu.{name}", instance] += share * TICK * 1e9
        codes = [fault.xid for fault in self.faults_at("xid", now, gpu)]
        self.counters["gpu.xid.total", instance] += len(codes)
        for code in codes:
            self.counters["gpu.xid.count", (100 * code + gpu, f"gpu{gpu}.xid{code}")] += 1
        self.kept["gpu.energy", instance] += watts(busy) * TICK * 1e3
        for cause, kind in ("thermal", "hot"), ("power", "capped"):
            slowed = self.suffers(kind, now, gpu)
            self.kept[f"gpu.throttle.time.{cause}", instance] += slowed * TICK * 1e9
        self.kept["gpu.ecc.dbe.volatile.total", instance] += self.suffers("ecc", now, gpu)

    def sample(self, now: int) -> Values:
        is_locked = self.suffers("lock", now)
        values: Values = defaultdict(dict, {name: {} for name in job_metrics()})
        values["pid"][SINGULAR], values["gpu.xid.count"] = self.pid, {}
        for (name, instance), value in (self.counters | self.kept).items():
            logged = values[name]
            if not (is_locked and ".prof.time." in name):
                logged[instance] = value
        for gpu, busy in self.gpu_load.items():
            instance = gpu, f"gpu{gpu}"
            values["gpu.available"][instance] = not self.suffers("lost", now, gpu)
            values["gpu.temperature"][instance] = (
                35 + 35 * busy + 20 * self.suffers("hot", now, gpu)
            )
        for account in self.running:
            instance = account.job.instance
            for leaf, given in account.values().items():
                if not (is_locked and is_core_count(leaf)):
                    values[f"job.{leaf}"][instance] = given
        self.ended = [account for account in self.ended if now < account.job.end + KEEP_ENDED]
        for account in self.ended:
            job, final = account.job, account.values()
            final |= {"end": MIDNIGHT + job.end, "event.all.enabled": final[CORE_TIMES[-1]]}
            instance = account.run, f"{job.instance[1]}@{MIDNIGHT + job.start}"
            for leaf, given in final.items():
                if f"job.ended.{leaf}" in values:
                    values[f"job.ended.{leaf}"][instance] = given
        return values

    def samples(self, start: int, end: int) -> Iterator[tuple[int, Values]]:
        for now in range(start, end + 1, TICK):
            if now > start and now % INTERVAL == 0 and not self.suffers("logger_down", now):
                yield now, self.sample(now)
            self.tick(now)


def with_boot(node: str, _now: int, sample: Values) -> Values:
    """An `edit` for `write` that adds the ids of the boot, which release 0.2 did not have."""
    sample["boot"][SINGULAR] = f"boot of {node}"
    for prefix in "job", "job.ended":
        sample[f"{prefix}.boot"] = dict.fromkeys(sample[f"{prefix}.id"], f"boot of {node}")
    return sample


def is_core_count(leaf: str) -> bool:
    is_slots = leaf.startswith("cpu.topdown.") and leaf != "cpu.topdown.enabled"
    return is_slots or leaf in (*CORE_COUNTS, "cpu.scalar_flops")


def profile(load: Load, gpu: int) -> dict[str, float]:
    """The shares of the time that a GPU's profiling fields have."""
    tilts = {"tensor_active": 0.6, "dram_active": -0.9}
    return {
        name: load.gpus[gpu] * load.filled * share * (1 + tilts.get(name, 0) * load.intensity)
        for name, share in PROFILED.items()
    }


def watts(gpu_load: float) -> float:
    return 60 + 500 * gpu_load


def job_metrics() -> list[str]:
    return sorted(name for name in descriptors() if name.startswith("job."))


def write(
    directory: Path,
    jobs: Sequence[Job],
    faults: Sequence[Fault],
    span: tuple[int, int],
    edit: Callable[[str, int, Values], Sample] = lambda node, now, sample: sample,
) -> Path:
    """A directory for each node, with an archive for each day. Adds to each job's `done`."""
    for node in sorted({node for job in jobs for node in job.nodes}):
        days: dict[int, ArchiveWriter] = {}
        for now, sample in SimulatedAgent(node, jobs, faults).samples(*span):
            writer = days.setdefault(now // DAY, ArchiveWriter(MIDNIGHT + now))
            writer.add(MIDNIGHT + now, edit(node, now, sample))
        for day, writer in days.items():
            writer.save(directory / node / f"202603{2 + day:02}", node)
    return directory
