"""What `hwperf setup` writes: the PMDA directory, the man pages and the shell completions."""

import re
import shutil
import subprocess

import pytest

from harness import AGENT, TOOL, run

pytestmark = pytest.mark.xdist_group("install-files")


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pmda")
    run(TOOL, "setup", directory)
    return directory / "shipped/share"


def manual(share, name):
    text = run("mandoc", "-Tascii", "-Owidth=200", share / f"man/man{name[-1]}/{name}").stdout
    return re.sub(".\b", "", text)


def flags(*command):
    return set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", run(*command, "-h").stdout))


def subcommands():
    return set(re.findall(r"^  ([a-z]+)  ", run(TOOL, "-h").stdout, re.MULTILINE)) - {"help"}


def test_setup_spares_a_directory_that_holds_something_else(tmp_path):
    (tmp_path / "Install").write_text("another agent's")
    refused = run(TOOL, "setup", tmp_path, check=False)
    assert refused.returncode != 0
    assert "holds other files" in refused.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["another agent's"]


def test_setup_writes_nothing_without_the_agent(tmp_path):
    refused = run(shutil.copy(TOOL, tmp_path), "setup", tmp_path / "new", check=False)
    assert refused.returncode != 0
    assert f"{tmp_path}/pmdahwperf: No such file" in refused.stderr
    assert not (tmp_path / "new").exists()


def test_man_pages_are_well_formed(share):
    pages = sorted(share.glob("man/man?/*"))
    assert len(pages) == 3
    for page in pages:
        assert run("groff", "-man", "-t", "-ww", "-z", "-Kutf8", page).stderr == ""


def test_man_pages_cover_every_flag(share):
    assert {"lock", "status", "check", "list", "sample", "setup"} <= subcommands()
    sections = dict(re.findall(r"^HWPERF (\w+)\n((?:\n| .*\n)+)", manual(share, "hwperf.1"), re.M))
    for name in subcommands():
        assert {flag for flag in flags(TOOL, name) if flag not in sections[name.upper()]} == set()

    assert {flag for flag in flags(AGENT) if flag not in manual(share, "pmdahwperf.1")} == set()


def test_config_man_page_has_each_section_and_key_that_the_parser_takes(share, tmp_path):
    def keys_of(section):
        """The parser lists them when it meets one that is like none."""
        (tmp_path / "a.toml").write_text(f"[{section}]\nzzzzzz = 1" if section else "zzzzzz = 1")
        error = run(TOOL, "check", "-c", tmp_path / "a.toml", check=False).stderr
        return set(re.findall(r"`(\w+)`", error.partition("; expected ")[2]))

    page = manual(share, "hwperf.toml.5")
    sections = dict(re.findall(r"^\[([\w.]+)\]\n((?:\n| .*\n)+)", page, re.MULTILINE))
    assert keys_of("") == {name for name in sections if "." not in name}
    for name in sections.keys() - {"perf.events"}:
        described = set(re.findall(r"^ +(\w+) = ", sections[name], re.MULTILINE))
        tables = {full.split(".")[1] for full in sections if full.startswith(f"{name}.")}
        assert keys_of(name) == described | tables


def test_bash_and_fish_complete_and_zsh_loads(share):
    script = f"""
        . {share}/bash-completion/completions/hwperf
        COMP_WORDS=(hwperf lock --only ''); COMP_CWORD=3; _hwperf hwperf '' --only
        echo "${{COMPREPLY[*]}}"
    """
    assert run("bash", "-c", script).stdout.split() == ["cpu", "gpu"]

    script = f"source {share}/fish/vendor_completions.d/hwperf.fish; complete -C 'hwperf lock --ti'"
    fish = run("fish", "--no-config", "-c", script, stdin=subprocess.DEVNULL)
    assert fish.stdout.startswith("--timeout")

    script = f"fpath+={share}/zsh/site-functions; autoload compinit; compinit -uD"
    script += "; autoload +X _hwperf && echo $_comps[hwperf]"
    assert run("zsh", "-fc", script).stdout == "_hwperf\n"
