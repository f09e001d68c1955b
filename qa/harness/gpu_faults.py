"""What goes wrong with simulated GPUs, or only looks so."""

import os
import struct
import threading
import time
from pathlib import Path

from harness import REPO, compile_c, gpu_calls
from harness.gpu import World, now

NO_PERMISSION, RESET_REQUIRED, DEPRECATED, UNKNOWN = 4, 16, 26, 999


def fatal_xid(
    world: World, gpu: int, code: int, channels: int = 3, names_code: bool = True
) -> None:
    """One XID 79, 119 or 120, on each of the routes that the driver gives it.

    Each is a line of the kernel log, which is `world.dir / "kmsg"` and which DCGM reads. 79 and 120
    raise NVML's XID event for each channel, of which DCGM takes one a second. 79 and 119 raise its
    event for an unavailable GPU, from driver 570 on; whether that names the code is not known.
    After 119, or 120 for DCGM 3, an engine blanks every GPU, and so does each new one until
    `clear_kernel_log`. The GPU itself is as before: `world.lose` it if it should be lost.
    """
    at = now()
    reports = [("k", code, at)]
    if code in (79, 119):
        reports.append(("u", code if names_code else 0, at))
    if code in (79, 120):
        reports += [("e", code, at)] * channels
        reports += [("d", code, at + 1000 + 1_000_000 * n) for n in range(channels)]
    _report(world, gpu, reports)
    log_xid(world, gpu, code)


def log_xid(world: World, gpu: int, code: int, instance: str = "") -> None:
    """A line of the kernel log, which by itself raises no event. MIG adds an `instance`."""
    place = f"{str(world.keys[f'nvml.{gpu}.bus_id'])[4:-2].lower()} {instance}".strip()
    with (world.dir / "kmsg").open("a") as log:
        log.write(f"4,{log.tell()},{now()},-;NVRM: Xid (PCI:{place}): {code}, pid=0\n")


def channel_xid(world: World, gpu: int, code: int, channels: int = 1) -> None:
    """An XID of a program's channels: a line, and then an event for each channel."""
    log_xid(world, gpu, code)
    at = now()
    _report(world, gpu, [(route, code, at) for route in "ed"] * channels)


def ask_for_reset(world: World, gpu: int) -> None:
    """The driver's request: a recovery action, an event that carries it, and XID 154 in the log."""
    world.set(gpu, recovery_action=1)
    _report(world, gpu, [("r", 1, now())])
    log_xid(world, gpu, 154)


def break_firmware(world: World, gpu: int, error: int | None = RESET_REQUIRED) -> None:
    """Makes a GPU give this error for all but its identity, or for None work again."""
    world.script({f"broken.{gpu}": error})


def _report(world: World, gpu: int, reports: list[tuple[str, int, int]]) -> None:
    for route, data, when in reports:
        world.append("xid", f"{gpu} {data} 0 {route} {when}")
    world.save()


def sysroot_with_kernel_log(world: World) -> Path:
    """A root in which the agent finds the log that `fatal_xid` writes to."""
    root = world.dir / "root"
    (root / "dev").mkdir(parents=True)
    (world.dir / "kmsg").touch()
    os.link(world.dir / "kmsg", root / "dev/kmsg")
    return root


class SteppedClock:
    """The wall clock of the agent that is started with `launcher`, and of no other process."""

    def __init__(self, directory: Path) -> None:
        self.file = directory / "clock-step"
        self.file.write_bytes(bytes(8))
        source = REPO / "qa/doubles/gpu/clock_step.c"
        double = compile_c(source, "-shared", "-fPIC", name="clock_step.so")
        self.launcher = f"/usr/bin/env LD_PRELOAD={double} HWPERF_CLOCK_STEP={self.file}"

    def step(self, seconds: int) -> None:
        with self.file.open("r+b") as file:
            file.write(struct.pack("q", seconds))


def clear_kernel_log(world: World) -> None:
    (world.dir / "kmsg").write_text("")
    world.script({"kmsg.cleared": now()})


def deny(world: World, gpu: int, denied: bool = True) -> None:
    """Shuts a GPU out, as a device cgroup does. It is still counted."""
    world.script({f"denied.{gpu}": 1 if denied else None})


def disable(world: World, disabled: bool = True) -> None:
    """Pauses all of DCGM's telemetry, as a diagnostic does."""
    world.script({"dcgm.disabled": 1 if disabled else None})


def detach(world: World, detached: bool = True) -> None:
    """Makes the engine let go of the driver, as for an upgrade."""
    world.script({"dcgm.detached": 1 if detached else None})


def fail(world: World, symbol: str, code: int | None, gpu: int | None = None) -> None:
    """Makes a function give an error, or for None work again. NVML's may be for one GPU."""
    world.script({f"fail.{symbol}" + ("" if gpu is None else f".{gpu}"): code})


def withdraw_deprecated_calls(world: World) -> None:
    """Does what NVIDIA has announced for CUDA 14."""
    for name in "Temperature", "CurrentClocksThrottleReasons", "ApplicationsClock":
        fail(world, f"nvmlDeviceGet{name}", DEPRECATED)


def later_dcgm(world: World) -> None:
    """A DCGM 4.7 whose links, topology and health are twice as large, whatever is asked for."""
    world.script({"dcgm.version": "4.7.0"})


class Laptop:
    """A GPU that suspends after so many seconds without a call, and that any call wakes.

    Its power state is under `sysroot`, where the agent would find it. It starts suspended.
    """

    def __init__(self, world: World, gpu: int, sysroot: Path, suspends_after: float = 10) -> None:
        self.world, self.gpu, self.suspends_after = world, gpu, suspends_after
        self.wakes, self.is_in_use = 0, False
        address = str(world.keys[f"nvml.{gpu}.bus_id"])[4:].lower()
        self.device = sysroot / "sys/bus/pci/devices" / address
        (self.device / "power").mkdir(parents=True)
        (sysroot / "proc/driver/nvidia/gpus" / address).mkdir(parents=True)
        about = {"vendor": "0x10de", "class": "0x030000", "power/control": "auto"}
        for name, text in about.items():
            self._write(name, text)
        self._show(False, 0)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow, args=[self._calls()])
        self._thread.start()

    def __enter__(self) -> "Laptop":
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def is_suspended(self) -> bool:
        return (self.device / "power/runtime_status").read_text() == "suspended\n"

    def _calls(self) -> int:
        return gpu_calls.counts(self.world, self.gpu).total()

    def _follow(self, calls: int) -> None:
        awake_until, active_seconds, was_awake, last = 0.0, 0.0, False, time.monotonic()
        while not self._done.wait(0.05):
            before, calls, moment = calls, self._calls(), time.monotonic()
            if calls != before or self.is_in_use:
                awake_until = moment + self.suspends_after
            is_awake = moment < awake_until
            self.wakes += is_awake and not was_awake and not self.is_in_use
            active_seconds += is_awake * (moment - last)
            self._show(is_awake, active_seconds)
            was_awake, last = is_awake, moment

    def _show(self, is_awake: bool, active_seconds: float) -> None:
        self._write("power/runtime_active_time", str(round(1000 * active_seconds)))
        self._write("power/runtime_status", "active" if is_awake else "suspended")

    def _write(self, name: str, text: str) -> None:
        draft = self.device / "draft"
        draft.write_text(f"{text}\n")
        draft.replace(self.device / name)
