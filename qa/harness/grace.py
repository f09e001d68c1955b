"""A simulated NVIDIA Grace CPU Superchip: two sockets of Neoverse V2 cores."""

from harness.pmcd import Pmcd
from harness.pmu import ANY, SimulatedNode

CORE, FABRICS = 10, (20, 21)
# From Linux's nvidia_cspmu.c, and Arm's common-and-microarch.json in its tools/perf.
CMEM_RD_DATA, CMEM_WR_TOTAL_BYTES = 0x1A5, 0x1DB
FP_SCALE_OPS_SPEC, FP_FIXED_OPS_SPEC = 0x80C0, 0x80C1


def grace_node(pmcd: Pmcd) -> SimulatedNode:
    """Not yet started, and every event counts nothing. CPUs 0 and 4 read the two sockets."""
    node = SimulatedNode(pmcd)
    for pattern in "cpu", "uncore_*", "power", "msr", "cstate_*":
        node.remove(pattern)
    node.write("proc/cpuinfo", "processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd4f")
    node.set_pmu(
        "armv8_pmuv3_0",
        {
            "type": CORE,
            "cpus": "0-15",
            "format/event": "config:0-15",
            "events/cpu_cycles": "event=0x0011",
            "events/inst_retired": "event=0x0008",
        },
    )
    for socket, kind in enumerate(FABRICS):
        node.set_pmu(
            f"nvidia_scf_pmu_{socket}",
            {
                "type": kind,
                "cpumask": 4 * socket,
                "format/event": "config:0-32",
                "events/cmem_rd_data": f"event={CMEM_RD_DATA:#x}",
                "events/cmem_wr_total_bytes": f"event={CMEM_WR_TOTAL_BYTES:#x}",
            },
        )
    node.set_core_counters(7)
    node.kernel.pmus[CORE].counters, node.kernel.pmus[CORE].core = 7, True
    node.rule(ANY, rate=0)
    return node
