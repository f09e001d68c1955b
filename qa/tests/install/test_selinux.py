"""The SELinux module, against Debian's policy. No kernel here enforces it."""

import re
import shutil
from pathlib import Path

import pytest

from harness import BIN, REPO, run, sandbox
from harness.downloads import Unavailable, debian_package
from harness.installed import PMDA, InstallHost

MODULE = REPO / "packaging/selinux/hwperf.cil"
# Debian's policy has no module for PCP. These are the declarations in PCP's own.
PCP_TYPES = """
    (type pcp_pmcd_t) (typeattributeset domain (pcp_pmcd_t)) (roletype system_r pcp_pmcd_t)
    (type pcp_var_lib_t) (type pcp_var_run_t)
"""

needs_policy_tools = pytest.mark.skipif(
    not Path("/usr/share/selinux/devel/include").exists(),
    reason="needs a policy's headers: packaging/install-deps selinux",
)


def grants(cil):
    """Each (source, target, class, permission)."""
    rules = re.findall(r"\(allow (\S+) (\S+) \((\S+) \(([\w ]+)\)\)\)", cil)
    return {(*rule, permission) for *rule, names in rules for permission in names.split()}


@pytest.mark.packages
@needs_policy_tools
def test_the_source_compiles_to_the_shipped_module():
    compiled = run(REPO / "packaging/selinux/compile").stdout
    assert grants(compiled) == grants(MODULE.read_text()), "run packaging/selinux/compile"


def test_a_permission_that_a_policy_lacks_costs_only_its_own_block():
    """RHEL 8 has no `watch`. Every rule that is nested in a block would be dropped with it."""
    required, *blocks = MODULE.read_text().split("\n(optional ")
    assert not [block for block in blocks if "(optional " in block]
    assert not {"watch", "watch_reads", "perfmon"} & {grant[-1] for grant in grants(required)}


@pytest.mark.packages
@needs_policy_tools
def test_every_rule_survives_being_linked_into_a_whole_policy(root, tmp_path):
    try:
        package = debian_package("selinux-policy-default")
    except Unavailable as error:
        pytest.skip(str(error))
    shutil.copytree(package / "etc/selinux", tmp_path / "etc/selinux")
    shutil.copy("/etc/selinux/semanage.conf", tmp_path / "etc/selinux")
    (tmp_path / "var/lib/selinux").mkdir(parents=True)
    (tmp_path / "pcp.cil").write_text(PCP_TYPES)
    modules = [*package.glob("usr/share/selinux/default/*.pp.bz2"), tmp_path / "pcp.cil", MODULE]
    options = "--path", tmp_path, "--store=default", "--noreload"
    run("semodule", *options, *(f"--install={module}" for module in modules), timeout=900)
    binary = next(tmp_path.glob("etc/selinux/default/policy/policy.*"))
    run("checkpolicy", "--binary", "--mls", "--cil", "--output", tmp_path / "whole.cil", binary)

    linked = grants((tmp_path / "whole.cil").read_text())
    assert grants(MODULE.read_text()) <= linked
    assert {
        ("pcp_pmcd_t", "cgroup_t", "dir", "watch"),
        ("pcp_pmcd_t", "etc_t", "dir", "watch"),
        ("pcp_pmcd_t", "self", "capability", "setpcap"),
        ("pcp_pmcd_t", "pcp_var_lib_t", "sock_file", "create"),
        ("userdomain", "pcp_pmcd_t", "unix_stream_socket", "connectto"),
    } <= linked


@pytest.fixture
def node():
    if not sandbox.available() or Path(PMDA).exists():
        pytest.skip("needs root, namespaces, and a machine on which hwperf is not installed")
    with InstallHost() as machine:
        yield machine


def test_install_loads_it_where_selinux_is_on_and_remove_takes_it_out(node):
    install = f"{REPO}/Install --from {BIN} --no-start"
    node.simulate_selinux(is_on=False)
    node.run(f"{install}; {PMDA}/Remove")
    assert node.semodule_calls() == []

    node.simulate_selinux()
    node.run(f"{install}; {install}; cmp {MODULE} {PMDA}/shipped/selinux/hwperf.cil")
    loading = f"-X 200 -i {PMDA}/shipped/selinux/hwperf.cil"
    assert node.semodule_calls() == [loading]
    node.run(f"echo '; a later release' >>{PMDA}/shipped/selinux/hwperf.cil")
    node.run(f"{PMDA}/Install --no-start; {PMDA}/Remove; {PMDA}/Remove")
    assert node.semodule_calls() == [loading, loading, "-X 200 -r hwperf"]


def test_a_module_that_cannot_be_loaded_is_a_warning_and_is_tried_again(node):
    node.simulate_selinux(semodule_status=1)
    for _ in range(2):
        output = node.output(f"{REPO}/Install --from {BIN} --no-start")
        assert "the SELinux module is not loaded" in output
