"""Install and Remove, for real: against the machine's own PCP, in a throw-away copy of its root."""

import os
import re
import shutil
from pathlib import Path

import pytest

from harness import BIN, REPO, run, sandbox
from harness.installed import CONFIG, PMDA, STATE, SWITCHES, InstallHost, drop_ins

INSTALL = f"{REPO}/Install --from {BIN}"
AS_NOBODY = "setpriv --reuid 65534 --regid 65534 --clear-groups"
AS_PCP = "sed -i 's/^PCP_VERSION=.*/PCP_VERSION="
C_AGENT = "/var/lib/pcp/pmdas/perfevent"
DYNAMIC_EVENT = "[dynamic]\nsoftware.context-switches\n"

pytestmark = pytest.mark.skipif(
    not sandbox.available() or Path(PMDA).exists(),
    reason="needs root, namespaces, and a machine on which hwperf is not installed",
)
compiles = pytest.mark.skipif(
    not os.environ.get("HWPERF_TEST_BUILD"),
    reason="compiles the last commit from nothing; set HWPERF_TEST_BUILD=1",
)


@pytest.fixture
def node():
    with InstallHost() as machine:
        yield machine


def test_install_reinstall_and_remove(node):
    before = node.output("grep '^[a-z]' /etc/pcp/pmcd/pmcd.conf | sort")
    # pmcd has never run here, and the umask is a careful admin's.
    output = node.output(f"cd /; umask 077; {INSTALL}")
    assert "hwperf is installed" in output
    assert "arning" not in output
    assert node.agent_line()[:5] == ["hwperf", "417", "pipe", "binary", f"{PMDA}/pmdahwperf"]
    assert node.output(f"cat {CONFIG}") == (REPO / "config/hwperf.toml").read_text().strip()
    assert node.output(f"stat -c '%a %U' {PMDA}/perflock{{,.agent}}") == "644 root\n644 root"
    assert drop_ins()
    for place, file in drop_ins().items():
        assert node.output(f"{AS_NOBODY} cat {place}") == file.read_text().strip()
    for page in ("1 hwperf", "1 pmdahwperf", "5 hwperf.toml"):
        assert "SEE ALSO" in node.output(f"man {page}")
    assert node.traced_library() == f"{PMDA}/libhwperf_cuda.so"
    node.run(f"{AS_NOBODY} cat /usr/local/lib/systemd/system/hwperf-rankings.{{timer,service}}")
    held = node.output(f"{AS_NOBODY} hwperf lock -- pmprobe -v hwperf.lock.held")
    assert held == "hwperf.lock.held 2 1 1"

    # From the PMDA directory, with an edited config, an admin's own view and a job on the lock.
    node.write(CONFIG, SWITCHES)
    node.wait_for_values("hwperf.event.switches.value")
    pmid = node.output("pminfo -m hwperf.event.switches.value")
    own = next(iter(drop_ins()))
    edited = "/var/lib/pcp/config/pmieconf/hwperf/lock_held"
    node.run(f"rm {own}; echo '# mine' >{own}; echo '# mine' >>{edited}")
    edits = node.output(f"cat {own} {edited}")
    node.run(f"{AS_NOBODY} flock -s {PMDA}/perflock sleep 600 & echo $! >/run/job")
    inodes = node.lock_inodes()
    # SIGPIPE is ignored, as in a systemd service.
    output = node.output(f"trap '' PIPE; cd {PMDA}; ./Install --user pcp")
    assert re.findall(r"Keeping your (.*)\.", output) == [own, edited] and "error" not in output
    assert node.lock_inodes() == inodes
    assert node.output("pmprobe -v hwperf.lock.held") == "hwperf.lock.held 2 1 1"
    node.run("pkill -P $(cat /run/job)")
    node.wait_for_values("hwperf.event.switches.value")
    assert node.output("ps -o user= -C pmdahwperf") == "pcp"
    node.run("pminfo -d hwrate.event.switches | grep 'Data Type'")

    # An upgrade keeps the options, and takes away what the new version no longer ships.
    dropped = f"{PMDA}/shipped/config/pmrep/old.conf"
    node.run(f"touch {dropped}; cp {dropped} /etc/pcp/pmrep")
    node.run(f"sha256sum /etc/pcp/pmrep/old.conf >>{PMDA}/drop-ins.sha256")
    node.run(INSTALL)
    assert node.agent_line()[5:] == ["-d", "417", "-U", "pcp"]
    assert not node.succeeds(f"test -e {dropped} -o -e /etc/pcp/pmrep/old.conf")
    assert node.output("pminfo -m hwperf.event.switches.value") == pmid

    state = node.output(f"find {STATE} -type f -exec md5sum {{}} +")
    assert state
    node.run(f"{REPO}/Remove")
    assert not node.succeeds("pminfo hwperf")
    assert not node.succeeds("pgrep pmdahwperf")
    assert node.output("grep '^[a-z]' /etc/pcp/pmcd/pmcd.conf | sort") == before
    assert node.output(f"cat {CONFIG}") == SWITCHES.strip()
    assert node.output(f"find {STATE} -type f -exec md5sum {{}} +") == state
    assert node.lock_inodes() == inodes
    kept = (PMDA, STATE, "/etc/pcp/hwperf", "/var/log/pcp/pmcd/")
    assert {path for path in node.traces() if not path.startswith(kept)} == {
        own,
        edited,
        os.path.dirname(edited),
    }
    assert node.output(f"cat {own} {edited}") == edits
    node.run(f"cd {PMDA}; ./Remove")


