"""No command replaces a file that is not its own."""

import os
import shutil
from datetime import UTC, datetime

import pytest

from harness import REPO, TOOL, run
from harness.planted import MIDNIGHT
from harness.reports import ENV

pytestmark = pytest.mark.xdist_group("cli")

DAY = datetime.fromtimestamp(MIDNIGHT, UTC).date()
OLD_OUTPUTS = REPO / "qa/data/outputs-0.2"
# By the file that each writes in the current directory.
COMMANDS = {
    "page.html": "report -a ARCHIVES 11 --html page.html",
    f"{DAY}.json": "report -a ARCHIVES --save .",
    "node.tree": f"verify -c {os.devnull} --capture node.tree",
    "hwperf.yml": f"prometheus -c {os.devnull} -o .",
    "hwperf-dcgm.yml": f"prometheus -c {os.devnull} -o .",
}


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", COMMANDS)
def test_only_an_empty_file_or_an_earlier_output_is_replaced(archives, tmp_path, name):
    file, words = tmp_path / name, COMMANDS[name].replace("ARCHIVES", str(archives)).split()

    def write(**options):
        return run(TOOL, *words, cwd=tmp_path, env=ENV, **options)

    for own in "#!/bin/sh\nsrun ./a.out\n", '{"version": 1}', "<!DOCTYPE html>\n<p>Notes":
        file.write_text(own)
        refused = write(check=False)
        assert refused.returncode == 1 and f"{name} exists and is not" in refused.stderr
        assert contents(tmp_path) == {file: own.encode()}

    file.write_text("")
    write()
    earlier = file.read_bytes()
    old = REPO / "qa/data/report/ranking-0.2.json" if file.suffix == ".json" else OLD_OUTPUTS / name
    for output in earlier + b"\n", old.read_bytes() + b"\n":
        file.write_bytes(output)
        # A day that was saved long after its end would not be saved again.
        os.utime(file, (MIDNIGHT, MIDNIGHT))
        write()
        assert file.read_bytes() != output and file.read_bytes()[:20] == earlier[:20]


def test_a_page_does_not_replace_the_archive_that_it_is_made_of(archives, tmp_path):
    copy = shutil.copytree(archives / "gpu1", tmp_path / "gpu1")
    before = contents(copy)
    (tmp_path / "link.html").symlink_to(max(before))
    for file in *before, tmp_path / "link.html":
        assert run(TOOL, "report", "-a", copy, "--html", file, check=False).returncode == 1
    assert contents(copy) == before


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output_takes_a_page_or_a_capture(archives, tmp_path, name):
    page = run(TOOL, "report", "-a", archives, 11, "--html", name, cwd=tmp_path).stdout
    capture = run(TOOL, "verify", "-c", os.devnull, "--capture", name, cwd=tmp_path).stdout
    assert page.startswith("<!DOCTYPE html>") and capture.startswith("# Captured")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["Install", "help", "pmdahwperf", "shipped/include/hwperf_cuda.h"])
def test_setup_spares_a_file_in_a_directory_that_has_our_name(tmp_path, name):
    file = tmp_path / "hwperf" / name
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    refused = run(TOOL, "setup", tmp_path / "hwperf", check=False)
    assert refused.returncode == 1 and f"{file} exists and is not" in refused.stderr
    assert contents(tmp_path) == {file: b"mine"}


def test_setup_goes_on_after_an_interruption_and_replaces_its_own_files(tmp_path):
    directory = tmp_path / "hwperf"
    directory.mkdir()
    (directory / "domain.h").write_text("#define HWPERF 418\n")
    shutil.copy(REPO / "Install", directory)
    run(TOOL, "setup", directory)
    (directory / "help").write_text("an earlier release's")
    run(TOOL, "setup", directory)
    assert (directory / "help").read_text().startswith(("#", "@"))
    assert (directory / "domain.h").read_text() == "#define HWPERF 418\n"
