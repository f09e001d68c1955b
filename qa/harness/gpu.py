"""Scripts the simulated DCGM and NVML of qa/doubles/gpu.

    with World(pmcd.dir, gpus=2) as world:
        pmcd.start(world.config())
        world.set(0, utilization=80, power_watts=300)

Every change is seen by the agent's next sample. Work that varies in time is in gpu_loads, what
goes wrong in gpu_faults, what calls cost in gpu_calls, and the rarer readings in gpu_details.
"""

import fcntl
import shutil
import struct
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import gpu_build
from harness.gpu_build import DRIVERS

GPU, VGPU, SWITCH, GPU_INSTANCE, COMPUTE_INSTANCE, LINK, CPU, CORE, CONNECTX = range(1, 10)
MIB = 1 << 20
H100, A100, GEFORCE = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "NVIDIA GeForce RTX 4090"
DRIVER = DRIVERS["580"].version

# Each reading: its DCGM field and factor, its NVML key and factor, and what a GPU starts with.
READINGS: dict[str, tuple[int, float, str, float, float]] = {
    "sm_mhz": (100, 1, "clock.1", 1, 1980),
    "memory_mhz": (101, 1, "clock.2", 1, 2619),
    "throttle_reasons": (112, 1, "throttle_reasons", 1, 0),
    "memory_celsius": (140, 1, "field.DEV_MEMORY_TEMP.0", 1, 52),
    "celsius": (150, 1, "temperature.0", 1, 45),
    "power_watts": (155, 1.0, "power", 1000, 250.5),
    "energy_joules": (156, 1000, "field.DEV_TOTAL_ENERGY_CONSUMPTION.0", 1000, 9000),
    "slowdown_celsius": (158, 1, "threshold.1", 1, 89),
    "limit_watts": (164, 1.0, "enforced_limit", 1000, 700),
    "pstate": (190, 1, "pstate", 1, 0),
    "pcie_replays": (202, 1, "pcie_replays", 1, 3),
    "utilization": (203, 1, "utilization", 1, 75),
    "encoder": (206, 1, "encoder", 1, 5),
    "decoder": (207, 1, "decoder", 1, 6),
    "power_throttle_seconds": (240, 10**9, "field.DEV_PERF_POLICY_POWER.0", 10**9, 2),
    "thermal_throttle_seconds": (241, 10**9, "field.DEV_PERF_POLICY_THERMAL.0", 10**9, 0),
    "ecc_sbe": (310, 1, "field.DEV_ECC_SBE_VOL_TOTAL.0", 1, 7),
    "ecc_dbe": (311, 1, "field.DEV_ECC_DBE_VOL_TOTAL.0", 1, 0),
    "remapped_rows": (393, 1, "field.DEV_REMAPPED_UNC.0", 1, 0),
    "remap_failed": (395, 1, "field.DEV_REMAPPED_FAILURE.0", 1, 0),
    "remap_pending": (396, 1, "field.DEV_REMAPPED_PENDING.0", 1, 0),
    "recovery_action": (1523, 1, "field.DEV_GET_GPU_RECOVERY_ACTION.0", 1, 0),
    "gr_engine_active": (1001, 0.01, "gpm.GRAPHICS_UTIL", 1, 70),
    "sm_active": (1002, 0.01, "gpm.SM_UTIL", 1, 60),
    "sm_occupancy": (1003, 0.01, "gpm.SM_OCCUPANCY", 1, 30),
    "tensor_active": (1004, 0.01, "gpm.ANY_TENSOR_UTIL", 1, 25),
    "dram_active": (1005, 0.01, "gpm.DRAM_BW_UTIL", 1, 40),
    "fp64_active": (1006, 0.01, "gpm.FP64_UTIL", 1, 1),
    "fp32_active": (1007, 0.01, "gpm.FP32_UTIL", 1, 12.5),
    "fp16_active": (1008, 0.01, "gpm.FP16_UTIL", 1, 2),
    "pcie_tx_mib": (1009, MIB, "gpm.PCIE_TX_PER_SEC", 1, 100),
    "pcie_rx_mib": (1010, MIB, "gpm.PCIE_RX_PER_SEC", 1, 200),
}
MEMORY_LOAD, TOTAL_MIB, RESERVED_MIB = 20, 81920, 512
# NVML's types of value, and the fields in which an H100 gave another than unsigned long long.
DOUBLE, UNSIGNED, SIGNED = 0, 1, 5
FIELD_TYPES = {
    "DEV_MEMORY_TEMP": UNSIGNED,
    "DEV_PCIE_REPLAY_COUNTER": UNSIGNED,
    "DEV_POWER_AVERAGE": UNSIGNED,
    "DEV_POWER_INSTANT": UNSIGNED,
    "DEV_GET_GPU_RECOVERY_ACTION": UNSIGNED,
    "DEV_TEMPERATURE_SHUTDOWN_TLIMIT": SIGNED,
    "DEV_TEMPERATURE_SLOWDOWN_TLIMIT": SIGNED,
    "DEV_TEMPERATURE_MEM_MAX_TLIMIT": SIGNED,
    "DEV_TEMPERATURE_GPU_MAX_TLIMIT": SIGNED,
}
# A row of the file `counts`, which qa/doubles/gpu/world/tally.c writes.
TALLY, TALLIES = struct.Struct("Q64sQQ32Q"), 512


