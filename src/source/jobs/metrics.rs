//! The table of `hwperf.job` metrics. Rows may be added, but never changed.

use crate::metric::{Indom, Metric, MetricId, Semantics, Text, Unit, metrics};

pub const JOBS: Indom = Indom(65);
pub const ENDED: Indom = Indom(66);
pub const HOLDINGS: Indom = Indom(67);

/// What is kept of a run that has ended, besides the counts of its events.
#[rustfmt::skip]
pub const FINALS: &[MetricId] = &[
    ID, UID, USER, CGROUP, AGE, RUN, START, APPEARED, LOCK_TIME,
    CPU_LIST, CPU_COUNT, CPU_SHARED_TIME, CPU_EXACT, CPU_ENABLED, CYCLES, INSTRUCTIONS, REF_CYCLES,
    FLOPS, CPU_TIME, IPC_ENABLED, FLOPS_ENABLED,
    GPU_LIST, GPU_COUNT, GPU_SHARED_TIME, GPU_ENABLED, GPU_BUSY_TIME, GPU_ENERGY, GPU_MEMORY_PEAK,
    GPU_RESERVED, GPU_OPENED,
    MEMORY_PEAK, MEMORY_LIMIT,
    SOCKETS, TRAFFIC_ENABLED, TRAFFIC_READ, TRAFFIC_WRITE, TRAFFIC_TOTAL, ENERGY_ENABLED,
    ENERGY_PACKAGE, ENERGY_DRAM, SOCKET_SHARED_TIME,
    NAME, ACCOUNT, PARTITION, CLUSTER_NAME, ARRAY_ID, HET_ID, SLUID, NODES, RESTARTS,
    ALLOCATION_START, BOOT, SUSPENDED_TIME, CPU_GRANTED, CPU_CORES, GPU_GRANTED, GPU_MIG,
    BATCH_STEP, RESIDENT_PEAK, OOM_KILLS, CPU_WAIT, IO_WAIT, MEMORY_WAIT, SCALAR_FLOPS,
    TOPDOWN_ENABLED, SLOTS, RETIRING, BAD_SPECULATION, FRONTEND_BOUND, BACKEND_BOUND, MEMORY_BOUND,
    FETCH_LATENCY, BRANCH_MISPREDICTS, HEAVY_OPERATIONS,
];

const CLUSTER: u32 = 4;
/// Items from here on are under `hwperf.job.ended`.
const FIRST_ENDED_ITEM: u32 = 500;
const FINAL_OFFSET: u32 = 512;
/// The leaf of an event's slot for its final count. It follows that of the running job's count.
const FINAL_COUNT_LEAF: u32 = 5;

/// The metric under `hwperf.job.ended` for one of [`FINALS`], or for an event's count.
pub fn final_id(running: MetricId) -> MetricId {
    MetricId::from_bits(running.bits() + if is_fixed(running) { FINAL_OFFSET } else { 1 })
}

pub fn is_fixed(id: MetricId) -> bool {
    id.cluster() == CLUSTER
}

pub fn is_of_ended(id: MetricId) -> bool {
    if is_fixed(id) { id.item() >= FIRST_ENDED_ITEM } else { id.item() % 8 == FINAL_COUNT_LEAF }
}

/// The metric for the final value of a running job's metric. It is never a counter, since PCP's
/// tools would then show nothing but its rate, which is 0.
pub fn final_metric(running: &Metric, help: impl Into<Text>) -> Metric {
    let name = running.name.replacen("hwperf.job.", "hwperf.job.ended.", 1);
    let metric =
        Metric::new(final_id(running.id), name, running.ty, Semantics::Instant, running.unit);
    let summary = format!("Ended job: {}", running.summary);
    Metric {
        labels: running.labels.clone(),
        private: running.private,
        ..metric.over(ENDED).help(summary, help)
    }
}

