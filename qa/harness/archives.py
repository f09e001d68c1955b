"""Writes archives as pmlogger does, for days and clusters that no test could wait for.

The layout is version 2 of LOGARCHIVE(5), and the descriptors are those of the real agent.
"""

import functools
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness import golden

MAGIC, META, INDEX = 0x50052602, -1, -2
TYPE_DESC, TYPE_INDOM, TYPE_LABEL, LABEL_INSTANCES = 1, 2, 3, 32
NO_INDOM = NO_INSTANCE = 0xFFFFFFFF
PACKING = {"32": "i", "U32": "I", "64": "q", "U64": "Q", "double": "d"}
# pmlogger adds an index entry after this many bytes.
INDEX_EVERY = 100_000

# An instance's id and name.
Instance = tuple[int, str]
SINGULAR: Instance = (NO_INSTANCE, "")
# By a metric's name without "hwperf.". A metric with no values is logged as such.
Sample = Mapping[str, Mapping[Instance, float | str]]


@dataclass(frozen=True)
class Descriptor:
    pmid: int
    kind: str
    semantics: int
    units: int
    indom: int

    @property
    def is_counter(self) -> bool:
        return golden.SEMANTICS[self.semantics] == "counter"


@functools.cache
def descriptors() -> dict[str, Descriptor]:
    """Of the fixed metrics, and of an event named `switches`."""
    table, semantics = {}, {name: code for code, name in golden.SEMANTICS.items()}
    for line in golden.current():
        name, pmid, kind, meaning, units, indom = line.split()
        domain, cluster, item = map(int, pmid.split("."))
        serial = NO_INDOM if indom == "none" else domain << 22 | int(indom.split(".")[1])
        number = domain << 22 | cluster << 10 | item
        described = Descriptor(number, kind, semantics[meaning], int(units, 16), serial)
        table[name.removeprefix("hwperf.")] = described
    return table


# Those of PCP's linux agent that a report reads, as `pminfo -d` gives them.
MILLISECONDS, KIB, BYTES, LINUX_DOMAIN = 0x01002000, 0x10010000, 0x10000000, 60 << 22
LINUX = {
    "kernel.percpu.cpu.idle": Descriptor(LINUX_DOMAIN | 3, "U64", 1, MILLISECONDS, LINUX_DOMAIN),
    "kernel.percpu.cpu.wait.total": Descriptor(
        LINUX_DOMAIN | 30, "U64", 1, MILLISECONDS, LINUX_DOMAIN
    ),
    "mem.physmem": Descriptor(LINUX_DOMAIN | 1024, "U64", 4, KIB, NO_INDOM),
    "mem.util.available": Descriptor(LINUX_DOMAIN | 1024 + 58, "U64", 3, KIB, NO_INDOM),
    "swap.used": Descriptor(LINUX_DOMAIN | 1024 + 7, "U64", 3, BYTES, NO_INDOM),
}


def descriptor(name: str) -> Descriptor:
    return LINUX.get(name) or descriptors()[name]


def framed(payload: bytes) -> bytes:
    length = struct.pack(">I", len(payload) + 8)
    return length + payload + length


def stamp(time: float) -> bytes:
    return struct.pack(">II", *divmod(round(time * 1e6), 1_000_000))


def label(host: str, start: float, volume: int) -> bytes:
    rest = struct.pack(">i64s40s", volume, host.encode(), b"UTC")
    return framed(struct.pack(">II", MAGIC, 4242) + stamp(start) + rest)


LABEL_BYTES = len(label("", 0, 0))


