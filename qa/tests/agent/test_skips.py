"""A skip is always shown, and in CI it fails unless it is opt-in or due to the hardware."""

import os
import shutil
import sys

import pytest

from harness import NOBODY, REPO, run, skips

LENIENT = {name: value for name, value in os.environ.items() if not name.startswith("HWPERF_")}
WAYS_TO_SKIP = """
import pytest

@pytest.fixture
def headers():
    pytest.skip("pip failed")

def test_in_a_fixture(headers): pass
def test_in_the_body(): pytest.skip("needs root")
@pytest.mark.skipif(True, reason="chromium is not installed")
def test_by_a_mark(): pass
def test_opt_in(): pytest.skip("set HWPERF_TEST_CLUSTER=1")
"""


def run_pytest(directory, tests, *options, **variables):
    shutil.copy(REPO / "qa/tests/conftest.py", directory)
    (directory / "test_it.py").write_text(tests)
    env = LENIENT | {"PYTHONPATH": str(REPO / "qa")} | variables
    pytest_command = sys.executable, "-m", "pytest", f"--basetemp={directory}/scratch"
    return run(*pytest_command, *options, cwd=directory, env=env, check=False)


def test_skips_are_counted_by_their_cause(tmp_path):
    done = run_pytest(tmp_path, WAYS_TO_SKIP)
    assert done.returncode == 0
    assert "Skipped: 3 for want of something else, 1 opt-in\n" in done.stdout


def test_a_strict_run_fails_each_needless_skip(tmp_path):
    done = run_pytest(tmp_path, WAYS_TO_SKIP, "-n1", HWPERF_STRICT="1")
    assert done.returncode == 1
    assert " 1 failed, 1 skipped, 2 errors " in done.stdout
    assert "does not allow this skip: pip failed" in done.stdout


def test_a_strict_run_fails_a_skipped_module(tmp_path):
    done = run_pytest(tmp_path, "import pytest\npytest.importorskip('absent')", HWPERF_STRICT="1")
    assert done.returncode != 0 and "does not allow this skip" in done.stdout


def test_a_variable_that_is_set_excuses_nothing(monkeypatch):
    monkeypatch.setenv("HWPERF_TEST_CLUSTER", "1")
    assert skips.cause("set HWPERF_TEST_CLUSTER=1, as root") == skips.NEEDLESS


def test_hardware_excuses_a_skip_only_where_its_reason_is_true():
    causes = skips.cause("this machine has no core PMU"), skips.cause("this machine has a core PMU")
    assert set(causes) == {skips.HARDWARE, skips.NEEDLESS}


@pytest.mark.parametrize("step", ["vm", "soak"])
def test_a_step_that_cannot_run_is_not_called_passed(pmcd, step):
    """The real scripts, for a user who is not root and cannot install the guest's packages."""
    for script in "qa/check", "qa/vm", "qa/soak", "packaging/install-deps":
        (pmcd.dir / script).parent.mkdir(exist_ok=True)
        shutil.copy(REPO / script, pmcd.dir / script)
    (pmcd.dir / "packaging/install-deps").write_text('#!/bin/sh\n[ "$2" != vm ]\n')
    run("chmod", "-R", "a+rX", pmcd.dir)
    options = {"check": False, "cwd": "/", "user": NOBODY if os.geteuid() == 0 else None}
    env = {"PATH": "/usr/bin:/bin", "HOME": "/nonexistent"}

    lenient = run(pmcd.dir / "qa/check", step, env=env, **options)
    assert lenient.returncode == 0 and "All passed" not in lenient.stdout
    assert [step, "SKIPPED"] in [line.split()[:2] for line in lenient.stdout.splitlines()]
    strict = run(pmcd.dir / "qa/check", step, env=env | {"HWPERF_STRICT": "1"}, **options)
    assert strict.returncode == 1 and f"FAILED: {step}" in strict.stdout
