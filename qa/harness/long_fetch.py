"""Fetches that last long enough for other things to happen between two of their metrics."""

import ctypes
import fcntl
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cpmapi import PM_TYPE_U64
from pcp import pmapi

from harness.pmcd import LOCK_BYTE, Pmcd

FILLER = ["hwperf.config.loads"] * 12_000
ROUNDS = 25


def long_fetches(
    pmcd: Pmcd, first: Sequence[str], last: Sequence[str], meanwhile: Callable[[], None]
) -> Iterator[list[dict[int, int]]]:
    """Fetches until `meanwhile` has ended, with a long filler between `first` and `last`.

    Each fetch gives the values of those U64 metrics, in order, by instance id.
    """
    context = pmapi.pmContext(target=pmcd.host)
    names = [*first, *FILLER, *last]
    ids = {name: context.pmLookupName(name)[0] for name in set(names)}
    metrics = (ctypes.c_uint * len(names))(*(ids[name] for name in names))
    with ThreadPoolExecutor() as pool:
        work = pool.submit(meanwhile)
        while not work.done():
            result = context.pmFetch(metrics)
            sets, fetched = result.contents, []
            for index in [*range(len(first)), *range(len(names) - len(last), len(names))]:
                values = {}
                for row in range(sets.get_numval(index)):
                    value = sets.get_valfmt(index), sets.get_vlist(index, row)
                    atom = context.pmExtractValue(*value, PM_TYPE_U64, PM_TYPE_U64)
                    values[sets.get_inst(index, row)] = atom.ull
                fetched.append(values)
            context.pmFreeResult(result)
            yield fetched
        work.result()


def take_lock_repeatedly(pmcd: Pmcd) -> None:
    """Every other lock ends at its hand-over, so that the whole of it may fall within one fetch."""
    for _ in range(ROUNDS):
        with pmcd.lockfile.open() as lock, Path(f"{pmcd.lockfile}.agent").open() as agent:
            for file in lock, agent:
                fcntl.lockf(file, fcntl.LOCK_SH, 1, LOCK_BYTE["cpu"])
        pmcd.wait_for_held(False)
        with pmcd.locked("cpu"):
            pass