pub fn fixed_metrics() -> Vec<Metric> {
    let table = table();
    let finals = table.iter().filter(|metric| FINALS.contains(&metric.id)).map(|metric| {
        let which = match metric.id {
            CPU_LIST | CPU_COUNT | CPU_GRANTED | CPU_CORES | SOCKETS => {
                "The last value of NAME while the job had any"
            }
            GPU_LIST | GPU_COUNT | GPU_RESERVED | GPU_MIG => {
                "As NAME, for all the GPUs that the job ever held"
            }
            _ => "The final value of NAME",
        };
        let which = which.replace("NAME", &metric.name);
        final_metric(metric, format!("{which}. It is served for jobs.keep_ended."))
    });
    [finals.collect(), table].concat()
}

metrics! {
    fn table() under "hwperf.job.";

    STATE = (4, 0) "source.state" String Instant Unit::NONE,
    "Whether jobs are being charged",
    "One of ok, starting, degraded, released, absent, failed and off, as for \
     hwperf.source.state. It is absent while no cgroup matches jobs.cgroups.";
    REASON = (4, 1) "source.reason" String Instant Unit::NONE,
    "Why jobs are not being charged in full",
    "One line that names the cause of hwperf.job.source.state. It also names cgroups that \
     dead jobs have left behind.";
    COUNT = (4, 2) "count" U32 Instant Unit::COUNT,
    "Jobs on this node",
    "Those with a cgroup that matches jobs.cgroups, and those that the prolog has announced.";
    SEEN = (4, 3) "seen" U64 Counter Unit::COUNT,
    "Jobs that have appeared",
    "Counted since the agent started. It shows jobs that came and went between two samples.";

    ID = (4, 10) "id" [JOBS] String Instant Unit::NONE,
    "The scheduler's name for the job",
    "Slurm's job number, or else the name of the job's cgroup without a leading job_. Also the \
     label \"jobid\".";
    UID = (4, 11) "uid" [JOBS] U32 Instant Unit::NONE,
    "User id of the job's owner",
    "From the prolog, else a uid_N in the cgroup's path, else the cgroup's owner, else the job's \
     processes. No value until one of them gives it. Also the label \"uid\".";
    USER = (4, 12) "user" [JOBS] String Instant Unit::NONE,
    "Login name of the job's owner",
    "No value if the name service does not know hwperf.job.uid. Also the label \"user\".";
    CGROUP = (4, 13) "cgroup" [JOBS] String Instant Unit::NONE,
    "Path of the job's cgroup",
    "The directory that matched jobs.cgroups; the first, if the job is in several hierarchies. \
     No value before the first step of a job that only the prolog has announced.";
    AGE = (4, 14) "age" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time since the job appeared",
    "The time since hwperf.job.appeared, by a clock that never steps. It goes on under \
     the lock, so hwperf.job.cpu.enabled divided by it is the share of the job that was measured.";
    RUN = (4, 15) "run" [JOBS] U32 Instant Unit::NONE,
    "Number that tells this run of the job from others",
    "A job that is requeued keeps its instance, but gets another number. It stays the same when \
     the agent restarts, and is the run's instance id under hwperf.job.ended.";
    START = (4, 16) "start" [JOBS] Double Instant Unit::SECONDS,
    "When the job started",
    "The time at which its prolog ran on this node, or else its cgroup was made; since the epoch.";
    APPEARED = (4, 17) "appeared" [JOBS] U64 Counter Unit::MICROSECONDS,
    "When the agent's counters for the job started from 0",
    "Since the epoch. It moves only when the job is run again or the agent has crashed, so no rate \
     holds across a change of it. It is a counter so that PCP shows that change all through a gap.";
    LOCK_TIME = (4, 18) "lock_time" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time for which the CPU counters were locked while the job ran",
    "The part of hwperf.job.age in which any user, the job's own included, held the lock.";
    ABANDONED = (4, 19) "abandoned" [JOBS] U32 Instant Unit::NONE,
    "Whether the cgroup is one that a dead job left behind",
    "1 if it has had no process for 30 s, or has none while another job runs on its CPUs. It \
     then claims no CPU and no GPU.";

    NAME = (4, 80) "name" [JOBS] String(Job) Instant Unit::NONE,
    "The name that the user gave to the job",
    "From the environment of its first task, cut to 200 characters. No value if it is not known, \
     nor by default under hidepid.";
    ACCOUNT = (4, 81) "account" [JOBS] String Instant Unit::NONE,
    "The account that the job is charged to",
    "From the prolog, else the environment of its first task. No value if it is not known.";
    PARTITION = (4, 82) "partition" [JOBS] String Instant Unit::NONE,
    "The partition in which the job runs",
    "From the prolog, else the environment of its first task. No value if it is not known.";
    CLUSTER_NAME = (4, 83) "cluster" [JOBS] String Instant Unit::NONE,
    "The cluster whose scheduler runs the job",
    "From the prolog, else the environment of its first task. No value if it is not known.";
    ARRAY_ID = (4, 84) "array_id" [JOBS] String Instant Unit::NONE,
    "The job's id as a task of an array",
    "Such as 4711_3, from the environment of its first task. No value for other jobs.";
    HET_ID = (4, 85) "het_id" [JOBS] String Instant Unit::NONE,
    "The job's id as a component of a heterogeneous job",
    "Such as 4711+1. No value for other jobs.";
    SLUID = (4, 86) "sluid" [JOBS] String Instant Unit::NONE,
    "Slurm's unique id for this run of the job",
    "Slurm has these from release 25.11. No value if it is not known.";
    NODES = (4, 87) "nodes" [JOBS] U32 Instant Unit::COUNT,
    "Number of nodes that the job was allocated",
    "From the prolog, else the environment of its first task. No value if it is not known.";
    RESTARTS = (4, 88) "restarts" [JOBS] U32 Instant Unit::COUNT,
    "How often the job was requeued before this run",
    "From the prolog, else the environment of its first task. No value if it is not known.";
    ALLOCATION_START = (4, 89) "allocation_start" [JOBS] Double Instant Unit::SECONDS,
    "When the scheduler started the job",
    "Since the epoch, by the scheduler's clock. It is before hwperf.job.start if the job came to \
     this node only with a later step. Slurm gives it from release 23.02.";
    BOOT = (4, 90) "boot" [JOBS] String Instant Unit::NONE,
    "The kernel's id of the boot in which the job ran",
    "With hwperf.job.run it tells a run from those of all other nodes and boots, whatever the host \
     is called in an archive.";
    SUSPENDED_TIME = (4, 91) "suspended_time" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time for which the job has been suspended",
    "The part of hwperf.job.age in which the scheduler had frozen all its steps on this \
     node. A suspended job claims no CPU.";
    BATCH_STEP = (4, 92) "batch_step" [JOBS] U32 Instant Unit::NONE,
    "1 if the job's batch script has run on this node",
    "A job runs its script once for each time that it is queued, so this tells a requeue where \
     hwperf.job.restarts is not known. No value unless the step's cgroup has been seen.";

    CPU_LIST = (4, 20) "cpu.list" [JOBS] String Instant Unit::NONE,
    "CPUs that the job may run on",
    "Its effective cpuset, such as 0-3,8. A cgroup without a cpuset inherits one, which is no \
     grant, unless its first task is bound to just as many CPUs as hwperf.job.cpu.granted.";
    CPU_COUNT = (4, 21) "cpu.count" [JOBS] U32 Instant Unit::COUNT,
    "Number of CPUs that the job may run on",
    "The size of hwperf.job.cpu.list, shared CPUs included.";
    CPU_SHARED = (4, 22) "cpu.shared" [JOBS] U32 Instant Unit::COUNT,
    "Number of the job's CPUs that another job may use too",
    "What happens on such a CPU is charged to no job, except where hwperf.job.cpu.exact is 1.";
    CPU_SHARED_TIME = (4, 23) "cpu.shared_time" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time for which the job has shared a CPU",
    "It moves while hwperf.job.cpu.shared is above 0, so it also shows sharing that began and \
     ended between two samples.";
    CPU_EXACT = (4, 24) "cpu.exact" [JOBS] U32 Instant Unit::NONE,
    "Whether the kernel counts for the job's cgroup",
    "1 if only the job's own processes are counted, and 0 if it is charged with everything on \
     its CPUs. With jobs.exact set, hwperf.job.source.reason explains a 0.";
    CPU_ENABLED = (4, 25) "cpu.enabled" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time for which the job's CPUs have been measured",
    "Elapsed time, however many CPUs the job has. It stands still under the lock, and while the \
     job has no CPU to be charged with. Divide the job's counts by it.";
    CYCLES = (4, 26) "cpu.cycles" [JOBS] U64 Counter Unit::COUNT,
    "Core cycles charged to the job",
    "The job's part of hwperf.cpu.cycles, since it appeared.";
    INSTRUCTIONS = (4, 27) "cpu.instructions" [JOBS] U64 Counter Unit::COUNT,
    "Instructions charged to the job",
    "The job's part of hwperf.cpu.instructions, since it appeared.";
    REF_CYCLES = (4, 28) "cpu.ref_cycles" [JOBS] U64 Counter Unit::COUNT,
    "Reference cycles charged to the job",
    "The job's part of hwperf.cpu.ref_cycles, since it appeared.";
    FLOPS = (4, 29) "cpu.flops" [JOBS] U64 Counter Unit::COUNT,
    "Floating-point operations charged to the job",
    "The job's part of hwperf.cpu.flops, since it appeared.";
    CPU_TIME = (4, 30) "cpu.time" [JOBS] U64 Counter Unit::NANOSECONDS,
    "CPU time that the job has used",
    "User and system time since its start, from its cgroup. Neither the lock, shared CPUs nor a \
     restart of the agent affect it. Under cgroup v1 it needs a cgroup in the cpuacct hierarchy.";
    IPC_ENABLED = (4, 31) "cpu.ipc_enabled" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time for which the job's cycles and instructions have been measured",
    "As hwperf.job.cpu.enabled, for the ipc preset alone.";
    FLOPS_ENABLED = (4, 32) "cpu.flops_enabled" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time for which the job's floating-point operations have been measured",
    "As hwperf.job.cpu.enabled, for the flops preset alone. Divide hwperf.job.cpu.flops by it.";
    CPU_GRANTED = (4, 33) "cpu.granted" [JOBS] U32 Instant Unit::COUNT,
    "Number of CPUs that the scheduler gave to the job on this node",
    "The size of a cpuset of its own, else what the prolog or its first task was told. No value if \
     it is not known.";
    CPU_CORES = (4, 34) "cpu.cores" [JOBS] U32 Instant Unit::COUNT,
    "Number of physical cores on which the job's granted CPUs lie",
    "Fewer than hwperf.job.cpu.granted if the job has several threads of a core. No value on a \
     node with SMT unless it is known which CPUs the job was granted.";
    SCALAR_FLOPS = (4, 35) "cpu.scalar_flops" [JOBS] U64 Counter Unit::COUNT,
    "Floating-point operations of scalar instructions charged to the job",
    "The job's part of hwperf.cpu.scalar_flops, since it appeared. The rest of \
     hwperf.job.cpu.flops was done by vector instructions.";

    TOPDOWN_ENABLED = (4, 110) "cpu.topdown.enabled" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time for which the job's pipeline slots have been measured",
    "As hwperf.job.cpu.enabled, for the topdown preset alone.";
    SLOTS = (4, 111) "cpu.topdown.slots" [JOBS] U64 Counter Unit::COUNT,
    "Pipeline slots charged to the job",
    "The job's part of hwperf.cpu.topdown.slots, since it appeared.";
    RETIRING = (4, 112) "cpu.topdown.retiring" [JOBS] U64 Counter Unit::COUNT,
    "The job's pipeline slots that did useful work",
    "The job's part of hwperf.cpu.topdown.retiring, since it appeared.";
    BAD_SPECULATION = (4, 113) "cpu.topdown.bad_speculation" [JOBS] U64 Counter Unit::COUNT,
    "The job's pipeline slots wasted on wrong guesses",
    "The job's part of hwperf.cpu.topdown.bad_speculation, since it appeared.";
    FRONTEND_BOUND = (4, 114) "cpu.topdown.frontend_bound" [JOBS] U64 Counter Unit::COUNT,
    "The job's pipeline slots left empty by the front end",
    "The job's part of hwperf.cpu.topdown.frontend_bound, since it appeared.";
    BACKEND_BOUND = (4, 115) "cpu.topdown.backend_bound" [JOBS] U64 Counter Unit::COUNT,
    "The job's pipeline slots stalled by the back end",
    "The job's part of hwperf.cpu.topdown.backend_bound, since it appeared.";
    MEMORY_BOUND = (4, 116) "cpu.topdown.memory_bound" [JOBS] U64 Counter Unit::COUNT,
    "The job's pipeline slots stalled by caches and memory",
    "The job's part of hwperf.cpu.topdown.memory_bound, since it appeared.";
    FETCH_LATENCY = (4, 117) "cpu.topdown.fetch_latency" [JOBS] U64 Counter Unit::COUNT,
    "The job's pipeline slots left empty while instructions were awaited",
    "The job's part of hwperf.cpu.topdown.fetch_latency, since it appeared.";
    BRANCH_MISPREDICTS = (4, 118) "cpu.topdown.branch_mispredicts" [JOBS] U64 Counter Unit::COUNT,
    "The job's pipeline slots wasted on mispredicted branches",
    "The job's part of hwperf.cpu.topdown.branch_mispredicts, since it appeared.";
    HEAVY_OPERATIONS = (4, 119) "cpu.topdown.heavy_operations" [JOBS] U64 Counter Unit::COUNT,
    "The job's pipeline slots that retired instructions of several operations",
    "The job's part of hwperf.cpu.topdown.heavy_operations, since it appeared.";

    GPU_LIST = (4, 40) "gpu.list" [JOBS] String Instant Unit::NONE,
    "GPUs that the job holds",
    "Instance names, such as gpu0,gpu3: those that jobs.gpu_mapping_dir gives to the job, and \
     those on which it has a process. No value while the GPUs cannot be read.";
    GPU_COUNT = (4, 41) "gpu.count" [JOBS] U32 Instant Unit::COUNT,
    "Number of GPUs that the job holds",
    "The length of hwperf.job.gpu.list, shared GPUs included.";
    GPU_SHARED = (4, 42) "gpu.shared" [JOBS] U32 Instant Unit::COUNT,
    "Number of the job's GPUs that it does not hold alone",
    "Another job holds them too, or the job has only a MIG instance of them. Their busy time and \
     energy are charged to no job.";
    GPU_SHARED_TIME = (4, 43) "gpu.shared_time" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time for which the job has shared a GPU",
    "It moves while hwperf.job.gpu.shared is above 0.";
    GPU_ENABLED = (4, 44) "gpu.enabled" [JOBS] U64 Counter Unit::MICROSECONDS,
    "Time for which the job's GPUs have been measured",
    "Summed over the GPUs that it held alone, so hwperf.job.gpu.busy_time divided by it is their \
     mean utilisation. The lock does not stop it.";
    GPU_BUSY_TIME = (4, 45) "gpu.busy_time" [JOBS] U64 Counter Unit::MICROSECONDS,
    "GPU busy time charged to the job",
    "Time with a kernel running, summed over the GPUs that the job held alone.";
    GPU_ENERGY = (4, 46) "gpu.energy" [JOBS] U64 Counter Unit::MILLIJOULES,
    "GPU energy charged to the job",
    "All that the boards drew, idle power included, while the job held them alone.";
    GPU_MEMORY = (4, 47) "gpu.memory.used" [JOBS] U64 Instant Unit::MIB,
    "GPU memory that the job's processes hold",
    "Summed over all GPUs, shared ones too.";
    GPU_MEMORY_PEAK = (4, 48) "gpu.memory.peak" [JOBS] U64 Instant Unit::MIB,
    "Most GPU memory that the job has been seen to hold",
    "The largest sample of hwperf.job.gpu.memory.used. A brief peak may fall between samples.";
    GPU_RESERVED = (4, 49) "gpu.reserved" [JOBS] String Instant Unit::NONE,
    "GPUs that the scheduler has given to the job",
    "Those of hwperf.job.gpu.list that the mapping directory names, which the Slurm prolog keeps.";
    GPU_OPENED = (4, 50) "gpu.opened" [JOBS] String Instant Unit::NONE,
    "GPUs on which the job has ever had a process",
    "A reserved GPU that is not among them has not been used, unless by a process that lived for \
     less than gpu.interval. No value if a GPU's processes cannot be listed.";
    GPU_HELD = (4, 51) "gpu.held" [HOLDINGS] U32 Instant Unit::NONE,
    "1 for each GPU or MIG instance that a job holds",
    "As hwperf.job.gpu.list, for clients that take no strings, such as Prometheus. An instance such \
     as job_7.gpu2.gi1 has the labels \"jobid\", \"gpu\" and, on MIG, \"gpu_instance\".";
    GPU_GRANTED = (4, 52) "gpu.granted" [JOBS] U32 Instant Unit::COUNT,
    "Number of GPUs that the scheduler gave to the job on this node",
    "A MIG instance counts as one. No value if it is not known: the job then holds a GPU only \
     while it has a process on it.";
    GPU_MIG = (4, 53) "gpu.mig" [JOBS] String Instant Unit::NONE,
    "MIG instances that the job holds",
    "Instance names of hwperf.mig, with commas between them. No value if it holds none.";

    MEMORY = (4, 60) "memory.used" [JOBS] U64 Instant Unit::BYTES,
    "Memory that the job uses",
    "What its cgroup is charged with, cached files included. Under cgroup v1 it needs a cgroup in \
     the memory hierarchy.";
    MEMORY_PEAK = (4, 61) "memory.peak" [JOBS] U64 Instant Unit::BYTES,
    "Most memory that the job has used",
    "The kernel's own record. Under cgroup v2 before Linux 5.19 there is none, and it is the \
     largest reading of hwperf.job.memory.used.";
    MEMORY_LIMIT = (4, 62) "memory.limit" [JOBS] U64 Instant Unit::BYTES,
    "Memory that the job may use",
    "The hard limit of its own cgroup. No value if it has none.";
    RESIDENT = (4, 63) "memory.resident" [JOBS] U64 Instant Unit::BYTES,
    "Anonymous and shared memory that the job holds",
    "The part of hwperf.job.memory.used that the kernel cannot free by dropping cached files. \
     Files in tmpfs count as shared memory.";
    RESIDENT_PEAK = (4, 64) "memory.resident_peak" [JOBS] U64 Instant Unit::BYTES,
    "Most anonymous and shared memory that the job has been seen to hold",
    "The largest sample of hwperf.job.memory.resident since hwperf.job.appeared. The kernel keeps \
     no such peak, so a brief one may fall between samples. One is taken at each fetch, and \
     whenever the job's CPU time has grown by a fiftieth. No value until one is above 0.";
    OOM_KILLS = (4, 65) "memory.oom_kills" [JOBS] U64 Counter Unit::COUNT,
    "The job's processes that the kernel has killed for lack of memory",
    "At the job's limit or the node's. Cgroup v1 forgets a kill with the step in which it \
     happened, so there it lacks those of a step that was removed before it could be read.";

    CPU_WAIT = (4, 100) "wait.cpu" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time in which some task of the job was waiting for a CPU",
    "The total of \"some\" in its cgroup's cpu.pressure, which grows no faster than elapsed time. \
     No value without cgroup v2, or if the kernel keeps no pressure stall information.";
    IO_WAIT = (4, 101) "wait.io" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time in which some task of the job was waiting for I/O",
    "As hwperf.job.wait.cpu, from io.pressure. A network file system may let a task wait in ways \
     that the kernel does not count.";
    MEMORY_WAIT = (4, 102) "wait.memory" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time in which some task of the job was waiting for memory",
    "As hwperf.job.wait.cpu, from memory.pressure: the time spent on reclaiming memory, and on \
     reading back what had lately been evicted or swapped out.";

    SOCKETS = (4, 70) "uncore.sockets" [JOBS] U32 Instant Unit::COUNT,
    "Number of sockets that the job has to itself",
    "Those on which it may run, if no other job may run on any of them, and else 0. It is charged \
     with their memory traffic and energy.";
    TRAFFIC_ENABLED = (4, 71) "uncore.memory.enabled" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time for which the job's memory traffic has been measured",
    "Elapsed time, which stands still under the lock and while the job has no socket to itself.";
    TRAFFIC_READ = (4, 72) "uncore.memory.read" [JOBS] U64 Counter Unit::BYTES,
    "Bytes read from DRAM by the job's sockets",
    "hwperf.uncore.memory.read of the sockets that the job has had to itself.";
    TRAFFIC_WRITE = (4, 73) "uncore.memory.write" [JOBS] U64 Counter Unit::BYTES,
    "Bytes written to DRAM by the job's sockets",
    "hwperf.uncore.memory.write of the sockets that the job has had to itself.";
    TRAFFIC_TOTAL = (4, 74) "uncore.memory.total" [JOBS] U64 Counter Unit::BYTES,
    "Bytes moved to and from DRAM by the job's sockets",
    "hwperf.uncore.memory.total of the sockets that the job has had to itself.";
    ENERGY_ENABLED = (4, 75) "uncore.energy.enabled" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time for which the energy of the job's sockets has been measured",
    "Elapsed time, which stands still while the job has no socket to itself, and under the lock \
     unless lock.keep_energy is set.";
    ENERGY_PACKAGE = (4, 76) "uncore.energy.package" [JOBS] U64 Counter Unit::MICROJOULES,
    "Energy used by the job's processor packages",
    "hwperf.uncore.energy.package of the sockets that the job has had to itself.";
    ENERGY_DRAM = (4, 77) "uncore.energy.dram" [JOBS] U64 Counter Unit::MICROJOULES,
    "Energy used by the memory of the job's sockets",
    "hwperf.uncore.energy.dram of the sockets that the job has had to itself.";
    SOCKET_SHARED_TIME = (4, 78) "uncore.shared_time" [JOBS] U64 Counter Unit::NANOSECONDS,
    "Time for which the job has shared a socket with another",
    "It is charged with no memory traffic or energy meanwhile, so those are only a part of what it \
     used unless this is 0.";

    ENDED_COUNT = (4, 500) "ended.count" U32 Instant Unit::COUNT,
    "Ended jobs whose totals are being served",
    "Each run that has ended within jobs.keep_ended is an instance, named NAME@START. They outlast \
     a restart of the agent and a reboot.";
    ENDED_DROPPED = (4, 501) "ended.dropped" U64 Counter Unit::COUNT,
    "Ended jobs whose totals were dropped early",
    "When more than 4,096 jobs end within jobs.keep_ended, or fewer with very many events, the \
     oldest go first. Those that no logger had fetched are lost.";
    END = (4, 502) "ended.end" [ENDED] Double Instant Unit::SECONDS,
    "When the job ended",
    "The time of its epilog, or else at which its cgroup went, or was found empty if it was \
     abandoned; since the epoch. No value if it ended while no agent ran.";
    UNREAD_TIME = (4, 503) "ended.unread_time" [ENDED] U64 Instant Unit::NANOSECONDS,
    "Time that the job's CPU time and memory peak may lack",
    "0 if its cgroup was read after its last process had ended. Otherwise the scheduler removed \
     the cgroup first, or while no agent ran, and this is the time since the last reading.";
    EVENTS_ENABLED = (4, 504) "ended.event.all.enabled" [ENDED] U64 Instant Unit::NANOSECONDS,
    "Time for which all events were measured for the ended job",
    "The least of the final values of hwperf.job.event.NAME.enabled.";
}