def test_pcps_tools_find_the_drop_ins_and_survive_their_removal(node):
    def start_clients():
        node.run("/etc/init.d/pmlogger restart; /etc/init.d/pmie restart")
        node.wait_for_values("pmcd.pmlogger.archive")
        node.wait_for_values("pmcd.pmie.numrules")

    node.run(INSTALL)
    start_clients()
    archive = '"$(pmprobe -v pmcd.pmlogger.archive | cut -d\\" -f2)"'
    node.wait_until(f"pminfo -a {archive} hwperf.source.state hwperf.lock.held")
    assert "hwperf.lock_held =" in node.output("cat /var/lib/pcp/config/pmie/config.default")
    node.run("pminfo -d hwrate.cpu.ipc | grep 'Data Type'")
    node.run("pmrep -s 2 -t 0.2 :hwperf-cpu; pcp dstat --hwperf-lock 1 1")

    node.run(f"/etc/init.d/pmlogger stop; /etc/init.d/pmie stop; {PMDA}/Remove")
    start_clients()
    node.wait_until(f"pminfo -a {archive} kernel.all.load")
    assert not node.succeeds("pminfo hwrate")


@pytest.mark.parametrize(
    ("prepare", "options", "message"),
    [
        (f"install -D /dev/stdin {CONFIG} <<< $'[perf]\\npreset = []'", "", f"{CONFIG}:2"),
        ("true", "--user nosuchuser", "no user called nosuchuser"),
        (f"{AS_PCP}4.0.1/' /etc/pcp.conf", "", "has PCP 4.0.1, and hwperf needs 5.0"),
        ("install /bin/false /tmp/hwperf", "--from /tmp", "does not run here"),
        ("true", "--perfevents", "unknown option --perfevents"),
        ("sed -i '1a other 417 pipe binary /bin/x' /etc/pcp/pmcd/pmcd.conf", "", "other agent has"),
        ("rm /etc/pcp/perfevent/perfevent.conf", "--perfevent", "no perfevent.conf"),
        ("echo junk >/etc/pcp/perfevent/perfevent.conf", "--perfevent", "perfevent.conf:1"),
        (
            "sed -i '1a perfevent 127 pipe binary /bin/x' /etc/pcp/pmcd/pmcd.conf; "
            f"printf '#\\r\\n[ perfevent ]' | iconv -t UTF-16 | install -D /dev/stdin {CONFIG}",
            "",
            "perfevent agent is installed",
        ),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(node, prepare, options, message):
    node.run(prepare)
    before = node.traces()
    refused = node.run(f"{INSTALL} {options}", check=False)
    assert refused.returncode == 1
    assert message in refused.stdout
    assert node.traces() == before


def test_drop_ins_follow_the_version_of_pcp(node):
    """Only the version's number is old here. test_old_systems.py has a real old PCP."""
    derived = "/var/lib/pcp/config/derived/hwperf.conf"
    groups = "/var/lib/pcp/config/pmlogconf/hwperf"
    as_old, as_new = (f"{AS_PCP}{version}/' /etc/pcp.conf" for version in ("5.0.3", "5.10.0"))
    assert "only with -c /etc/pcp/pmrep/hwperf.conf" in node.output(f"{as_old}; {INSTALL}")
    assert not node.succeeds(f"grep '(oneline)' {derived}")
    names = node.output("pminfo hwrate")
    assert node.output(f"find {groups} -type l") == ""
    assert not node.succeeds(f'grep -r "^ident.*\'" {groups}')

    node.run(f"sed -i '$d' {groups}/agent")
    assert f"Keeping your {groups}/agent" in node.output(f"{as_new}; {PMDA}/Install")
    node.run(f"grep -q '(oneline)' {derived}")
    assert node.output("pminfo hwrate") == names

    for version, directory in ("6.2.2", "derived-6.2.2"), ("6.2.1", "derived"):
        assert "Keeping your /var/lib/pcp/config/derived" not in node.output(
            f"{AS_PCP}{version}/' /etc/pcp.conf; {PMDA}/Install"
        )
        node.run(f"cmp {derived} {REPO}/config/{directory}/hwperf.conf")

    node.run(f"{as_old}; {PMDA}/Install; {PMDA}/Remove")
    assert node.output(f"ls {groups}") == "agent"
    assert not node.succeeds(f"test -e {derived}")


def test_an_edit_through_an_earlier_releases_link_outlasts_setup_and_install(node):
    edited, unedited = "/etc/pcp/pmrep/hwperf.conf", "/etc/pcp/dstat/hwperf"
    node.run(f"{BIN}/hwperf setup")
    for place in edited, unedited:
        node.run(f"ln -s {PMDA}/shipped/config/{place.removeprefix('/etc/pcp/')} {place}")
    node.run(f"echo '# mine' >>{edited}; {BIN}/hwperf setup {PMDA}/")
    assert re.findall(r"Keeping your (.*)\.", node.output(f"{PMDA}/Install")) == [edited]
    assert node.output(f"tail -1 {edited}; find {edited} {unedited} -type l") == "# mine"


def test_a_lockfile_keeps_the_group_and_mode_that_it_has(node):
    node.run(f"{INSTALL} --no-start; chgrp pcp {PMDA}/perflock; chmod 640 {PMDA}/perflock")
    node.run(f"{INSTALL} --no-start")
    assert node.output(f"stat -c '%a %G' {PMDA}/perflock") == "640 pcp"


def test_only_root_may_install_and_removing_nothing_is_fine(node):
    for script in ("Install", "Remove"):
        refused = node.run(f"cp {REPO}/{script} /tmp; {AS_NOBODY} /tmp/{script}", check=False)
        assert (refused.returncode, "use sudo" in refused.stdout) == (1, True)
    assert node.output(f"{REPO}/Remove") == "hwperf is not installed."


def test_a_config_that_the_agent_distrusts_fails_the_install(node):
    node.write(CONFIG, "")
    failed = node.run(f"chmod 666 {CONFIG}; {INSTALL}", check=False)
    assert failed.returncode == 1
    assert "written by everyone" in failed.stdout


def test_no_start_leaves_the_rest_to_pmcd_and_domain_h_is_used(node):
    node.write(CONFIG, SWITCHES)
    node.write(f"{PMDA}/domain.h", "#define HWPERF 418\n")
    node.run(f"{INSTALL} --no-start --user pcp")
    assert not node.succeeds("pgrep pmcd")
    assert node.output(f"{AS_NOBODY} hwperf lock -- echo free") == "free"
    node.start_pmcd()
    node.wait_until(f"! ls {PMDA}/.NeedInstall*")
    node.wait_for_values("hwperf.event.switches.value")
    assert node.agent_line()[5:] == ["-d", "418", "-U", "pcp"]
    assert "PMID: 418." in node.output("pminfo -m hwperf.event.switches.value")


@pytest.mark.skipif(not Path(C_AGENT, "Install").exists(), reason="PCP's perfevent is not here")
def test_switch_from_the_perfevent_agent_and_back(node):
    metric = "perfevent.hwcounters.software.context_switches.value"
    node.write("/etc/pcp/perfevent/perfevent.conf", DYNAMIC_EVENT)
    node.write(CONFIG, "# mine, with no end of line")
    node.start_pmcd()
    node.run(f"cd {C_AGENT}; ./Install")
    node.wait_for_values(metric)

    refused = node.run(f"{INSTALL} --perfevent", check=False)
    assert refused.returncode == 1
    assert f"cd {C_AGENT} && sudo ./Remove" in refused.stdout
    assert node.output(f"cat {CONFIG}") == "# mine, with no end of line"

    node.run(f"cd {C_AGENT}; ./Remove; {INSTALL} --perfevent; {PMDA}/Install --perfevent")
    assert node.output(f"grep -c perfevent] {CONFIG}") == "1"
    node.wait_for_values(metric)
    assert "PMID: 417." in node.output(f"pminfo -m {metric}")
    node.run(f"{C_AGENT}/perfalloc -D & echo $! >/run/job")
    node.wait_until("pmprobe -v perfevent.active | grep ' 1 0$'")
    node.run("kill $(cat /run/job)")

    node.write(CONFIG, "")
    node.run(f"{PMDA}/Install")
    assert not node.succeeds("pminfo perfevent")
    node.run(f"{PMDA}/Install --perfevent; {PMDA}/Remove")
    assert not node.succeeds("grep perfevent /var/lib/pcp/pmns/root")
    node.run(f"cd {C_AGENT}; ./Install")
    node.wait_for_values(metric)


def test_an_event_called_perfevent_is_not_taken_for_that_section(node):
    node.write(CONFIG, '[perf.events]\nperfevent = { default = "cycles" }\n')
    node.run(INSTALL)
    assert node.succeeds("pminfo hwperf.event.perfevent.value")
    assert not node.succeeds("grep perfevent /var/lib/pcp/pmns/root")
    node.run("sed -i '1a perfevent 127 pipe binary /bin/x' /etc/pcp/pmcd/pmcd.conf")
    node.run(f"/etc/init.d/pmcd stop; {INSTALL} --no-start")


@pytest.mark.packages
@compiles
def test_install_builds_a_clean_clone_as_its_owner(node):
    cargo = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    rustup = Path(os.environ.get("RUSTUP_HOME", Path.home() / ".rustup"))
    node.write(CONFIG, SWITCHES)
    # As under sudo: Rust is the user's, and not on root's PATH.
    node.run(
        f"""
        chmod o+x {Path.home()}; useradd -m builder; mkdir ~builder/.cargo
        cp -r {cargo}/registry ~builder/.cargo
        ln -s {Path(shutil.which("cargo")).parent} ~builder/.cargo/bin
        git config --global safe.directory '*'; git clone -q file://{REPO} ~builder/clone
        chown -R builder ~builder
        export RUSTUP_HOME={rustup} CARGO_NET_OFFLINE=true
        export CARGO_PROFILE_RELEASE_{{LTO=off,OPT_LEVEL=0,CODEGEN_UNITS=16}}
        ~builder/clone/Install
        """,
        timeout=1800,
    )
    assert node.output(f"find ~builder -user root; find {PMDA} ! -user root") == ""
    node.run("rm -r ~builder")
    node.wait_for_values("hwperf.event.switches.value")


@pytest.mark.packages
@compiles
def test_cargo_install_gives_a_whole_agent(tmp_path):
    run("git", "clone", "-q", REPO, tmp_path / "clone")
    source = ["--git", f"file://{tmp_path}/clone", "hwperf"]
    quick = os.environ | {"CARGO_PROFILE_DEV_DEBUG": "0", "CARGO_INCREMENTAL": "0"}
    options = "--locked", "--debug", "--root", tmp_path
    run("cargo", "install", *options, *source, env=quick, timeout=1800)
    shutil.rmtree(tmp_path / "clone")
    run(tmp_path / "bin/hwperf", "setup", tmp_path / "new-dir")
    shutil.rmtree(tmp_path / "bin")
    with InstallHost(tmp_path) as node:
        node.write(CONFIG, SWITCHES)
        node.run(f"{tmp_path}/new-dir/Install; umount {tmp_path}")
        node.wait_for_values("hwperf.event.switches.value")
        node.run(f"hwperf status; cat {' '.join(drop_ins())}")
