"""Two booted Debian nodes with systemd, PCP and Slurm on cgroup v2. qa/node is the front end.

They are emulated, without KVM, and their only network is a cable to each other. node1 has
slurmctld. The users are ada and bob, and SHARE is /share on both.
What they write is lost at a stop.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from harness import BIN, REPO, run
from harness.downloads import ARCHITECTURE, Unavailable, cached, debian_system, need

PACKAGES = """
    dbus iproute2 kmod libpam-systemd linux-image-amd64 munge pcp procps slurm-client slurmctld
    slurmd systemd-sysv udev xz-utils zstd
"""
GUEST = REPO / "qa/guest/node"
DIR = REPO / "target/node"
SHARE = DIR / "share"
QEMU = "qemu-system-x86_64"
# This is for a node that hangs. On a busy host, a boot or pmlogger's start takes minutes.
TIME_LIMIT = 1200

T = TypeVar("T")


def image() -> Path:
    """A directory with the nodes' `disk`, `kernel` and `initrd`."""

    def make(directory: Path) -> None:
        root = directory / "root"
        directory.mkdir()
        run("cp", "-a", system, root, timeout=TIME_LIMIT)
        files = shutil.copytree(GUEST, root / "root/node")
        for source in files.glob("*.c"):
            run("cc", "-O1", "-Wall", "-Werror", "-static", "-o", source.with_suffix(""), source)
        run("chroot", root, "/root/node/prepare-root", timeout=TIME_LIMIT)
        for name, pattern in ("kernel", "vmlinuz-*"), ("initrd", "initrd.img-*"):
            shutil.copy(next(root.glob(f"boot/{pattern}")), directory / name)
        run("mke2fs", "-q", "-t", "ext4", "-d", root, directory / "disk", "3G", timeout=TIME_LIMIT)
        shutil.rmtree(root)

    if os.geteuid() != 0 or ARCHITECTURE != "amd64":
        raise Unavailable("the nodes' disk can be made only by root on x86-64")
    system = debian_system("trixie", PACKAGES.split())
    inputs = b"".join(file.read_bytes() for file in sorted(GUEST.iterdir()))
    return cached(f"{system.name}-node-{hashlib.sha256(inputs).hexdigest()[:8]}", make)


