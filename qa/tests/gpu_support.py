"""What the GPU tests share."""

import json
import re
from pathlib import Path

import pytest

from harness import wait_for
from harness.gpu import World


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


class Node:
    """A private pmcd on a node with simulated GPUs."""

    def __init__(self, pmcd):
        self.pmcd = pmcd
        self.world = None

    def build(self, **options):
        self.world = World(self.pmcd.dir, **options)
        return self.world

    def start(self, engine="embedded", extra="", states=("ok",), **options):
        world = self.world or self.build()
        if engine == "unix" and not world.engine:
            world.start_engine()
        self.pmcd.start(world.config(engine, extra=extra), **options)
        self.pmcd.wait_for_state("gpu", *states)
        return world

    def wait(self, name, instance, expected):
        """Waits for a value; None for there being none, or a function that judges it."""
        matches = expected if callable(expected) else lambda value: value == expected
        try:
            wait_for(lambda: matches(self.pmcd.value(f"hwperf.{name}", instance)), name)
        except TimeoutError:
            found = self.pmcd.fetch(f"hwperf.{name}", "hwperf.source.reason")
            pytest.fail(f"{name}[{instance}] is not {expected}: {found}")

    def value(self, name, instance=""):
        return self.pmcd.value(f"hwperf.{name}", instance)

    def values(self, name):
        return self.pmcd.values(f"hwperf.{name}")

    def reason(self):
        return self.pmcd.value("hwperf.source.reason", "gpu")

    def wait_for_reason(self, text):
        self.wait("source.reason", "gpu", lambda reason: text in reason)

    def settle(self, rounds=3):
        """Waits until the agent has taken some more samples."""
        self.wait("gpu.engine.samples", "", lambda count: count is not None)
        target = self.value("gpu.engine.samples") + rounds
        self.wait("gpu.engine.samples", "", lambda count: count >= target)

    def growth(self, *names, instance="gpu0"):
        """By how much counters rise over the same ten samples."""
        names = [f"hwperf.{name}" for name in names]
        before = self.pmcd.fetch(*names)
        self.settle(10)
        after = self.pmcd.fetch(*names)
        return [after[name][instance] - before[name][instance] for name in names]

    def instances(self, name):
        """The id and labels of each instance, by its name."""
        found = re.findall(
            r'inst \[(\d+) or "(.*)"\] labels (.*)', self.pmcd.pminfo("-l", f"hwperf.{name}")
        )
        return {name: {"id": int(id), **json.loads(labels)} for id, name, labels in found}


@pytest.fixture
def node(pmcd):
    node = Node(pmcd)
    yield node
    if node.world:
        node.world.stop_engine()
