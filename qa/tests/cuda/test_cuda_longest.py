"""Each thread's longest kernel in a client's interval."""

import re

from harness import cuda, wait_for
from harness.cuda import by_thread, program, wait_for_threads

LONGEST, KERNELS = "hwperf.cuda.thread.longest_kernel", "hwperf.cuda.thread.kernels"
COPY, CU_MEMCPY_ASYNC = 1, 306


def records(agent, archive):
    """The one thread's count of kernels and longest kernel, in each record that has it."""
    text = agent.run("pmdumplog", archive, KERNELS, LONGEST).stdout
    counts, longest = (
        re.findall(rf"\({name}\): .* value (\d+)", text) for name in (KERNELS, LONGEST)
    )
    return list(zip(map(int, counts), map(int, longest), strict=True))


def test_loggers_with_different_intervals_each_get_the_longest_of_each_of_theirs(agent):
    durations, names = [9000, 2000, 7000, 1000, 3000, 500], (KERNELS, LONGEST, "hwperf.pid")
    with (
        agent.logger(*names, interval="100 msec") as fast,
        agent.logger(*names, interval="1300 msec") as slow,
        program(agent) as traced,
    ):
        for count, duration in enumerate(durations, 1):
            traced.do(f"launch(1, {duration})")
            # A third client fetches the longest kernel all the while.
            wait_for(
                lambda n=count: [*agent.fetch(KERNELS, LONGEST)[KERNELS].values()] == [n], "it"
            )
        traced.finish()
        for archive in fast, slow:
            cuda.wait_until_logged(agent, archive, KERNELS, f"value {len(durations)}\n", times=2)
    for archive in fast, slow:
        counts, served = zip(*records(agent, archive), strict=True)
        intervals = zip((0, *counts), counts, strict=False)
        assert list(served) == [max(durations[a:b], default=0) for a, b in intervals]
        assert (max(served), served[-1]) == (9000, 0)


def test_it_is_of_kernels_and_spans_by_name_and_not_of_copies(agent):
    with program(agent) as traced:
        traced.do("on(1, launch_as, b'camera', 3, 1000); on(1, launch, 1, 4000)")
        traced.do(
            "on(2, launch_as, b'planner', 50, 200); span(b'stage', 7000); span(b'stage', 500)"
        )
        traced.do(f"on(2, call, {CU_MEMCPY_ASYNC}, 999); record(0, {COPY}, 999, 1000, 90000)")
        traced.finish()
    wait_for_threads(agent, {"camera": 7000, "planner": 10_000, "stage": 7500})
    # Each pminfo is a new client, although pmcd gives it the number of the one before.
    for _ in range(2):
        assert by_thread(agent, "longest_kernel") == {"camera": 4000, "planner": 200, "stage": 7000}
