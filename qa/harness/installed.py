"""A sandbox used as a machine on which an admin has installed PCP."""

import os
from pathlib import Path

from harness import REPO, run, wait_for
from harness.dropins import DERIVED
from harness.sandbox import Sandbox

PMDA = "/var/lib/pcp/pmdas/hwperf"
CONFIG = "/etc/pcp/hwperf/hwperf.toml"
STATE = "/var/lib/pcp/config/hwperf"
SWITCHES = '[perf.events]\nswitches = "context-switches"\n'
QUICK_PACKAGES = os.environ | {"DPKG_DEB_COMPRESSOR_LEVEL": "0"}
PLACES = {
    DERIVED: "/var/lib/pcp/config/derived",
    "dstat": "/etc/pcp/dstat",
    "pmchart": "/var/lib/pcp/config/pmchart",
    "pmieconf": "/var/lib/pcp/config/pmieconf/hwperf",
    "pmlogconf": "/var/lib/pcp/config/pmlogconf/hwperf",
    "pmrep": "/etc/pcp/pmrep",
}


def drop_ins() -> dict[str, Path]:
    """Each drop-in of the source tree, by the path where its tool looks for it."""
    return {
        f"{place}/{file.name}": file
        for tool, place in PLACES.items()
        for file in (REPO / "config" / tool).rglob("*")
        if file.is_file()
    }


def build_packages(directory: Path, *options: object) -> None:
    run(REPO / "packaging/build", "--out", directory, *options, env=QUICK_PACKAGES, timeout=900)


class InstallHost(Sandbox):
    def __enter__(self) -> "InstallHost":
        return self

    def start_pmcd(self) -> None:
        self.run("/etc/init.d/pmcd start && /usr/lib/pcp/bin/pmcd_wait -t 60")

    def wait_until(self, script: str) -> None:
        wait_for(lambda: self.succeeds(script), script, timeout=120)

    def wait_for_values(self, metric: str) -> None:
        self.wait_until(f"pminfo -f {metric} | grep ' value '")

    def agent_line(self, name: str = "hwperf") -> list[str]:
        return self.output(f"sed -n '/^{name}/p' /etc/pcp/pmcd/pmcd.conf").split()

    def simulate_selinux(self, is_on: bool = True, semodule_status: int = 0) -> None:
        """Stands in for the two programs that need a kernel with SELinux."""
        self.write("/usr/sbin/selinuxenabled", f"#!/bin/sh\nexit {int(not is_on)}\n")
        logging = f'#!/bin/sh\necho "$*" >>/run/semodule\nexit {semodule_status}\n'
        self.write("/usr/sbin/semodule", logging)
        self.run("chmod +x /usr/sbin/{selinuxenabled,semodule}; touch /run/semodule")

    def semodule_calls(self) -> list[str]:
        return self.output("cat /run/semodule").splitlines()

    def traced_library(self) -> str:
        """The library that `hwperf trace` gives a program, once one has linked with it."""
        self.write("/tmp/user.c", "#include <hwperf_cuda.h>\nint main(void) { return 0; }\n")
        self.run("cc -o /tmp/user /tmp/user.c -Wl,--no-as-needed -lhwperf_cuda; /tmp/user")
        return self.output("hwperf trace -- printenv CUDA_INJECTION64_PATH")

    def lock_inodes(self) -> str:
        return self.output(f"stat -c %i {PMDA}/perflock {PMDA}/perflock.agent")

    def traces(self) -> set[str]:
        """Every file that bears our name or links to one that does, where we install."""
        places = "/etc/pcp /var/lib/pcp /var/log/pcp /usr/local/bin /usr/local/share /usr/bin"
        places += " /usr/lib/pcp /usr/share/man /usr/share/doc /usr/share/zsh /usr/share/fish"
        places += " /usr/local/include /usr/local/lib/lib* /usr/include/*.h /usr/lib/lib*"
        places += " /usr/local/lib/systemd /usr/lib/systemd/system"
        find = f"find $(ls -d {places} 2>/dev/null) -path '*hwperf*' -o -lname '*hwperf*'"
        return set(self.output(find).split())
