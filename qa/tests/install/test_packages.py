"""The .deb, in a throw-away root, and the .rpm."""

import shutil
from pathlib import Path

import pytest

from harness import BIN, REPO, run, sandbox
from harness.installed import (
    CONFIG,
    PLACES,
    PMDA,
    STATE,
    SWITCHES,
    InstallHost,
    build_packages,
    drop_ins,
)

pytestmark = [
    pytest.mark.packages,
    pytest.mark.xdist_group("packages"),
    pytest.mark.skipif(
        not (shutil.which("dh") and shutil.which("rpmbuild")), reason="needs debhelper and rpm"
    ),
]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("packages")
    build_packages(directory, "--from", BIN)
    build_packages(directory, "--from", BIN, "--release", 2, "deb")
    return directory


@pytest.fixture
def node(packages):
    if not sandbox.available() or Path(PMDA).exists():
        pytest.skip("needs root, namespaces, and a machine on which hwperf is not installed")
    with InstallHost(packages) as machine:
        # Containers' images tell dpkg to leave out man pages.
        machine.run("rm -f /etc/dpkg/dpkg.cfg.d/*")
        yield machine


def test_deb_installs_serves_upgrades_and_purges(node, packages):
    before = node.traces()
    node.start_pmcd()
    node.run(f"dpkg -i {packages}/hwperf_*-1_*.deb")
    node.wait_for_values("hwperf.version")
    assert node.output("command -v hwperf") == "/usr/bin/hwperf"
    assert node.traced_library() == "/usr/lib/libhwperf_cuda.so"
    assert node.output("dpkg --verify hwperf") == ""
    node.run("cat /usr/lib/systemd/system/hwperf-rankings.{timer,service}")
    assert node.output("find /etc/systemd -name 'hwperf*'") == "", "the timer was enabled"
    node.run(
        "man -w hwperf pmdahwperf hwperf.toml; cat /usr/share/doc/hwperf/examples/{slurm,robot}/*"
    )
    node.run(f"cat {' '.join(drop_ins())}")
    assert node.output(f"cat {CONFIG}") == (REPO / "config/hwperf.toml").read_text().strip()
    examples = {path.name for path in REPO.glob("config/*/") if not path.match("derived*")}
    for directory in examples - PLACES.keys():
        node.run(f"diff -r {REPO}/config/{directory} /usr/share/doc/hwperf/examples/{directory}/")
    refused = node.run(f"{REPO}/Install --from {BIN}", check=False)
    assert (refused.returncode, "package is installed" in refused.stdout) == (1, True)

    node.write(CONFIG, SWITCHES)
    node.wait_for_values("hwperf.event.switches.value")
    node.run(f"flock -s {PMDA}/perflock sleep 600 & echo $! >/run/job")
    inodes, agent = node.lock_inodes(), node.output("pgrep pmdahwperf")
    view = "/etc/pcp/pmrep/hwperf.conf"
    node.run(f"echo '# mine' >>{view}")
    node.run(f"dpkg -i {packages}/hwperf_*-2_*.deb")
    assert node.output("pgrep pmdahwperf") != agent
    assert node.output(f"cat {CONFIG}") == SWITCHES.strip()
    assert node.lock_inodes() == inodes
    assert node.output("pmprobe -v hwperf.lock.held") == "hwperf.lock.held 2 1 1"
    node.run("pkill -P $(cat /run/job)")
    node.wait_for_values("hwperf.event.switches.value")

    node.run("dpkg -r hwperf")
    assert not node.succeeds("pminfo hwperf")
    node.run(f"test -s {CONFIG}; ls {STATE}/*")
    node.run("dpkg -P hwperf")
    assert node.traces() == before | {view}
    assert node.output(f"tail -1 {view}") == "# mine"
    assert node.agent_line() == []
    node.wait_for_values("kernel.all.load")


def test_deb_replaces_a_source_install_while_pmcd_is_down(node, packages):
    node.run(f"{REPO}/Install --from {BIN} --no-start; dpkg -i {packages}/hwperf_*-1_*.deb")
    assert not node.succeeds("pgrep pmcd")
    assert not [path for path in node.traces() if path.startswith("/usr/local")]
    node.start_pmcd()
    node.wait_until(f"! ls {PMDA}/.NeedInstall*")
    node.wait_for_values("hwperf.version")

    node.run(f"{PMDA}/Remove; dpkg -i {packages}/hwperf_*-2_*.deb")
    assert node.agent_line() == [], "an upgrade brought back an agent that was removed"


def test_deb_has_no_lintian_errors(packages):
    run("lintian", "--fail-on", "error", next(packages.glob("*-1_*.deb")), timeout=600)


def test_rpm_contents(packages):
    def query(*options):
        return run("rpm", "-qp", *options, next(packages.glob("*.rpm"))).stdout.splitlines()

    home = "/usr/libexec/pcp/pmdas/hwperf"
    line = "[%{FILENAMES} %{FILEMODES:perms} %{FILEUSERNAME} %{FILEFLAGS:fflags} %{FILELINKTOS}\n]"
    files = {name: rest for name, *rest in map(str.split, query("--qf", line))}
    assert files[CONFIG] == ["-rw-r--r--", "root", "cn"]
    for program in ("/usr/bin/hwperf", f"{home}/pmdahwperf", f"{home}/Install", f"{home}/Remove"):
        assert files[program] == ["-rwxr-xr-x", "root"]
    for name in ("Install", "Remove", "pmdahwperf", "pmns", "shipped"):
        assert files[f"{PMDA}/{name}"][-1] == f"{home}/{name}"
    names = {Path(name).name.removesuffix(".gz") for name in files}
    assert {"hwperf.1", "pmdahwperf.1", "hwperf.toml.5", "_hwperf", "hwperf.fish"} <= names
    assert {"hwperf.cil", "hwperf-rankings.timer", "hwperf_cuda.h", "libhwperf_cuda.so"} <= names
    assert {file.name for file in drop_ins().values()} <= names
    assert "perflock" not in names, "an upgrade would replace it under its holders"

    requires = query("--requires")
    assert "pcp >= 5.0" in requires
    assert "libpcp_pmda.so.3()(64bit)" in requires
    assert not [name for name in requires if name.startswith("libpcp.so")]


def test_rpm_scripts_install_and_remove_the_agent(node, packages):
    node.start_pmcd()
    node.simulate_selinux()
    node.run(f"rpm -i --nodeps {packages}/*.rpm")
    node.write(CONFIG, SWITCHES)
    node.wait_for_values("hwperf.event.switches.value")
    node.run("rpm -e --nodeps hwperf")
    assert not node.succeeds("pminfo hwperf")
    assert node.output(f"cat {CONFIG}.rpmsave") == SWITCHES.strip()
    assert [call.split()[2] for call in node.semodule_calls()] == ["-i", "-r"]