def now() -> int:
    """The doubles' time, in microseconds."""
    return time.monotonic_ns() // 1000


class World:
    """Simulated GPUs. `models` says which: an H100 has GPM, an A100 can pause, a GeForce neither.

    `driver` is one of DRIVERS.
    `dir` also works as LD_LIBRARY_PATH. `keys` is the raw script: call `save` after editing it.
    """

    def __init__(
        self,
        parent: Path,
        gpus: int = 2,
        major: int = 4,
        models: Sequence[str] = (A100,),
        driver: str = "580",
    ) -> None:
        self.dir = parent / "nvidia"
        self.dir.mkdir()
        self.dcgm = self.dir / f"libdcgm.so.{major}"
        self.nvml = self.dir / "libnvidia-ml.so.1"
        self.hostengine = self.dir / "nv-hostengine"
        self.socket = self.dir / "socket"
        self.engine: subprocess.Popen[str] | None = None
        shutil.copy(gpu_build.dcgm(major), self.dcgm)
        shutil.copy(gpu_build.hostengine(), self.hostengine)
        for name, size in ("calls", 0), ("counts", TALLY.size * TALLIES):
            (self.dir / name).write_bytes(bytes(size))
            (self.dir / name).chmod(0o666)
        (self.dir / "dev").mkdir()
        self.gpus = gpus
        self.keys: dict[str, object] = {"gpus": gpus}
        self.keys |= {f"nvml.type.{name}": kind for name, kind in FIELD_TYPES.items()}
        for gpu in range(gpus):
            self._add_gpu(gpu, models[gpu % len(models)])
        self.install_driver(driver)

    def __enter__(self) -> "World":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_engine()

    def config(self, engine: str = "embedded", interval: str = "50ms", extra: str = "") -> str:
        """The [gpu] section. The engine "unix" is the one that `start_engine` starts."""
        engine = f"unix:{self.socket}" if engine == "unix" else engine
        return (
            f'[gpu]\nengine = "{engine}"\ninterval = "{interval}"\nlibrary = "{self.dcgm}"\n'
            f'nvml_library = "{self.nvml}"\nhostengine = "{self.hostengine}"\n{extra}\n'
        )

    def save(self) -> None:
        draft = self.dir / "world.draft"
        draft.write_text("".join(f"{key} {value}\n" for key, value in self.keys.items()))
        draft.replace(self.dir / "world")

    def script(self, keys: dict[str, object]) -> None:
        """Sets raw keys; None removes one."""
        self.keys = {k: v for k, v in (self.keys | keys).items() if v is not None}
        self.save()

    def append(self, prefix: str, value: str) -> str:
        """Adds to the list "PREFIX.N", without saving. Gives the key."""
        key = f"{prefix}.{sum(key.startswith(f'{prefix}.') for key in self.keys)}"
        self.keys[key] = value
        return key

    def install_driver(self, driver: str) -> None:
        """Replaces the driver. The library of the last one, if still loaded, no longer starts."""
        version = DRIVERS[driver].version
        Path(shutil.copy(gpu_build.nvml(driver), self.dir / "nvml.draft")).replace(self.nvml)
        self.keys |= {"driver": version, "driver.loaded": version}
        for gpu in range(self.gpus):
            self._field(GPU, gpu, 1, version)
        self.save()

    def set(self, gpu: int, **readings: float) -> None:
        """Sets some of READINGS, or `used_mib`."""
        self._set(GPU, gpu, gpu, readings)
        self.save()

    def grow(self, gpu: int, **rates: float) -> None:
        """Makes counters among READINGS rise from their first value, by so much a second."""
        for name, rate in rates.items():
            self.formula(gpu, name, f"{{}}+{{}}@{now()}", READINGS[name][4], rate)

    def formula(self, gpu: int, name: str, template: str, *amounts: float) -> None:
        """Gives one of READINGS a value of the kind that world.h describes, in each one's unit."""
        field, factor, key, nvml_factor, _ = READINGS[name]
        for place, by in (f"dcgm.1.{gpu}.{field}", factor), (f"nvml.{gpu}.{key}", nvml_factor):
            self.keys[place] = template.format(*(amount * by for amount in amounts))
        self.save()

    def field(self, entity: int, field: int, value: object, group: int = GPU) -> None:
        """Sets one field in DCGM's own unit; see dcgm/double.h for the special values."""
        self._field(group, entity, field, value)
        self.save()

    def processes(self, gpu: int, *processes: tuple[int, int, int], mig: int = -1) -> None:
        """Replaces a GPU's processes. Each is pid, bytes of memory and SM load in percent."""
        self._remove(f"nvml.{gpu}.process.")
        for n, (pid, memory, load) in enumerate(processes):
            self.keys[f"nvml.{gpu}.process.{n}"] = f"{pid} {memory} {mig} {load} {load // 2} 0 0"
        self.save()

    def xid(self, gpu: int, *codes: int) -> None:
        """XIDs that each engine reports once, and at once. See also gpu_faults.fatal_xid."""
        for code in codes:
            self.append("xid", f"{gpu} {code} {time.time_ns() // 1000}")
        self.save()

    def mig(self, gpu: int, instances: dict[int, tuple[str, float]]) -> None:
        """Sets a GPU's MIG instances: for each GPU instance id, a profile and SM activity in %."""
        for position in range(7):
            self._remove(f"nvml.{100 * (gpu + 1) + position}.")
        self._remove(f"dcgm.1.{gpu}.203", f"nvml.{gpu}.utilization")
        self.keys[f"dcgm.mig.{gpu}"] = " ".join(map(str, instances))
        self.keys |= {f"nvml.{gpu}.mig_mode": "1 1", f"nvml.{gpu}.mig_capacity": 7}
        # NVML says that the links of a GPU with MIG are down, and DCGM that they are disabled.
        if links := str(self.keys.get(f"dcgm.links.1.{gpu}", "")).split():
            self.keys[f"dcgm.links.1.{gpu}"] = " ".join("1" for _ in links)
            self.keys |= {f"nvml.{gpu}.link_state.{link}": 0 for link in range(len(links))}
        for position, (nvml_id, (profile, load)) in enumerate(instances.items()):
            device, entity = 100 * (gpu + 1) + position, 7 * gpu + position
            model = self.keys[f"nvml.{gpu}.name"]
            about = {"name": f"{model} MIG {profile}", "uuid": f"MIG-{gpu}-{nvml_id}"}
            about |= {"gpu_instance": str(nvml_id), "compute_instance": "0", "gpm": "1"}
            self.keys |= {f"nvml.{device}.{key}": value for key, value in about.items()}
            for group in GPU_INSTANCE, COMPUTE_INSTANCE:
                self._field(group, entity, 50, profile)
                self._set(group, entity, device, {"sm_active": load, "used_mib": 100 * nvml_id})
        self.save()

    def links(self, *states: bool) -> None:
        """Gives every GPU these NVLinks, up or down, to a switch."""
        self.keys["links"] = sum(states)
        for gpu in range(self.gpus):
            self.keys[f"dcgm.links.1.{gpu}"] = " ".join("3" if up else "2" for up in states)
            for link, up in enumerate(states):
                self.keys[f"nvml.{gpu}.link_state.{link}"] = int(up)
                self.keys[f"nvml.{gpu}.link_remote_kind.{link}"] = 2
        self.save()

    def lose(self, gpu: int, lost: bool = True) -> None:
        self.script({f"nvml.{gpu}.lost": 1 if lost else None})

    def freeze(self, timeout: float = 60) -> None:
        """Makes each DCGM call block, and time out after so many seconds."""
        self.script({"dcgm.frozen": int(timeout * 1000)})

    def thaw(self) -> None:
        self.script({"dcgm.frozen": None})

    def start_engine(self, port: int | None = None, **options: Any) -> int:
        """Starts an engine on `socket`, or on a loopback port (0 picks one). Gives the port."""
        place = ["-d", str(self.socket)] if port is None else ["-p", str(port)]
        command = [str(self.hostengine), *place]
        self.engine = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
        assert self.engine.stdout
        with self.engine.stdout as output:
            return int(output.readline())

    def stop_engine(self) -> None:
        if self.engine:
            self.engine.kill()
            self.engine.wait()
            self.engine = None
            (self.dir / "paused").unlink(missing_ok=True)

    def calls(self) -> list[str]:
        return (self.dir / "calls").read_text().splitlines()

    def is_held_open(self, gpu: int) -> bool:
        """Whether any library or engine has the GPU's device file open."""
        with (self.dir / f"dev/nvidia{gpu}").open() as device:
            query = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
            answer = fcntl.fcntl(device, fcntl.F_OFD_GETLK, query)
        return bool(struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK)

    def is_paused(self) -> bool:
        return (self.dir / "paused").exists()

    def holding(self) -> tuple[int, int]:
        """How many groups of either kind the agent has in the engine, and profiling watches."""
        lines = ["holding 0 0", *(call for call in self.calls() if call.startswith("holding"))]
        _, groups, profiling = lines[-1].split()
        return int(groups), int(profiling)

    def _add_gpu(self, gpu: int, model: str) -> None:
        uuid, bus_id = f"GPU-{gpu:08x}-0000-4000-8000-000000000000", f"00000000:{24 + gpu:02X}:00.0"
        # As on many real nodes, the minor numbers are not in the order of the indexes.
        about = (
            (50, "name", model),
            (53, "serial", f"165{gpu:04}"),
            (54, "uuid", uuid),
            (55, "minor", self.gpus - 1 - gpu),
            (57, "bus_id", bus_id),
        )
        for field, key, value in about:
            self._field(GPU, gpu, field, value)
            self.keys[f"nvml.{gpu}.{key}"] = value
        (self.dir / f"dev/nvidia{gpu}").touch()
        self.keys[f"window.{gpu}"] = 37_000 * gpu
        self.keys[f"clock.{gpu}"] = time.time_ns() // 1000 - now()
        self._field(GPU, gpu, 204, MEMORY_LOAD)
        self.keys[f"nvml.{gpu}.cpus"] = 0xFF << 8 * (gpu // 2 % 4)
        if model != GEFORCE:
            fields = [*range(1001, 1035), *range(1040, 1076)]
            self.keys[f"dcgm.profiling.{gpu}"] = " ".join(map(str, fields))
        if model == H100:
            self.keys[f"nvml.{gpu}.gpm"] = 1
        first = {name: reading[4] for name, reading in READINGS.items()}
        self._set(GPU, gpu, gpu, first | {"used_mib": 1024 * (gpu + 1)})

    def _set(self, group: int, entity: int, device: int, readings: dict[str, float]) -> None:
        for name, value in readings.items():
            if name == "used_mib":
                sizes = TOTAL_MIB, TOTAL_MIB - RESERVED_MIB - int(value), int(value), RESERVED_MIB
                for field, size in enumerate(sizes, 250):
                    self._field(group, entity, field, size)
                in_bytes = (int(size) * MIB for size in (TOTAL_MIB, RESERVED_MIB, value))
                self.keys[f"nvml.{device}.memory"] = " ".join(map(str, in_bytes))
                continue
            field, factor, key, nvml_factor, _ = READINGS[name]
            scaled = value * factor
            self._field(group, entity, field, scaled if isinstance(factor, float) else int(scaled))
            if name == "utilization":
                has_history = f"steady.{device}.0" in self.keys
                self.append(f"steady.{device}", f"{now() if has_history else 0} {value}")
            second = f" {MEMORY_LOAD}" if name == "utilization" else ""
            self.keys[f"nvml.{device}.{key}"] = f"{value * nvml_factor}{second}"

    def _field(self, group: int, entity: int, field: int, value: object) -> None:
        self.keys[f"dcgm.{group}.{entity}.{field}"] = value
        kind = "d" if isinstance(value, float) else "s" if isinstance(value, str) else "i"
        self.keys.setdefault(f"dcgm.type.{field}", kind)

    def _remove(self, *prefixes: str) -> None:
        self.keys = {key: value for key, value in self.keys.items() if not key.startswith(prefixes)}
