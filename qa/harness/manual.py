"""The commands that the manual gives, for tests that run them as written."""

import re

from harness import REPO


def blocks(page: str, language: str = r"\w*") -> list[str]:
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", (REPO / page).read_text())
    return [text for written, text in found if re.fullmatch(language, written)]


def block(page: str, start: str) -> str:
    """The one block that starts so."""
    [found] = [text for text in blocks(page) if text.startswith(start)]
    return found
