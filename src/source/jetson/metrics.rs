//! The table of `hwperf.jetson` metrics. Rows may be added, but never changed.

use crate::metric::{Indom, Unit, metrics};

pub const GPUS: Indom = Indom(16);
pub const DLAS: Indom = Indom(17);
pub const ENGINES: Indom = Indom(18);
pub const RAILS: Indom = Indom(19);
pub const ZONES: Indom = Indom(20);
pub const FANS: Indom = Indom(21);
pub const ALARMS: Indom = Indom(22);
pub const PROCESSES: Indom = Indom(23);
pub const THREADS: Indom = Indom(24);
pub const THROTTLES: Indom = Indom(25);

const RPM: Unit = Unit::other("rpm");

metrics! {
    pub fn fixed_metrics() under "hwperf.jetson.";

    MODEL = (16, 0) "board.model" String Discrete Unit::NONE,
    "Name of the Jetson board",
    "The model string of the device tree. Also the label \"model\" on the board's instances.";
    SOC = (16, 1) "board.soc" String Discrete Unit::NONE,
    "Tegra chip on the board",
    "The chip named by the device tree, such as tegra234 for Orin. Also the label \"soc\".";
    L4T = (16, 2) "board.l4t" String Discrete Unit::NONE,
    "Installed Jetson Linux release",
    "The release in /etc/nv_tegra_release, such as 36.4.3. Also the label \"l4t\".";

    GPU_LOAD = (17, 0) "gpu.load" [GPUS] Double Instant Unit::PERCENT,
    "Share of recent time in which the integrated GPU had work",
    "The driver's short average at the last sample, at whatever clock the GPU then ran. It says \
     nothing of how many multiprocessors were in use. On Thor it comes from NVML. For an average \
     over a longer time, divide gpu.busy_time by gpu.enabled.";
    GPU_FREQUENCY = (17, 1) "gpu.frequency" [GPUS] U64 Instant Unit::HERTZ,
    "Clock of the integrated GPU",
    "The rate that is set, also while the GPU is off. No value until its first power-on.";
    GPU_MAX_FREQUENCY = (17, 2) "gpu.max_frequency" [GPUS] U64 Instant Unit::HERTZ,
    "Highest GPU clock now allowed",
    "The ceiling of frequency scaling, which follows the power mode.";
    GPU_POWERED = (17, 3) "gpu.powered" [GPUS] U32 Instant Unit::NONE,
    "Whether the integrated GPU is powered",
    "1 while the GPU is on, and 0 while it is rail-gated or has never been used.";
    GPU_POWERED_TIME = (17, 4) "gpu.powered_time" [GPUS] U64 Counter Unit::MICROSECONDS,
    "Time for which the GPU has been powered",
    "The kernel's count since boot. It includes the idle wait before each rail-gating.";
    GPU_BUSY_TIME = (17, 5) "gpu.busy_time" [GPUS] U64 Counter Unit::MICROSECONDS,
    "Time in which the GPU had work",
    "Taken from the GPU's cycle counters while they pass a self-check, and otherwise summed from \
     samples of gpu.load. It moves once per sample, in step with gpu.enabled.";
    GPU_ENABLED = (17, 6) "gpu.enabled" [GPUS] U64 Counter Unit::MICROSECONDS,
    "Time that gpu.busy_time covers",
    "Does not advance while the GPU's load cannot be read. Divide gpu.busy_time by it.";

    DLA_LOAD = (18, 0) "dla.load" [DLAS] Double Instant Unit::PERCENT,
    "Utilisation of a deep learning accelerator",
    "As its firmware reports it; 0 while the DLA is suspended. Needs root and L4T r35.3.1 or \
     later, and has no value otherwise.";
    DLA_FREQUENCY = (18, 1) "dla.frequency" [DLAS] U64 Instant Unit::HERTZ,
    "Core clock of a DLA",
    "Served only while the DLA is active. Needs root.";
    DLA_POWERED = (18, 2) "dla.powered" [DLAS] U32 Instant Unit::NONE,
    "Whether a DLA is powered",
    "1 from the DLA's first job until half a second after its last, and otherwise 0.";
    DLA_POWERED_TIME = (18, 3) "dla.powered_time" [DLAS] U64 Counter Unit::MICROSECONDS,
    "Time for which a DLA has been powered",
    "The kernel's count since boot, on every release and without root. This is not load: two \
     short jobs a second keep a DLA powered all the time.";
    DLA_BUSY_TIME = (18, 4) "dla.busy_time" [DLAS] U64 Counter Unit::MICROSECONDS,
    "Time in which a DLA had work",
    "Summed from samples of dla.load. It moves once per sample, in step with dla.enabled.";
    DLA_ENABLED = (18, 5) "dla.enabled" [DLAS] U64 Counter Unit::MICROSECONDS,
    "Time that dla.busy_time covers",
    "Does not advance while the DLA's load cannot be read. Divide dla.busy_time by it.";

    ENGINE_LOAD = (19, 0) "engine.load" [ENGINES] Double Instant Unit::PERCENT,
    "Utilisation of a video, image or vision engine",
    "From the engine's activity monitor, where it has one; 0 while it is suspended. For a PVA it \
     is the mean of both vector units, and needs stats_enabled to be set in debugfs.";
    ENGINE_FREQUENCY = (19, 1) "engine.frequency" [ENGINES] U64 Instant Unit::HERTZ,
    "Clock of a video, image or vision engine",
    "Served only while the engine is active. Needs root before L4T r36.";
    ENGINE_POWERED = (19, 2) "engine.powered" [ENGINES] U32 Instant Unit::NONE,
    "Whether a video, image or vision engine is powered",
    "0 while runtime power management has the engine suspended, and otherwise 1.";
    ENGINE_POWERED_TIME = (19, 3) "engine.powered_time" [ENGINES] U64 Counter Unit::MICROSECONDS,
    "Time for which a video, image or vision engine has been powered",
    "The kernel's count since boot. This is not load: an engine stays on between frames.";
    ENGINE_BUSY_TIME = (19, 4) "engine.busy_time" [ENGINES] U64 Counter Unit::MICROSECONDS,
    "Time in which a video, image or vision engine had work",
    "Summed from samples of engine.load. It moves once per sample, in step with engine.enabled.";
    ENGINE_ENABLED = (19, 5) "engine.enabled" [ENGINES] U64 Counter Unit::MICROSECONDS,
    "Time that engine.busy_time covers",
    "Does not advance while the engine's load cannot be read. Divide engine.busy_time by it.";

    EMC_LOAD = (20, 0) "emc.load" Double Instant Unit::PERCENT,
    "Share of the memory controller's cycles in use",
    "Memory activity over the present memory clock. Needs root. No value on boards that have \
     only emc.raw_activity.";
    EMC_FREQUENCY = (20, 1) "emc.frequency" U64 Instant Unit::HERTZ,
    "Clock of the external memory controller",
    "The present memory clock. Needs root, except on Thor.";
    EMC_RAW_ACTIVITY = (20, 2) "emc.raw_activity" U64 Instant Unit::NONE,
    "Memory activity as the power firmware reports it, in an unknown unit",
    "Grows with memory traffic. Its scale is not published, so compare it only with itself.";

    RAIL_POWER = (21, 0) "power.rail" [RAILS] Double Instant Unit::MILLIWATTS,
    "Power drawn on a supply rail",
    "From the board's power monitors. Some rails feed others, so use power.total, not a sum.";
    TOTAL_POWER = (21, 1) "power.total" Double Instant Unit::MILLIWATTS,
    "Power drawn by the whole module",
    "The input rail where the board has one, and on AGX Xavier and AGX Orin the sum of the rails \
     that do not feed each other. No value unless every rail in power.total_rails was read.";
    TOTAL_RAILS = (21, 2) "power.total_rails" String Discrete Unit::NONE,
    "The rails that make up power.total",
    "Their names, joined by \"+\". The setting jetson.total_rails chooses others.";
    RAIL_VOLTAGE = (21, 3) "power.voltage" [RAILS] Double Instant Unit::MILLIVOLTS,
    "Voltage of a supply rail",
    "The bus voltage at the power monitor. On the input rail it shows a sagging battery.";
    RAIL_CURRENT = (21, 4) "power.current" [RAILS] Double Instant Unit::MILLIAMPERES,
    "Current on a supply rail",
    "The current through the power monitor's shunt.";
    OVERCURRENT = (21, 5) "power.overcurrent" [ALARMS] U64 Counter Unit::COUNT,
    "Over-current events since boot",
    "Each event throttled the CPU and GPU clocks. Counted per alarm line on Orin from L4T r36.";
    MODE_ID = (21, 6) "power.mode.id" U32 Instant Unit::NONE,
    "Number of the power mode",
    "The mode that nvpmodel last set. The same number means different things on other modules.";
    MODE_NAME = (21, 7) "power.mode.name" String Instant Unit::NONE,
    "Name of the power mode",
    "What /etc/nvpmodel.conf calls the mode that is set, such as MAXN or 15W.";

    RAIL_ENERGY = (22, 0) "energy.rail" [RAILS] U64 Counter Unit::MILLIJOULES,
    "Energy drawn on a supply rail",
    "Summed from samples of power.rail, so peaks between samples are missed.";
    RAIL_ENABLED = (22, 1) "energy.rail_enabled" [RAILS] U64 Counter Unit::MICROSECONDS,
    "Time that energy.rail covers",
    "Does not advance while the rail cannot be read. Divide energy.rail by it for mean power.";
    TOTAL_ENERGY = (22, 2) "energy.total" U64 Counter Unit::MILLIJOULES,
    "Energy drawn by the whole module",
    "Summed from samples of power.total. 3,600,000 mJ are one watt-hour.";
    TOTAL_ENABLED = (22, 3) "energy.total_enabled" U64 Counter Unit::MICROSECONDS,
    "Time that energy.total covers",
    "Does not advance while power.total has no value. Divide energy.total by it for mean power.";

    TEMPERATURE = (23, 0) "temperature" [ZONES] Double Instant Unit::CELSIUS,
    "Temperature of a thermal zone",
    "No value for a zone whose part of the chip is off, or for PMIC-Die, which is a constant.";
    FAN_PWM = (23, 1) "fan.pwm" [FANS] U32 Instant Unit::NONE,
    "Drive level of a fan, from 0 to 255",
    "The pulse width that the fan is given; 255 is full speed.";
    FAN_RPM = (23, 2) "fan.rpm" [FANS] U32 Instant RPM,
    "Measured speed of a fan",
    "Revolutions per minute. No value where the tachometer is missing or switched off.";
    THROTTLE_STATE = (23, 3) "throttle.state" [THROTTLES] U32 Instant Unit::NONE,
    "How far a cooling device has lowered its clocks",
    "0 while it does not throttle, and otherwise the kernel's number of steps. Only the cooling \
     devices that lower a clock are listed, so fans and alerts are not.";
    THROTTLE_TIME = (23, 4) "throttle.time" U64 Counter Unit::MICROSECONDS,
    "Time for which heat lowered some clock of the board",
    "Summed from samples of throttle.state. It moves once per sample, in step with \
     throttle.enabled. Throttling for over-current is in power.overcurrent instead.";
    THROTTLE_ENABLED = (23, 5) "throttle.enabled" U64 Counter Unit::MICROSECONDS,
    "Time that throttle.time covers",
    "Does not advance while it is unknown whether the board throttles. Divide throttle.time by it.";

    PROC_MEMORY = (24, 0) "proc.memory" [PROCESSES] U64 Instant Unit::KIB,
    "GPU memory that a process holds",
    "All its nvmap memory, which includes camera and video buffers; a shared buffer is divided \
     among its users. Needs root. On Thor it comes from NVML.";
    PROC_CHANNELS = (24, 1) "proc.channels" [PROCESSES] U32 Instant Unit::COUNT,
    "GPU channels that a process owns",
    "Its active graphics and compute channels. Needs root; no value while the GPU is off.";
    PROC_BUSY_TIME = (24, 2) "proc.busy_time" [PROCESSES] U64 Counter Unit::MICROSECONDS,
    "GPU busy time while a process was the GPU's only user",
    "The part of gpu.busy_time in which this process owned every channel. No value while it \
     shares the GPU: see proc.busy_estimate.";
    PROC_BUSY_ESTIMATE = (24, 3) "proc.busy_estimate" [PROCESSES] U64 Counter Unit::MICROSECONDS,
    "Estimated GPU busy time of a process, shared or not",
    "proc.busy_time, plus the shared busy time split by who was resident. This overcharges a \
     process that stays resident while idle. Needs jetson.context_trace.";
    PROC_RESIDENT_TIME = (24, 4) "proc.resident_time" [PROCESSES] U64 Counter Unit::MICROSECONDS,
    "Measured time for which a process was loaded on the GPU",
    "From the GPU's own timestamps, added when the process is switched out. A resident process \
     may be idle. Needs jetson.context_trace, and covers trace.context.enabled.";
    PROC_SWITCHES = (24, 5) "proc.switches" [PROCESSES] U64 Counter Unit::COUNT,
    "Times that the GPU switched to a process",
    "Context switches seen by the trace. Needs jetson.context_trace.";
    PROC_LOAD = (24, 6) "proc.load" [PROCESSES] Double Instant Unit::PERCENT,
    "GPU utilisation of a process, as NVML reports it",
    "Only on Thor, if its driver reports utilisation by process. No value while several share \
     the GPU, since the driver then gives each sample to one of them.";
    PROC_START_TIME = (24, 7) "proc.start_time" [PROCESSES] U64 Instant Unit::MILLISECONDS,
    "When a process started, counted from boot",
    "Tells a process from an earlier one with the same pid, whose counters it does not inherit.";
    PROC_UNATTRIBUTED = (24, 8) "proc.unattributed_time" U64 Counter Unit::MICROSECONDS,
    "GPU busy time that was charged to no process",
    "The part of gpu.busy_time in which the GPU was shared and not traced, or its user unknown.";
    PROC_OMITTED = (24, 9) "proc.omitted" U32 Instant Unit::COUNT,
    "GPU processes left out because the list is full",
    "256 processes are listed: first those with channels, then those with the most memory.";

    THREAD_DLA = (25, 0) "thread.dla_time" [THREADS] U64 Counter Unit::MICROSECONDS,
    "Time that the DLAs spent on a thread's jobs",
    "Measured by the DLAs and charged to the thread that submitted. Needs jetson.job_trace.";
    THREAD_NVENC = (25, 1) "thread.nvenc_time" [THREADS] U64 Counter Unit::MICROSECONDS,
    "Time that the video encoder spent on a thread's jobs",
    "Measured by NVENC and charged to the thread that submitted. Needs jetson.job_trace.";
    THREAD_NVDEC = (25, 2) "thread.nvdec_time" [THREADS] U64 Counter Unit::MICROSECONDS,
    "Time that the video decoder spent on a thread's jobs",
    "Measured by NVDEC and charged to the thread that submitted. Needs jetson.job_trace.";
    THREAD_VIC = (25, 3) "thread.vic_time" [THREADS] U64 Counter Unit::MICROSECONDS,
    "Time that the image compositor spent on a thread's jobs",
    "Measured by VIC and charged to the thread that submitted. Needs jetson.job_trace.";
    THREAD_OFA = (25, 4) "thread.ofa_time" [THREADS] U64 Counter Unit::MICROSECONDS,
    "Time that the optical flow engine spent on a thread's jobs",
    "Measured by OFA and charged to the thread that submitted. Needs jetson.job_trace.";
    THREAD_JOBS = (25, 5) "thread.jobs" [THREADS] U64 Counter Unit::COUNT,
    "Engine jobs that were completed for a thread",
    "The jobs behind the thread's times, on all engines together. Needs jetson.job_trace.";
    THREAD_UNATTRIBUTED = (25, 6) "thread.unattributed_time" U64 Counter Unit::MICROSECONDS,
    "Engine time that was charged to no thread",
    "Jobs whose submission was lost or ambiguous, or whose thread is not among the 256 listed.";

    CONTEXT_ENABLED = (26, 0) "trace.context.enabled" U64 Counter Unit::MICROSECONDS,
    "Time for which GPU context switches were traced",
    "The trace runs only while several processes share a busy GPU, and never under the lock.";
    CONTEXT_LOST = (26, 1) "trace.context.lost" U64 Counter Unit::COUNT,
    "Context-switch records that the driver dropped",
    "Found from gaps in their sequence numbers. The time around a gap is charged to no process.";
    JOB_ENABLED = (26, 2) "trace.job.enabled" U64 Counter Unit::MICROSECONDS,
    "Time for which engine jobs were traced",
    "The time that the metrics under thread cover. Needs jetson.job_trace and L4T r36.";
    JOB_LOST = (26, 3) "trace.job.lost" U64 Counter Unit::COUNT,
    "Engine job records that were dropped or unreadable",
    "Records that the kernel's trace buffer lost, and lines that could not be decoded.";
}
