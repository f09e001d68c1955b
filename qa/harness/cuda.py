"""CUDA programs on a machine with no GPU: NVIDIA's headers, the doubles, and what is served."""

import functools
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import BIN, REPO, TOOL, compile_c, wait_for
from harness.downloads import cached, download
from harness.pmcd import Pmcd

DOUBLES = REPO / "qa/doubles/cuda"
LIBRARY = BIN / "libhwperf_cuda.so"
RECORDING = REPO / "qa/data/cuda/h100.tsv"
# Before CUDA 13 the crt headers come only with the compiler, so those of 13 serve.
CRT = "nvidia-cuda-crt==13.0.88"
PACKAGES = {
    "11.8": ["nvidia-cuda-cupti-cu11==11.8.87", "nvidia-cuda-runtime-cu11==11.8.89", CRT],
    "12.9": ["nvidia-cuda-cupti-cu12==12.9.79", "nvidia-cuda-runtime-cu12==12.9.79", CRT],
    "13.0": ["nvidia-cuda-cupti==13.0.85", "nvidia-cuda-runtime==13.0.96", CRT],
    "13.5": ["nvidia-cuda-cupti==13.5.76", "nvidia-cuda-runtime==13.5.37", CRT],
}
RECORDED_RELEASE = "13.0"
# The library's name for each kind of record, and the stem of NVIDIA's types for it.
RECORD_TYPES = {
    "KERNEL": "Kernel",
    "GRAPH": "GraphTrace",
    "COPY": "Memcpy",
    "PEER_COPY": "MemcpyPtoP",
    "MEMSET": "Memset",
}
WITHOUT_COUNTERS = '[perf]\npresets = []\n[gpu]\nengine = "off"\n'
# It ends in the section [cuda], so further keys of that may follow.
NO_OTHER_SOURCES = WITHOUT_COUNTERS + "[cuda]\nenabled = true\n"


def toolkit(release: str) -> Path:
    """NVIDIA's headers under `include`, and the real libcupti under `lib`."""

    def install(directory: Path) -> None:
        wheels = directory / "wheels"
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary", ":all:"]
        download([*pip, "--target", wheels, *PACKAGES[release]])
        for headers in wheels.glob("nvidia/*/include"):
            shutil.copytree(headers, directory / "include", dirs_exist_ok=True)
        (directory / "lib").mkdir()
        for library in wheels.glob("nvidia/*/lib/libcupti.so.*"):
            library.rename(directory / "lib" / library.name)
        shutil.rmtree(wheels)

    return cached(f"cuda-{release}", install)


def include_flags(release: str) -> list[str]:
    return ["-isystem", str(toolkit(release) / "include")]


def record_types(release: str, stem: str) -> dict[int, str]:
    """Every version of a record that a release's headers define."""
    headers = (toolkit(release) / "include").glob("cupti_activity*.h")
    text = "".join(header.read_text() for header in headers)
    found = re.findall(rf"^}} (CUpti_Activity{stem}(\d*));", text, re.MULTILINE)
    return {int(version or 1): name for name, version in found}


def real_cupti(release: str) -> Path:
    return next((toolkit(release) / "lib").iterdir())


def cupti_flags(release: str) -> list[str]:
    """What the double is compiled with: the release's soname, and its newest records."""
    newest = {name: max(record_types(release, stem).items()) for name, stem in RECORD_TYPES.items()}
    flags = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{real_cupti(release).name}"]
    return flags + [f"-D{name}={record}" for name, (_, record) in newest.items()]


@functools.cache
def cupti_double(release: str = RECORDED_RELEASE) -> Path:
    name = f"cupti-{release}/{real_cupti(release).name}"
    return compile_c(DOUBLES / "cupti.c", *cupti_flags(release), *include_flags(release), name=name)


@functools.cache
def driver_double() -> Path:
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *include_flags(RECORDED_RELEASE)]
    return compile_c(DOUBLES / "driver.c", *flags, "-ldl", name="cuda-driver/libcuda.so.1")


