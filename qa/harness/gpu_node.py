"""A private pmcd on a node with simulated GPUs."""

import json
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from harness import wait_for
from harness.gpu import World
from harness.pmcd import Pmcd, Value


class GpuNode:
    def __init__(self, pmcd: Pmcd) -> None:
        self.pmcd = pmcd
        self.world: World | None = None
        self.started = time.monotonic_ns()

    def build(self, **options: Any) -> World:
        self.world = World(self.pmcd.dir, **options)
        return self.world

    def start(
        self,
        engine: str = "embedded",
        extra: str = "",
        states: Sequence[str] = ("ok",),
        interval: str = "50ms",
        **options: Any,
    ) -> World:
        world = self.world or self.build()
        if engine == "unix" and not world.engine:
            world.start_engine()
        self.started = time.monotonic_ns()
        self.pmcd.start(world.config(engine, interval, extra), **options)
        self.pmcd.wait_for_state("gpu", *states)
        return world

    def wait(
        self, name: str, instance: str, expected: Value | Callable[[Any], object] | None
    ) -> None:
        """Waits for a value; None for there being none, or a function that judges it."""
        matches = expected if callable(expected) else lambda value: value == expected
        try:
            wait_for(lambda: matches(self.pmcd.value(f"hwperf.{name}", instance)), name)
        except TimeoutError:
            found = self.pmcd.fetch(f"hwperf.{name}", "hwperf.source.reason")
            raise AssertionError(f"{name}[{instance}] is not {expected}: {found}") from None

    def value(self, name: str, instance: str = "") -> Any:
        return self.pmcd.value(f"hwperf.{name}", instance)

    def values(self, name: str) -> dict[str, Value]:
        return self.pmcd.values(f"hwperf.{name}")

    def reason(self) -> Value | None:
        return self.pmcd.value("hwperf.source.reason", "gpu")

    def wait_for_reason(self, text: str) -> None:
        self.wait("source.reason", "gpu", lambda reason: text in reason)

    def settle(self, rounds: int = 3) -> None:
        """Waits until the agent has taken some more samples."""
        self.wait("gpu.engine.samples", "", lambda count: count is not None)
        target = self.value("gpu.engine.samples") + rounds
        self.wait("gpu.engine.samples", "", lambda count: count >= target)

    def wait_until_measured(self, seconds: float, instance: str = "gpu0") -> None:
        """Waits until the totals cover so many seconds. That is long, so it looks seldom."""

        def is_measured() -> bool:
            time.sleep(0.2)
            return bool(self.value("gpu.enabled", instance) >= seconds * 1e9)

        wait_for(is_measured, f"{seconds} s to be measured", timeout=60)

    def catch_up(self) -> None:
        """Waits until the totals include everything until now, however late they are published."""
        self.wait_until_measured((time.monotonic_ns() - self.started) / 1e9)

    def growth(self, *names: str, instance: str = "gpu0") -> list[float]:
        """By how much counters rise over the same ten samples."""
        metrics = [f"hwperf.{name}" for name in names]
        before: dict[str, Any] = self.pmcd.fetch(*metrics)
        self.settle(10)
        after: dict[str, Any] = self.pmcd.fetch(*metrics)
        return [after[name][instance] - before[name][instance] for name in metrics]

    def instances(self, name: str) -> dict[str, dict[str, Any]]:
        """The id and labels of each instance, by its name."""
        found = re.findall(
            r'inst \[(\d+) or "(.*)"\] labels (.*)', self.pmcd.pminfo("-l", f"hwperf.{name}")
        )
        return {name: {"id": int(id), **json.loads(labels)} for id, name, labels in found}
