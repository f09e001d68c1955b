"""Links into the manual lead somewhere, from its own pages and from the rest of the project."""

import re
from pathlib import Path

import pytest

from harness import REPO

PAGES = sorted([*REPO.glob("*.md"), *REPO.glob("docs/*.md")])
# Where messages, comments and tests may name a page.
SOURCES = "Install", "Remove", "try", "config", "cuda", "examples", "man", "packaging", "qa", "src"


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def anchors(page):
    """Those that GitHub makes of the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def leads_somewhere(origin: Path, link: str):
    path, _, anchor = link.partition("#")
    base = origin if origin.is_dir() else origin.parent
    target = base / path if path else origin
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    linked = {REPO / link.partition("#")[0] for link in links(REPO / "README.md")}
    assert set(PAGES) - linked == {REPO / "README.md"}


def test_pages_that_the_code_names_exist():
    files = [file for name in SOURCES for file in [REPO / name, *(REPO / name).rglob("*")]]
    named = {
        (link, str(file.relative_to(REPO)))
        for file in files
        if file.is_file() and "__pycache__" not in file.parts
        for link in re.findall(
            r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace")
        )
    }
    assert named
    assert {(link, file) for link, file in named if not leads_somewhere(REPO, link)} == set()
