"""What the end-to-end tests, the benchmarks and the fault run share."""

import fcntl
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

REPO = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("HWPERF_BIN", REPO / "target/debug"))
AGENT = BIN / "pmdahwperf"
TOOL = BIN / "hwperf"
NOBODY = 65534

T = TypeVar("T")


def outside_file(name: str) -> Path | None:
    """A file that may not be copied into the project, if HWPERF_TEST_DATA names its directory."""
    directory = os.environ.get("HWPERF_TEST_DATA")
    if not directory:
        return None
    file = Path(directory, name)
    if not file.exists():
        raise FileNotFoundError(f"HWPERF_TEST_DATA is set, but there is no {file}")
    return file


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = 30) -> T:
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.02)
    return result


def run(*command: object, check: bool = True, **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs a command and captures its output. A failure shows what it printed."""
    options.setdefault("timeout", 120)
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    if check and done.returncode != 0:
        raise RuntimeError(f"{words} gave {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def compile_c(source: Path, *flags: str, name: str | None = None) -> Path:
    """Builds a C file of ours under target/, unless that is already done."""
    output = REPO / "target/qa" / (name or source.stem)
    inputs = [source, *source.parent.glob("*.h")]
    changed = max(path.stat().st_mtime for path in inputs)
    output.parent.mkdir(parents=True, exist_ok=True)
    # Parallel tests ask for the same file at once, and one of them compiles it.
    with open(f"{output}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists() or output.stat().st_mtime < changed:
            draft = output.with_name(f"{output.name}.draft")
            run("cc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", draft, source, *flags)
            draft.replace(output)
    return output