class Program:
    """A running `qa/doubles/cuda/program.py`."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process, self.pid = process, process.pid

    def do(self, code: str) -> Any:
        """Runs Python in the program, and gives what that leaves in `result`."""
        assert self.process.stdin and self.process.stdout and self.process.stderr
        print(json.dumps(code), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"the program ended: {self.process.stderr.read()}"
        return json.loads(answer)

    def finish(self) -> str:
        """Lets it exit, which must go well, and gives its standard error."""
        _, errors = self.process.communicate(timeout=60)
        assert self.process.returncode == 0, errors
        return errors


@contextmanager
def program(
    pmcd: Pmcd,
    launcher: Sequence[object] = (TOOL, "trace", "--"),
    env: Mapping[str, object] | None = None,
    release: str = RECORDED_RELEASE,
    uid: int | None = None,
    python: object = "/usr/bin/python3",
) -> Iterator[Program]:
    """Starts the program, and waits until it has initialised CUDA."""
    files = [DOUBLES / "program.py", cupti_double(release), driver_double(), LIBRARY]
    if uid is not None:
        files = [public_copy(pmcd, file) for file in [*files, TOOL]][:-1]
        launcher = [public_copy(pmcd, TOOL) if word == TOOL else word for word in launcher]
    script, cupti, driver, library = files
    variables = {**pmcd.env, "LD_LIBRARY_PATH": driver.parent, "HWPERF_CUPTI": cupti, **(env or {})}
    with subprocess.Popen(
        [str(word) for word in (*launcher, python, "-S", script, cupti, library)],
        env={name: str(value) for name, value in variables.items()},
        cwd="/",
        user=uid,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            started = Program(process)
            started.do("")
            yield started
        finally:
            process.kill()


def public_copy(pmcd: Pmcd, file: Path) -> Path:
    """One that any user can read, wherever the checkout is."""
    copy = pmcd.dir / file.name
    if not copy.exists():
        shutil.copy(file, copy)
    return copy


@dataclass
class RecordedRun:
    """One run of the recording."""

    names: dict[int, str]
    true_seconds: dict[str, float]
    # The fields of each line that is not a comment.
    lines: list[list[str]]

    @staticmethod
    def load(title: str) -> "RecordedRun":
        text = RECORDING.read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
        truths = re.findall(r"# (\w+) tid (\d+) kernel_seconds (\S+)", text)
        return RecordedRun(
            {int(tid): name for name, tid, _ in truths},
            {name: float(seconds) for name, _, seconds in truths},
            [line.split("\t") for line in text.splitlines() if not line.startswith("#")],
        )

    def replay(self, into: Program) -> list[int]:
        """Makes each call on a thread of the recorded name. Gives the records' offsets."""
        code = [f"on({tid}, rename, {name.encode()!r})" for tid, name in self.names.items()]
        code += ["result = []", "variable(cupti, 'double_holds_buffers').value = 1"]
        for buffer, _, kind, correlation, start, end, _, tid, callback in self.lines:
            if kind == "callback":
                code.append(f"on({tid}, call, {callback}, {correlation})")
            else:
                code.append(f"result += [record({buffer}, {kind}, {correlation}, {start}, {end})]")
        code.append("variable(cupti, 'double_holds_buffers').value = 0")
        offsets: list[int] = into.do("\n".join(code))
        return offsets


def labels(pmcd: Pmcd, metric: str) -> dict[str, dict[str, Any]]:
    """By instance name."""
    found = re.findall(r'inst \[\d+ or "(.*)"\] labels (\{.*\})', pmcd.pminfo("-l", metric))
    return {name: json.loads(text) for name, text in found}


def by_thread(pmcd: Pmcd, leaf: str = "kernel_time") -> dict[str, Any]:
    """A thread metric's values, by the thread's name as its instance has it."""
    values = pmcd.values(f"hwperf.cuda.thread.{leaf}")
    return {instance.partition(" ")[2]: value for instance, value in values.items()}


def of_process(pmcd: Pmcd, leaf: str) -> Any:
    """The value for the one process that is listed, if any."""
    values = list(pmcd.values(f"hwperf.cuda.proc.{leaf}").values())
    assert len(values) <= 1, values
    return values[0] if values else None


def wait_for_end(pmcd: Pmcd) -> None:
    running = "hwperf.cuda.proc.running"
    wait_for(lambda: set(pmcd.values(running).values()) == {0}, "the programs to be seen to end")


def wait_for_threads(pmcd: Pmcd, expected: Mapping[str, int]) -> None:
    try:
        wait_for(lambda: by_thread(pmcd) == expected, f"{expected}")
    except TimeoutError as error:
        raise TimeoutError(f"{error}, and there is {by_thread(pmcd)}") from None


def wait_until_logged(pmcd: Pmcd, archive: Path, metric: str, text: str, times: int = 1) -> None:
    def count() -> int:
        return pmcd.run("pmdumplog", archive, metric, check=False).stdout.count(text)

    wait_for(lambda: count() >= times, f"{text} of {metric} to be logged")


def start_agent(pmcd: Pmcd, config: str = "", args: Sequence[object] = ()) -> Pmcd:
    pmcd.start(NO_OTHER_SOURCES + config, args)
    wait_for(lambda: pmcd.value("hwperf.cuda.source.state") != "starting", "the socket")
    return pmcd