class ArchiveWriter:
    """Each of `meta`, `data` and `index` is a file's content after its label."""

    def __init__(self, start: float) -> None:
        self.start = self.last = start
        self.meta, self.data, self.index = bytearray(), bytearray(), bytearray()
        self.described: set[str] = set()
        self.indoms: dict[int, set[Instance]] = {}
        self.indexed = -INDEX_EVERY

    def add(self, time: float, sample: Sample) -> None:
        meta_offset, present = len(self.meta), dict[int, set[Instance]]()
        for name, values in sample.items():
            self._describe(name)
            present.setdefault(descriptor(name).indom, set()).update(values)
        for indom, instances in present.items():
            # As with pmlogger, a domain that has emptied keeps its last instances.
            if indom != NO_INDOM and instances and instances != self.indoms.get(indom):
                self._list(time, indom, instances)
        if len(self.meta) > meta_offset or len(self.data) - self.indexed >= INDEX_EVERY:
            self.index += self._entry(time, meta_offset)
            self.indexed = len(self.data)
        self.data += framed(stamp(time) + record(sample))
        self.last = time

    def label_owners(self, time: float, metric: str, owners: Mapping[int, int]) -> None:
        """Gives instances of a metric that has been added a `uid` label, by their ids."""
        fields = struct.pack(">III", LABEL_INSTANCES, descriptors()[metric].indom, len(owners))
        for instance, uid in owners.items():
            text = b'{"uid":%d}' % uid
            place = struct.pack(">IHBBHH", 1, 2, 3, LABEL_INSTANCES, 7, len(text) - 8)
            fields += struct.pack(">II", instance, len(text)) + text + place
        self.meta += framed(struct.pack(">I", TYPE_LABEL) + stamp(time) + fields)

    def files(self, host: str) -> dict[str, bytes]:
        """By suffix."""
        index = self.index + self._entry(self.last, len(self.meta))
        parts = ("meta", META, self.meta), ("0", 0, self.data), ("index", INDEX, index)
        return {suffix: label(host, self.start, volume) + body for suffix, volume, body in parts}

    def save(self, base: Path, host: str) -> Path:
        base.parent.mkdir(parents=True, exist_ok=True)
        for suffix, content in self.files(host).items():
            Path(f"{base}.{suffix}").write_bytes(content)
        return base

    def _entry(self, time: float, meta_offset: int) -> bytes:
        offsets = LABEL_BYTES + meta_offset, LABEL_BYTES + len(self.data)
        return stamp(time) + struct.pack(">III", 0, *offsets)

    def _describe(self, name: str) -> None:
        if name not in self.described:
            self.described.add(name)
            it, whole = descriptor(name), (name if name in LINUX else f"hwperf.{name}").encode()
            kind = golden.TYPES.index(it.kind)
            fields = TYPE_DESC, it.pmid, kind, it.indom, it.semantics, it.units, 1, len(whole)
            self.meta += framed(struct.pack(">8I", *fields) + whole)

    def _list(self, time: float, indom: int, instances: set[Instance]) -> None:
        self.indoms[indom] = instances
        ids, offsets, names = [], [], b""
        for number, name in sorted(instances):
            ids.append(number)
            offsets.append(len(names))
            names += name.encode() + b"\0"
        table = struct.pack(f">{2 + 2 * len(ids)}I", indom, len(ids), *ids, *offsets)
        self.meta += framed(struct.pack(">I", TYPE_INDOM) + stamp(time) + table + names)


def save(base: Path, host: str, samples: Iterable[tuple[float, Sample]]) -> Path:
    """An archive of at least one sample, each with its time."""
    timed = list(samples)
    writer = ArchiveWriter(timed[0][0])
    for time, sample in timed:
        writer.add(time, sample)
    return writer.save(base, host)


def record(sample: Sample) -> bytes:
    """The value sets, and then the blocks that hold whatever is wider than 32 bits."""
    sets, blocks = bytearray(struct.pack(">I", len(sample))), bytearray()
    # An offset counts words from the start of the PDU that the record once was.
    first_block = 24 + sum(12 + 8 * len(values) if values else 8 for values in sample.values())
    for name, values in sample.items():
        it = descriptor(name)
        kind, in_place = golden.TYPES.index(it.kind), it.kind in ("32", "U32")
        sets += struct.pack(">II", it.pmid, len(values))
        sets += struct.pack(">I", not in_place) if values else b""
        for (instance, _), value in values.items():
            if isinstance(value, str):
                content = value.encode() + b"\0"
            else:
                number = value if it.kind == "double" else round(value)
                content = struct.pack(f">{PACKING[it.kind]}", number)
            if in_place:
                sets += struct.pack(">I", instance) + content
            else:
                sets += struct.pack(">II", instance, (first_block + len(blocks)) // 4)
                blocks += struct.pack(">I", kind << 24 | 4 + len(content)) + content
                blocks += bytes(-len(blocks) % 4)
    return bytes(sets + blocks)
