"""What the tests download, kept outside the checkout and shared between runs."""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hwperf"


class Unavailable(Exception):
    """A tool or package that cannot be had on this machine."""


ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
# A Debian system that runs PCP and these tests.
PCP_PACKAGES = """
    base-files base-passwd bash coreutils dash diffutils findutils gawk gcc grep hostname libc-bin
    libc6-dev linux-perf make mount pcp procps python3-pytest python3-pytest-xdist sed strace
    util-linux
"""


def need(program: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise Unavailable(f"{program} is not installed")
    return path


def download(command: Sequence[str | Path]) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode != 0:
        raise Unavailable(f"{command[0]} failed: {done.stderr[-2000:]}")


def cached(name: str, make: Callable[[Path], None]) -> Path:
    """CACHE/name, which `make` creates the first time. An interrupted attempt is made again."""
    CACHE.mkdir(parents=True, exist_ok=True)
    path, complete = CACHE / name, CACHE / f"{name}.complete"
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (complete.exists() and path.exists()):
            complete.unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)
            make(path)
            complete.touch()
    return path


def debian_package(name: str) -> Path:
    """One package of this machine's distribution, unpacked."""

    def unpack(tree: Path) -> None:
        tree.mkdir()
        download(["env", f"--chdir={tree}", need("apt-get"), "download", name])
        download(["dpkg-deb", "--extract", next(tree.glob("*.deb")), tree])

    return cached(name, unpack)


def _mmdebstrap(suite: str, packages: Sequence[str], tree: Path) -> list[str | Path]:
    # An old release's index has expired, and its signature is still checked.
    expired = '--aptopt=Acquire::Check-Valid-Until "false"'
    return [need("mmdebstrap"), f"--include={','.join(packages)}", expired, suite, tree]


def _digest(packages: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(packages).encode()).hexdigest()[:8]


def debian_system(suite: str, packages: Sequence[str]) -> Path:
    """A root file system in which dpkg has installed the packages. It takes root."""

    def install(tree: Path) -> None:
        # PCP's scripts signal processes by name, so they must not see this machine's.
        alone = ["unshare", "--pid", "--fork", "--mount-proc"]
        download([*alone, *_mmdebstrap(suite, packages, tree), "--variant=apt", "--mode=root"])

    return cached(f"{suite}-system-{_digest(packages)}", install)


def debian_tree(suite: str, architecture: str, packages: Sequence[str]) -> Path:
    """The packages and all they depend on, unpacked. None of their scripts is run."""

    def unpack(tree: Path) -> None:
        mode = "root" if os.geteuid() == 0 else "chrootless"
        options = "--variant=extract", f"--mode={mode}", f"--architectures={architecture}"
        download([*_mmdebstrap(suite, packages, tree), *options])
        for unused in ("lib/modules", "usr/share/doc", "usr/share/locale", "usr/share/man"):
            shutil.rmtree(tree / unused, ignore_errors=True)
        # A linker that is given the tree as its sysroot would follow these out of it.
        for link in (tree / "usr/lib").glob("*-linux-gnu/*.so"):
            if link.is_symlink() and (target := link.readlink()).is_absolute():
                link.unlink()
                link.symlink_to(os.path.relpath(tree / target.relative_to("/"), link.parent))
        if not (tree / "usr/bin/awk").is_symlink():
            (tree / "usr/bin/awk").symlink_to("gawk")

    return cached(f"{suite}-{architecture}-{_digest(packages)}", unpack)