@dataclass(frozen=True)
class Node:
    number: int

    @property
    def name(self) -> str:
        return f"node{self.number}"

    def file(self, suffix: str) -> Path:
        return DIR / f"{self.name}.{suffix}"

    def pid(self) -> int | None:
        """That of the node's QEMU, if it runs."""
        try:
            pid = int(self.file("pid").read_text())
            is_ours = Path(f"/proc/{pid}/fd/1").samefile(self.file("log"))
            return pid if is_ours else None
        except (OSError, ValueError):
            return None

    def wait_for(self, condition: Callable[[], T | None], what: str, pause: float = 0.2) -> T:
        deadline = time.monotonic() + TIME_LIMIT
        while not (result := condition()):
            if b"Kernel panic" in self.file("log").read_bytes():
                raise RuntimeError(f"{self.name}: its kernel panicked; see {self.file('log')}")
            if not self.pid() or time.monotonic() > deadline:
                raise TimeoutError(f"{self.name}: waited for {what}; see {self.file('log')}")
            time.sleep(pause)
        return result

    def power_on(self, files: Path) -> None:
        for end in "in", "out":
            os.mkfifo(self.file(end))
        kernel_options = "root=/dev/vda rw console=ttyS0 quiet mitigations=off tsc=reliable "
        kernel_options += "net.ifnames=0 systemd.default_device_timeout_sec=600 cryptomgr.notests"
        # The cable's path is relative, since that of a socket must be short.
        cable = f"stream,id=cable,server={'on' if self.number == 1 else 'off'},addr.type=unix"
        command = [
            *(need(QEMU), "-accel", "tcg", "-cpu", "Nehalem", "-smp", "4", "-m", "2G"),
            *("-nodefaults", "-display", "none", "-device", "virtio-rng-pci"),
            *("-kernel", f"{files}/kernel", "-initrd", f"{files}/initrd"),
            *("-append", f"{kernel_options} systemd.hostname={self.name}"),
            *("-drive", f"file={files}/disk,format=raw,if=virtio,snapshot=on"),
            *("-virtfs", f"local,path={SHARE},mount_tag=share,security_model=mapped-xattr"),
            *("-netdev", f"{cable},addr.path=cable"),
            *("-device", f"virtio-net-pci,netdev=cable,romfile=,mac=52:54:00:00:00:0{self.number}"),
            *("-serial", "stdio", "-serial", f"pipe:{self.name}"),
        ]
        with self.file("log").open("w") as log:
            qemu = subprocess.Popen(
                command,
                cwd=DIR,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.file("pid").write_text(str(qemu.pid))
        self.wait_for((DIR / "cable").exists, "the cable")

    def wait_for_boot(self) -> None:
        self.wait_for((SHARE / f"{self.name}.ready").exists, "its boot")
        self.run("systemctl is-system-running --wait || systemctl --failed")

    def reboot(self, before: str = "") -> None:
        """Runs a script, and then reboots at once."""
        (SHARE / f"{self.name}.ready").unlink()
        self._send(f"{before}\nsystemctl reboot")
        self.wait_for_boot()

    def power_off(self) -> None:
        if pid := self.pid():
            os.kill(pid, signal.SIGKILL)

    def _send(self, script: str) -> Path:
        assert self.pid(), f"{self.name} is not running; see qa/node --help"
        descriptor, name = tempfile.mkstemp(prefix="script-", dir=SHARE)
        with open(descriptor, "w") as file:
            file.write(script)
        self.file("in").write_text(f"{Path(name).name}\n")
        return Path(name)

    def call(self, script: str) -> tuple[int, str]:
        """Runs a script as root under `bash -eu`. Gives its status, and both its outputs as one."""
        file = self._send(script)
        status, output = file.with_suffix(".status"), file.with_suffix(".out")
        outcome = (
            int(self.wait_for(lambda: status.exists() and status.read_text(), f"`{script}`")),
            output.read_text(errors="replace"),
        )
        for used in file, status, output:
            used.unlink()
        return outcome

    def run(self, script: str) -> str:
        status, output = self.call(script)
        assert status == 0, f"{self.name}: `{script}` gave {status}:\n{output}"
        return output


NODES = NODE1, NODE2 = Node(1), Node(2)


def on_both(work: Callable[[Node], T]) -> list[T]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(work, NODES))


def are_running() -> bool:
    return all(node.pid() for node in NODES)


def stop() -> None:
    on_both(Node.power_off)


def start() -> None:
    files = image()
    stop()
    shutil.rmtree(DIR, ignore_errors=True)
    SHARE.mkdir(parents=True)
    SHARE.chmod(0o777)
    for node in NODES:
        node.power_on(files)
    on_both(Node.wait_for_boot)


def install() -> None:
    """Packs this build as a .deb, and installs that on both nodes or upgrades them to it."""
    run(REPO / "packaging/build", "--from", BIN, "--out", DIR, "deb", timeout=TIME_LIMIT)
    # The host unpacks it, since xz is slow under emulation.
    package = next(DIR.glob("hwperf_*.deb"))
    with tempfile.TemporaryDirectory() as directory:
        run("dpkg-deb", "--raw-extract", package, f"{directory}/files")
        run("dpkg-deb", "-Znone", "--build", f"{directory}/files", SHARE / "hwperf.deb")
    package.unlink()
    on_both(lambda node: node.run("dpkg -i /share/hwperf.deb; systemctl enable --now pmlogger"))


def main(command: str, *arguments: str) -> int:
    if command == "run":
        status, output = Node(int(arguments[0])).call(" ".join(arguments[1:]) or sys.stdin.read())
        print(output, end="")
        return status
    if command == "running":
        return 0 if are_running() else 1
    try:
        {"start": start, "install": install, "stop": stop}[command]()
    except Unavailable as error:
        print(error, file=sys.stderr)
        return os.EX_UNAVAILABLE
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
