"""A private pmcd with the agent under it, queried through PCP's own clients."""

import fcntl
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness import BIN, REPO, run, wait_for

Value = int | float | str
VALUE_LINE = re.compile(r'\s+(?:inst \[\d+ or (?:"(.*?)"|\?\?\?)\] )?value (.*)')
LOCK_BYTE = {"all": 0, "cpu": 1, "gpu": 2}


def parse_value(text: str) -> Value:
    if text.startswith('"'):
        return text[1:-1]
    return int(text) if re.fullmatch(r"-?\d+", text) else float(text)


class Pmcd:
    """Files may be put under `dir` before `start`. `stop` removes them all."""

    def __init__(self, build: Path = BIN) -> None:
        self.build = build
        # Short, for the socket's sake, and open to the unprivileged users that tests play.
        self.dir = Path(tempfile.mkdtemp(prefix="hwperf.", dir="/tmp"))
        self.dir.chmod(0o755)
        self.config = self.dir / "etc/hwperf/hwperf.toml"
        self.config.parent.mkdir(parents=True)
        self.lockfile = self.dir / "pmdas/hwperf/perflock"
        self.state_dir = self.dir / "var/config/hwperf"
        self.host = f"unix:{self.dir}/run/pmcd.socket"
        self.env = dict(os.environ)
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Pmcd":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(
        self,
        config: str | None = "",
        args: Sequence[object] = (),
        env: Mapping[str, str] | None = None,
        launcher: str = "",
    ) -> "Pmcd":
        """`args` go to the agent, `env` to pmcd and so to it; `launcher` goes before it."""
        if config is not None:
            self.write_config(config)
        (self.dir / "run/pmcd.socket").unlink(missing_ok=True)
        self.process = process = subprocess.Popen(
            [REPO / "qa/private-pmcd", self.dir, self.build / "pmdahwperf", *map(str, args)],
            env={**os.environ, **(env or {}), "HWPERF_LAUNCHER": launcher},
            stdin=subprocess.DEVNULL,
        )
        socket = self.dir / "run/pmcd.socket"
        wait_for(lambda: socket.exists() or process.poll() is not None, "pmcd's socket")
        for line in (self.dir / "env").read_text().splitlines():
            name, _, value = shlex.split(line)[1].partition("=")
            self.env[name] = value
        try:
            wait_for(self.answers, "the agent's first answer")
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.log('pmcd')}\n{self.log()}") from None
        return self

    def add_linux_agent(self) -> None:
        """Before `start`: serves PCP's own kernel, mem and swap metrics too."""
        names = Path("/var/lib/pcp/pmns/root_linux").read_text()
        subtrees = re.findall(r"(?ms)^(?:kernel|mem|swap)\b\S* \{.*?^\}\n", names)
        (self.dir / "extra.names").write_text("".join(subtrees))
        (self.dir / "extra.pmns").write_text("kernel\nmem\nswap\n")
        library = "/var/lib/pcp/pmdas/linux/pmda_linux.so"
        (self.dir / "extra.conf").write_text(f"linux 60 dso linux_init {library}\n")

    def halt(self) -> None:
        """Ends pmcd, waits for the agent to stop, and keeps the files for another `start`.

        pmcd is killed, which closes the agent's pipe. On SIGTERM it would close the pipe too, but
        then kill the agent after 150 ms, and what a test saw would depend on the machine's load.
        """
        if not self.process:
            return
        # `kernel.is_running` is false once the main thread has ended, while others may still have
        # the agent's locks. A pidfd waits for them all.
        agents = []
        with suppress(LookupError, FileNotFoundError, ProcessLookupError):
            agents.append(os.pidfd_open(self.agent_pid()))
        self.process.kill()
        self.process.wait(30)
        self.process = None
        for agent in agents:
            has_ended, _, _ = select.select([agent], [], [], 30)
            if not has_ended:
                signal.pidfd_send_signal(agent, signal.SIGKILL)
            os.close(agent)
            assert has_ended, f"the agent has outlived pmcd:\n{self.log()}"

    def restart_agent(self) -> None:
        """Kills the agent. pmcd restarts one by itself once a minute, but at once on SIGHUP."""
        assert self.process
        pid = self.agent_pid()
        os.kill(pid, signal.SIGKILL)
        ask = "pminfo", "-f", "hwperf.pid"
        wait_for(lambda: f" {pid}\n" not in self.run(*ask, check=False).stdout, "its death")
        # Only while it is down: pmcd drops an agent whose answer a signal interrupts.
        if not self.answers():
            self.process.send_signal(signal.SIGHUP)
            wait_for(self.answers, "pmcd to restart the agent")

    def prioritize(self) -> None:
        """Lets pmcd and the agent run ahead of the other tests, if we are root.

        Some rates divide readings that are taken one after the other, such as a GPU's energy and
        time. Over a step of one second, a wait of 20 ms for a CPU between them is an error of 2%.
        """
        assert self.process
        threads = [int(thread) for thread in os.listdir(f"/proc/{self.agent_pid()}/task")]
        for thread in self.process.pid, *threads:
            with suppress(PermissionError, ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, thread, -10)

    def terminate(self) -> None:
        """Ends pmcd as systemd does. Unlike `halt`, it may cut the agent's stop short."""
        if self.process:
            self.process.terminate()
            self.process.wait(30)
            self.process = None

    def stop(self) -> None:
        self.terminate()
        shutil.rmtree(self.dir)

    def write_config(self, text: str) -> None:
        draft = self.config.with_suffix(".draft")
        draft.write_text(text)
        draft.replace(self.config)

    def config_loads(self) -> int:
        return int(self.values("hwperf.config.loads")[""])

    def reload(self, text: str) -> None:
        """Writes the config, and waits for the agent to load it."""
        loads = self.config_loads()
        self.write_config(text)
        wait_for(lambda: self.config_loads() > loads, "the reload")

    def log(self, name: str = "hwperf") -> str:
        file = self.dir / f"log/{name}.log"
        return file.read_text(errors="replace") if file.exists() else ""

    def agent_pid(self) -> int:
        assert self.process
        pids = [self.process.pid]
        for pid in pids:
            if Path(f"/proc/{pid}/comm").read_text().strip() == "pmdahwperf":
                return pid
            pids += map(int, run("pgrep", "-P", pid, check=False).stdout.split())
        raise LookupError("the agent is not running")

    def run(self, *command: object, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs any PCP client, or `hwperf`, pointed at this pmcd."""
        return run(*command, env=self.env, **options)

    def tool(self, *args: object, **options: Any) -> subprocess.CompletedProcess[str]:
        return self.run(self.build / "hwperf", *args, **options)

    def pminfo(self, *args: object) -> str:
        return self.run("pminfo", "-h", self.host, *args).stdout

    def answers(self) -> bool:
        return "value" in self.run("pminfo", "-f", "hwperf.version", check=False).stdout

    def has(self, name: str) -> bool:
        return self.run("pminfo", name, check=False).returncode == 0

    def fetch(self, *names: str) -> dict[str, dict[str, Value]]:
        """Values by metric and instance name ("" if singular), from one fetch.

        Names may be subtrees. A metric with no value has no entries; an error raises.
        """
        metrics: dict[str, dict[str, Value]] = {}
        values: dict[str, Value] = {}
        # pminfo asks for the instances' names after the fetch, and one may have gone by then.
        for _ in range(3):
            output = self.pminfo("-b", 30000, "-f", *names)
            if "\npmNameIndom: " not in output:
                break
        for line in output.split("\n"):
            if match := VALUE_LINE.fullmatch(line):
                values[match[1] or ""] = parse_value(match[2])
            elif re.fullmatch(r"[\w.]+", line):
                values = metrics.setdefault(line, {})
            elif line and line != "No value(s) available!":
                raise RuntimeError(f"pminfo -f {names}: {line}")
        return metrics

    def values(self, name: str) -> dict[str, Value]:
        return self.fetch(name)[name]

    def value(self, name: str, instance: str = "") -> Value | None:
        return self.values(name).get(instance)

    def wait_for_state(self, source: str, *states: str) -> None:
        try:
            wait_for(lambda: self.value("hwperf.source.state", source) in states, f"{states}")
        except TimeoutError as error:
            raise TimeoutError(f"{error}: {self.fetch('hwperf.source')}") from None

    def wait_until_stored(self, file: str, name: str) -> None:
        """The agent serves a name before it has stored it in a file of its state directory."""
        stored = self.state_dir / file
        wait_for(lambda: stored.exists() and name in stored.read_text(), f"{name} in {stored}")

    def wait_for_held(self, held: bool, kind: str = "cpu") -> None:
        wait_for(lambda: self.value("hwperf.lock.held", kind) == held, f"{kind} held={held}")

    @contextmanager
    def locked(self, only: str = "all") -> Iterator[None]:
        """Holds the lock as `hwperf lock` does, from the hand-over until the agent resumes."""
        kinds = ["cpu", "gpu"] if only == "all" else [only]
        with self.lockfile.open() as lock, Path(f"{self.lockfile}.agent").open() as agent:
            fcntl.lockf(lock, fcntl.LOCK_SH, 1, LOCK_BYTE[only])
            for kind in kinds:
                self.wait_for_held(True, kind)
                fcntl.lockf(agent, fcntl.LOCK_SH, 1, LOCK_BYTE[kind])
            yield
        for kind in kinds:
            self.wait_for_held(False, kind)

    @contextmanager
    def logger(self, *names: str, interval: str = "100 msec", excuse: str = "") -> Iterator[Path]:
        """Records with pmlogger while the block runs. Gives the archive, whole after the block.

        pmlogger may end early only if its log matches the pattern `excuse`.
        """
        archive = Path(tempfile.mkdtemp(dir=self.dir)) / "archive"
        config, log = archive.with_name("logger.conf"), archive.with_name("logger.log")
        config.write_text(f"log mandatory on every {interval} {{ {' '.join(names)} }}\n")
        command = ["pmlogger", "-h", self.host, "-c", str(config), "-l", str(log), str(archive)]
        process = subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL)
        try:
            index = archive.with_suffix(".index")
            wait_for(lambda: index.exists() and index.stat().st_size > 0, "pmlogger to start")
            time.sleep(0.3)
            yield archive
            if process.poll() is not None and not (excuse and re.search(excuse, log.read_text())):
                raise RuntimeError(f"pmlogger ended early:\n{log.read_text()[-1000:]}")
        except TimeoutError as error:
            said = log.read_text()[-1000:] if log.exists() else ""
            raise TimeoutError(f"{error}\npmlogger's log ends:\n{said}") from error
        finally:
            process.terminate()
            process.wait(30)
