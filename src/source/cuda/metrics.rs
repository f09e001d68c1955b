//! The table of `hwperf.cuda` metrics. Rows may be added, but never changed.

use crate::metric::{Indom, Unit, metrics};

pub const THREADS: Indom = Indom(80);
pub const PROCESSES: Indom = Indom(81);

metrics! {
    pub fn fixed_metrics() under "hwperf.cuda.";

    STATE = (6, 0) "source.state" String Instant Unit::NONE,
    "Whether CUDA programs can hand in their GPU time",
    "One of ok, starting, degraded, absent, failed and off, as for hwperf.source.state. It is \
     absent while no traced program is listed, as on a node without an NVIDIA GPU.";
    REASON = (6, 1) "source.reason" String Instant Unit::NONE,
    "Why no GPU time by thread is served, or not all of it",
    "One line that names the cause of hwperf.cuda.source.state.";
    REFUSED = (6, 2) "refused" U64 Counter Unit::COUNT,
    "Programs that the agent has turned away",
    "Those that started under the lock, were over a quota, or did not follow the protocol. Each \
     is told why.";
    DROPPED = (6, 3) "dropped" U64 Counter Unit::COUNT,
    "Traced programs whose totals did not fit",
    "Those with thread names that were over a quota, and ended ones that made room for others \
     before every connected client of hwperf.cuda.thread.kernel_time had fetched their last totals.";

    KERNEL_TIME = (6, 10) "thread.kernel_time" [THREADS] U64 Counter Unit::NANOSECONDS,
    "GPU time of the kernels and graphs that threads of one name launched",
    "From the GPU's timestamps, added when the work has finished. Streams overlap, so it can rise \
     faster than time passes. Where the label \"method\" is events, it is the time of the spans \
     of that name, with any gaps in them. Divide it by hwperf.cuda.thread.enabled.";
    COPY_TIME = (6, 11) "thread.copy_time" [THREADS] U64 Counter Unit::NANOSECONDS,
    "GPU time of the copies that threads of one name asked for",
    "Memsets count too. Those inside a graph are part of hwperf.cuda.thread.kernel_time. No value \
     for spans.";
    KERNELS = (6, 12) "thread.kernels" [THREADS] U64 Counter Unit::COUNT,
    "Kernel launches by threads of one name",
    "Counted when they have finished. A span counts as one, and so does a graph from CUDA 12.5.";
    THREAD_ENABLED = (6, 13) "thread.enabled" [THREADS] U64 Counter Unit::NANOSECONDS,
    "Time for which a thread name has been traced",
    "Since its first launch. It moves twice a second, together with the other counters, and \
     stands still once the process has ended. The lock does not stop it.";
    THREAD_JOB = (6, 14) "thread.job" [THREADS] String Instant Unit::NONE,
    "The job that the threads' process belongs to",
    "The same as hwperf.cuda.proc.job of their process.";
    LONGEST_KERNEL = (6, 15) "thread.longest_kernel" [THREADS] U64 Instant Unit::NANOSECONDS,
    "Longest kernel of threads of one name since the client's last fetch",
    "The longest of those that hwperf.cuda.thread.kernels has gained since the same client last \
     fetched this metric, or 0 if it has gained none. A client's first fetch covers the last \
     minute. So no kernel falls between a logger's samples, whoever else fetches. No value for a \
     program with the library of release 0.2.";

    BUSY_TIME = (6, 20) "proc.busy_time" [PROCESSES] U64 Counter Unit::NANOSECONDS,
    "Time for which a traced process had work running on a GPU",
    "The union of its kernels, graphs and copies, on all streams and GPUs, so overlaps count \
     once. Divide it by hwperf.cuda.proc.enabled. No value if the process only times spans.";
    UNATTRIBUTED = (6, 21) "proc.unattributed_time" [PROCESSES] U64 Counter Unit::NANOSECONDS,
    "GPU time of a traced process that was charged to no thread",
    "Work whose launch was not seen, or was forgotten because hundreds of thousands more were \
     unfinished. No value if the process only times spans.";
    LOST = (6, 22) "proc.lost" [PROCESSES] U64 Counter Unit::COUNT,
    "Records and spans of a traced process that were lost",
    "CUPTI dropped them, or they had no times, or were unfinished at the exit. The other counters \
     lack that work.";
    PROCESS_ENABLED = (6, 23) "proc.enabled" [PROCESSES] U64 Counter Unit::NANOSECONDS,
    "Time for which a process has been traced",
    "Since it began to use CUDA, or since its first span. It stands still once the process has \
     ended. The lock does not stop it.";
    RUNNING = (6, 24) "proc.running" [PROCESSES] U32 Instant Unit::NONE,
    "Whether a traced process is still running",
    "0 once it has ended or crashed. Its last totals are then served for cuda.keep_ended.";
    PROCESS_JOB = (6, 25) "proc.job" [PROCESSES] String Instant Unit::NONE,
    "The job that a traced process belongs to",
    "The hwperf.job.id of the job whose cgroup it was in when it began to use CUDA, or else of its \
     owner's only job on the node at that time. No value if there was neither.";
    JOB_SOURCE = (6, 26) "proc.job_source" [PROCESSES] String Instant Unit::NONE,
    "How a traced process's job was found",
    "cgroup if the process was in the job, and owner if it was in none and its user had only that \
     job on the node, as after an ssh login. No value if it belongs to no job.";
}
