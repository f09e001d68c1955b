"""A real pmproxy and Prometheus on loopback, in front of a private pmcd."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import wait_for
from harness.downloads import debian_package
from harness.dropins import PROGRAMS
from harness.pmcd import Pmcd
from harness.ports import reserve_port

WITHOUT_REDIS = "[pmproxy]\nredis.enabled = false\nsecure.enabled = false\n" + "".join(
    f"[{section}]\nenabled = false\n" for section in ("redis", "keys", "discover", "pmseries")
)
Series = tuple[dict[str, str], float]


def put_on_path() -> None:
    """Unpacks Prometheus if need be. Installing it would start a server on every interface."""
    for program in "prometheus", "promtool":
        if not shutil.which(program):
            os.environ["PATH"] += f":{debian_package(program)}/usr/bin"


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def address(pmcd: Pmcd) -> str:
    return f"127.0.0.1:{pmcd.env['PMCD_PORT']}"


@contextmanager
def server(host: Pmcd, port: int, *command: object) -> Iterator[None]:
    words = list(map(str, command))
    with (
        (host.dir / f"log/{Path(words[0]).name}.out").open("w") as log,
        subprocess.Popen(words, env=host.env, cwd=host.dir, stdout=log, stderr=log) as process,
    ):
        try:
            wait_for(lambda: is_listening(port), f"{words[0]} to listen")
            yield
        finally:
            process.terminate()


@contextmanager
def pmproxy(host: Pmcd, settings: str = WITHOUT_REDIS) -> Iterator[int]:
    """Gives its port."""
    port, config = reserve_port(), host.dir / "pmproxy.conf"
    config.write_text(settings)
    user = getpass.getuser()
    places = "-i", "127.0.0.1", "-p", port, "-s", host.dir / "run/pmproxy.socket"
    with server(host, port, PROGRAMS / "pmproxy", "-f", "-A", "-U", user, "-c", config, *places):
        yield port


class Prometheus:
    def __init__(self) -> None:
        self.port = reserve_port()

    @contextmanager
    def running(self, host: Pmcd, config: Path) -> Iterator["Prometheus"]:
        options = f"--config.file={config}", f"--web.listen-address=127.0.0.1:{self.port}"
        with server(host, self.port, "prometheus", "--storage.tsdb.path=tsdb", *options):
            yield self

    def query(self, query: str) -> list[Series]:
        """Nothing while Prometheus starts. A bad query is an error."""
        url = f"http://127.0.0.1:{self.port}/api/v1/query?query={urllib.parse.quote(query)}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(url) as reply:
                found = json.load(reply)["data"]["result"]
        except urllib.error.HTTPError as error:
            if error.code == 503:
                return []
            raise ValueError(f"{query}: {error.read().decode()}") from None
        return [(series["metric"], float(series["value"][1])) for series in found]

    def expect(self, query: str, label: str, expected: object, timeout: float = 90) -> None:
        """Waits until the values, by one of their labels, are as expected."""

        def is_as_expected() -> bool:
            series = self.query(query)
            by_label = {labels.get(label, ""): value for labels, value in series}
            return len(by_label) == len(series) and by_label == expected

        with suppress(TimeoutError):
            wait_for(is_as_expected, query, timeout)
            return
        raise AssertionError(f"{query} gives {self.query(query)}, not {expected}")
