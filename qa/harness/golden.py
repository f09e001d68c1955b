"""The record of every metric's identity, to which lines are only ever added."""

import re

from harness import REPO
from harness.pmcd import Pmcd

COMPAT = REPO / "qa/compat"
RECORD = COMPAT / "metrics.txt"
HEADER = (
    "# name, PMID, type, semantics, units word, instance domain. Never change or remove a line.\n"
)
TYPES = ["32", "U32", "64", "U64", "float", "double", "string"]
SEMANTICS = {1: "counter", 3: "instant", 4: "discrete"}

# PCP's own bindings give the units word whole, with the bits that older tools do not print.
DESCRIBE = """
import struct, sys
from pcp import pmapi
context, names = pmapi.pmContext(target=sys.argv[1]), []
context.pmTraversePMNS("hwperf", names.append)
for name in names:
    descriptor = context.pmLookupDesc(context.pmLookupName(name)[0])
    print(name, *struct.unpack("5I", bytes(descriptor.contents)))
"""


def identities(pmcd: Pmcd) -> set[str]:
    lines = set()
    for line in pmcd.run("/usr/bin/python3", "-c", DESCRIBE, pmcd.host).stdout.splitlines():
        name, *numbers = line.split()
        pmid, kind, indom, semantics, units = map(int, numbers)
        number = f"{pmid >> 22}.{pmid >> 10 & 4095}.{pmid & 1023}"
        domain = "none" if indom == 0xFFFFFFFF else f"{indom >> 22}.{indom & 0x3FFFFF}"
        lines.add(f"{name} {number} {TYPES[kind]} {SEMANTICS[semantics]} {units:#010x} {domain}")
    return lines


def recorded() -> set[str]:
    return set(re.findall(r"^[^#\n].*$", RECORD.read_text(), re.MULTILINE))


def current() -> set[str]:
    """The fixed metrics, and one of each kind that a config adds."""
    with Pmcd() as pmcd:
        config = '[perf]\npresets = []\n[perf.events]\nswitches = "context-switches"\n'
        pmcd.start(f'{config}[gpu]\nengine = "off"\nfields = [8000]\n')
        assert pmcd.value("hwperf.config.error") == ""
        return identities(pmcd)


if __name__ == "__main__":
    RECORD.write_text(HEADER + "".join(f"{line}\n" for line in sorted(recorded() | current())))
