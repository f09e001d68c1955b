"""Builds the doubles of qa/doubles/gpu against NVIDIA's headers.

NVML's header comes from NVIDIA's package on PyPI. DCGM's are used if HWPERF_DCGM_HEADERS names the
directory `dcgmlib` of its source, at 4.6.
"""

import fcntl
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import REPO, run
from harness.downloads import cached, download

SOURCES = REPO / "qa/doubles/gpu"
LIBRARY = ("-shared", "-fPIC", "-Wl,-z,defs")


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: int
    package: str


DRIVERS = {
    # No header is as old as this driver, so the double leaves out the calls that came later.
    "470": Driver("470.256.02", 11040, "nvidia-nvml-dev-cu11==11.8.86"),
    "535.54": Driver("535.54.03", 12020, "nvidia-nvml-dev-cu12==12.2.81"),
    "535": Driver("535.183.01", 12020, "nvidia-nvml-dev-cu12==12.2.140"),
    "570": Driver("570.86.15", 12080, "nvidia-nvml-dev-cu12==12.8.90"),
    "575": Driver("575.57.08", 12090, "nvidia-nvml-dev-cu12==12.9.79"),
    "580.65": Driver("580.65.06", 13000, "nvidia-nvml-dev==13.0.39"),
    "580": Driver("580.178.04", 13000, "nvidia-nvml-dev==13.0.87"),
    # The newest header. The driver's number is made up.
    "newest": Driver("610.10.01", 13030, "nvidia-nvml-dev==13.3.29"),
}


def nvml_header(driver: str) -> Path:
    package = DRIVERS[driver].package

    def install(directory: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"]
        download([*pip, "--target", directory, package])

    return next(cached(package.replace("==", "-"), install).rglob("nvml.h"))


def nvml(driver: str) -> Path:
    def flags(scratch: Path) -> list[str]:
        about, header = DRIVERS[driver], nvml_header(driver)
        text = header.read_text()
        fields = re.findall(r"^#define NVML_FI_(?!MAX\b)(\w+)\s+\d", text, re.MULTILINE)
        metrics = re.findall(r"^\s*NVML_GPM_METRIC_(?!MAX\b)(\w+)\s*=", text, re.MULTILINE)
        names = [f"FIELD({name})\n" for name in fields] + [f"METRIC({name})\n" for name in metrics]
        (scratch / "names.h").write_text("".join(names))
        branch, update, _ = map(int, about.version.split("."))
        return [
            *LIBRARY,
            f"-isystem{header.parent}",
            f"-I{scratch}",
            f"-DRELEASE={1000 * branch + update}",
            f'-DVERSION="{about.version}"',
            f"-DCUDA={about.cuda}",
            # So that the double can export no function that the header lacks.
            "-Wmissing-prototypes",
            "-Wno-deprecated-declarations",
        ]

    return _build(f"libnvidia-ml.so.{DRIVERS[driver].version}", "nvml/*.c", flags)


def dcgm(major: int) -> Path:
    name, flags = f"libdcgm.so.{major}", [*LIBRARY, f"-DMAJOR={major}"]
    if headers := os.environ.get("HWPERF_DCGM_HEADERS"):
        name, flags = f"{name}.checked", [*flags, "-DREAL_HEADERS", f"-isystem{headers}"]
    return _build(name, "dcgm/*.c", lambda _: flags)


def hostengine() -> Path:
    return _build("nv-hostengine", "hostengine.c", lambda _: [])


def _build(name: str, pattern: str, flags: Callable[[Path], Sequence[str]]) -> Path:
    """Compiles unless that is already done. `flags` is given a directory for files of its own."""
    output = REPO / "target/qa/gpu" / name
    newest = max(file.stat().st_mtime for file in [Path(__file__), *SOURCES.rglob("*.[ch]")])
    output.parent.mkdir(parents=True, exist_ok=True)
    # Parallel tests ask for the same file at once, and one of them compiles it.
    with open(f"{output}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if output.exists() and output.stat().st_mtime >= newest:
            return output
        files = [*SOURCES.glob(pattern), *SOURCES.glob("world/*.c")]
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            draft = Path(scratch, name)
            options = ["-O1", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", *flags(draft.parent)]
            run("cc", *options, "-o", draft, *files, "-ldl", "-lm", "-pthread")
            draft.replace(output)
    return output
