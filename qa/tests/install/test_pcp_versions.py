"""One binary on three generations of PCP, from Debian's packages, unpacked and never installed."""

import os

import pytest

from harness import BIN, REPO, run
from harness.downloads import ARCHITECTURE, PCP_PACKAGES, debian_tree
from harness.installed import CONFIG, PMDA, SWITCHES, InstallHost

pytestmark = [
    pytest.mark.packages,
    pytest.mark.xdist_group("pcp-versions"),
    pytest.mark.skipif(
        not os.environ.get("HWPERF_TEST_PCP_VERSIONS"), reason="set HWPERF_TEST_PCP_VERSIONS=1"
    ),
]

# What the packages' own scripts would have done.
CONFIGURE = """
    cp /usr/share/base-passwd/passwd.master /etc/passwd
    cp /usr/share/base-passwd/group.master /etc/group
    echo pcp:x:999:999::/var/lib/pcp:/bin/false >>/etc/passwd
    echo pcp:x:999: >>/etc/group
    echo "127.0.0.1 localhost $(hostname)" >/etc/hosts
    ldconfig
    ln -sf gcc /usr/bin/cc
    ln -sf which.debianutils /usr/bin/which
    mkdir -p /var/log/pcp/pmcd
    chown -R pcp:pcp /var/log/pcp /var/lib/pcp/tmp /var/lib/pcp/config/pmda
"""
REPLAY = "qa/tests/views/test_replay.py"
END_TO_END = " ".join(
    [
        "qa/tests/agent/test_agent.py qa/tests/lock/test_lock_command.py -k 'not generated_files'",
        f"{REPLAY}::test_a_preset_that_leaves_the_config_for_a_while_has_no_rate_meanwhile",
        f"{REPLAY}::test_every_rate_of_the_first_release_still_binds_on_its_archive",
    ]
)


@pytest.fixture(
    scope="module", params=[("bookworm", "6.0."), ("trixie", "6.3."), ("sid", "7.")], ids=str
)
def node(request):
    suite, version = request.param
    with InstallHost(base=debian_tree(suite, ARCHITECTURE, PCP_PACKAGES.split())) as machine:
        machine.run(CONFIGURE)
        assert f"version {version}" in machine.output("pminfo --version")
        yield machine


def test_end_to_end(root, node):
    scratch = f"mkdir /tmp/repo; cd {REPO}; cp -r qa config src pyproject.toml /tmp/repo"
    tests = f"HWPERF_BIN={BIN} python3 -m pytest --tb=short {END_TO_END}"
    print(node.run(f"{scratch}; cd /tmp/repo; {tests}", timeout=1200).stdout)


def test_install_and_remove(root, node):
    node.write(CONFIG, SWITCHES)
    node.run(f"{REPO}/Install --from {BIN}")
    node.wait_for_values("hwperf.event.switches.value")
    node.run(f"{PMDA}/Remove")
    assert not node.succeeds("pminfo hwperf")


@pytest.mark.parametrize(
    ("suite", "libpcp", "version"),
    [("bullseye", "libpcp3-dev", "5.2."), ("sid", "libpcp4-dev", "7.")],
)
def test_source_builds_against_headers(root, suite, libpcp, version):
    tree = debian_tree(suite, ARCHITECTURE, ["libc6-dev", "libpcp-pmda3-dev", libpcp])
    assert f"PCP_VERSION={version}" in (tree / "etc/pcp.conf").read_text()
    target = REPO / "target/headers"
    env = os.environ | {"BINDGEN_EXTRA_CLANG_ARGS": f"--sysroot={tree}"}
    run("cargo", "build", "--locked", "--target-dir", target, cwd=REPO, env=env, timeout=1800)
    outputs = (file.parents[1] / "output" for file in target.glob("debug/build/*/out/pcp.rs"))
    headers_read = max(outputs, key=lambda path: path.stat().st_mtime).read_text()
    assert f"{tree}/usr/include/pcp/pmda.h" in headers_read

    # The layouts that those headers gave must suit this machine's library too.
    with InstallHost(target) as machine:
        machine.write(CONFIG, SWITCHES)
        machine.run(f"{REPO}/Install --from {target}/debug")
        machine.wait_for_values("hwperf.event.switches.value")
