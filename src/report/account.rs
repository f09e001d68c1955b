//! What was measured of a job, a node or a GPU, in base units.

use serde::{Deserialize, Serialize};

use super::series::{TimeBin, TimeSeries, TimeSpan};

/// Each is an amount and a base to divide it by. Unless said, the base is the time for which the
/// amount was measured, so a lock never dilutes a rate. A level's amount is its integral over time.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Quantity {
    /// Over the physical core-seconds that were granted, pauses between steps included, and without
    /// the time that was suspended or unread. The base is 0 where the grant is not known. A job
    /// that uses several threads of a core has more than its base. Its series has no readings
    /// while the job is suspended.
    CpuTime,
    /// Instructions over cycles.
    Ipc,
    Cycles,
    Flops,
    /// Over all FLOPs.
    ScalarFlops,
    /// The pipeline's slots, which are the base of the eight below.
    Slots,
    Retiring,
    BadSpeculation,
    FrontendBound,
    BackendBound,
    HeavyOperations,
    BranchMispredicts,
    FetchLatency,
    MemoryBound,
    /// All that the cgroup is charged with, the page cache too.
    Memory,
    ResidentMemory,
    OomKills,
    /// The time for which some task waited. The base of these three is the job's time, without
    /// pauses and without the time that was suspended or unread.
    CpuWait,
    IoWait,
    MemoryWait,
    MemoryTraffic,
    CpuEnergy,
    DramEnergy,
    /// The time for which the core counters ran.
    Counted,
    CpuLock,
    CpuShared,
    /// The time for which the job shared a socket. Unless it is 0, `MemoryTraffic`, `CpuEnergy` and
    /// `DramEnergy` are only a part of the job's.
    SocketShared,
    /// The time for which the scheduler had suspended the job.
    Suspended,

    /// The base of this and the other GPU quantities is summed over the GPUs. That of a job's
    /// `GpuBusy` is without the time for which it was suspended.
    GpuBusy,
    GpuEnergy,
    GpuMemory,
    GpuClock,
    SmActive,
    TensorActive,
    Fp64Active,
    Fp32Active,
    Fp16Active,
    DramActive,
    Temperature,
    ThermalThrottle,
    PowerThrottle,
    Xids,
    EccErrors,
    /// 1 while the GPU answers.
    Available,
    GpuLock,
    GpuShared,

    /// Of a Jetson module, or one of its rails.
    BoardEnergy,
    MemoryControllerLoad,
    Overcurrent,
    /// Of a DLA or a video engine, or of a thread on the DLAs.
    EngineBusy,
    /// Of a process on a Jetson's GPU.
    ResidentTime,
    /// These three are the levels behind `GpuBusy`, `EngineBusy` and `BoardEnergy`. A robot logs
    /// them more often than those counters.
    GpuLoad,
    EngineLoad,
    BoardPower,
    /// Of a rail.
    Voltage,
    /// The time for which heat lowered some clock of a Jetson.
    BoardThrottle,
    /// Of a cooling device, in its own steps.
    ThrottleState,
    FanSpeed,

    /// These three are of the whole machine, from PCP's own metrics. The base of the first is
    /// summed over the CPUs, and the second is what is not available to programs.
    HostCpuTime,
    HostMemory,
    HostSwap,

    KernelTime,
    CopyTime,
    Kernels,
    LongestKernel,
    LostRecords,

    /// These three become a [`Caveat`](super::run::Caveat), and are in no run's account.
    DroppedJobs,
    DroppedThreads,
    /// The time for which an event really had a counter, by its name. The presets have none.
    Scheduled(Box<str>),

    /// An event of the config, by name.
    Event(Box<str>),
}

impl Quantity {
    pub fn is_core_count(&self) -> bool {
        matches!(self, Self::Cycles | Self::Flops | Self::Event(_))
    }

    /// Whether it is a time that the kernel adds up for the job's cgroup.
    pub fn is_cgroup_time(&self) -> bool {
        matches!(self, Self::CpuTime | Self::CpuWait | Self::IoWait | Self::MemoryWait)
    }

    /// Whether it comes from the GPU's profiling fields, which the lock pauses.
    pub fn is_profiled(&self) -> bool {
        use Quantity::*;
        matches!(self, SmActive | TensorActive | Fp64Active | Fp32Active | Fp16Active | DramActive)
    }
}

/// What a quantity did between two samples.
#[derive(Clone, Debug)]
pub struct Increment {
    pub quantity: Quantity,
    pub during: TimeSpan,
    pub amount: f64,
    pub base: f64,
    /// Of a level, at the second sample.
    pub level: Option<f64>,
    /// Across a lock, a restart or missing samples the amount is known, but not when it arose.
    pub is_placed: bool,
}

impl Increment {
    /// Whether nothing was measured in it.
    pub fn is_empty(&self) -> bool {
        self.amount == 0.0 && self.base == 0.0 && self.level.is_none()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub amount: f64,
    pub base: f64,
    pub peak: Option<f64>,
    pub series: Option<Box<TimeSeries>>,
}

impl Tally {
    pub fn rate(&self) -> Option<f64> {
        (self.base > 0.0).then(|| self.amount / self.base)
    }

    fn add(&mut self, amount: f64, base: f64, level: Option<f64>) {
        self.amount += amount;
        self.base += base;
        self.peak = self.peak.into_iter().chain(level).reduce(f64::max);
    }
}

/// A quantity that was never measured is not in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account(Vec<(Quantity, Tally)>);

impl Account {
    pub fn get(&self, quantity: &Quantity) -> Option<&Tally> {
        self.iter().find(|(known, _)| *known == quantity).map(|(_, tally)| tally)
    }

    pub fn remove(&mut self, quantities: &[Quantity]) {
        self.0.retain(|(known, _)| !quantities.contains(known));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Quantity, &Tally)> {
        self.0.iter().map(|(quantity, tally)| (quantity, tally))
    }

    pub fn amount(&self, quantity: Quantity) -> Option<f64> {
        Some(self.get(&quantity)?.amount)
    }

    pub fn base(&self, quantity: Quantity) -> Option<f64> {
        Some(self.get(&quantity)?.base)
    }

    pub fn rate(&self, quantity: Quantity) -> Option<f64> {
        self.get(&quantity)?.rate()
    }

    pub fn peak(&self, quantity: Quantity) -> Option<f64> {
        self.get(&quantity)?.peak
    }

    pub fn series(&self, quantity: &Quantity) -> Option<&TimeSeries> {
        self.get(quantity)?.series.as_deref()
    }

    fn tally(&mut self, quantity: &Quantity) -> &mut Tally {
        let index = self.0.iter().position(|(known, _)| known == quantity).unwrap_or_else(|| {
            self.0.push((quantity.clone(), Tally::default()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }

    /// Keeps a series of up to `most_bins` bins, or none.
    pub fn add(&mut self, increment: &Increment, most_bins: Option<usize>) {
        let &Increment { during, amount, base, level, is_placed, .. } = increment;
        if increment.is_empty() {
            return;
        }
        let tally = self.tally(&increment.quantity);
        tally.add(amount, base, level);
        if let Some(most_bins) = most_bins.filter(|_| is_placed && base > 0.0) {
            let reading = TimeBin::from([amount, base, during.seconds()].map(|part| part as f32));
            match &mut tally.series {
                Some(series) => series.add(during, reading),
                None => tally.series = Some(Box::new(TimeSeries::new(during, reading, most_bins))),
            }
        }
    }

    /// Multiplies a quantity's base. With 0 it has no rate, and so no series.
    pub(super) fn scale_base(&mut self, quantity: &Quantity, factor: f64) {
        for (_, tally) in self.0.iter_mut().filter(|(known, _)| known == quantity) {
            tally.base *= factor;
            tally.series.take_if(|_| factor == 0.0);
            tally.series.iter_mut().for_each(|series| series.scale_base(factor as f32));
        }
    }

    /// Takes out the quantities that `is_taken` picks.
    pub(super) fn take(&mut self, is_taken: fn(&Quantity) -> bool) -> Self {
        Self(self.0.extract_if(.., |(quantity, _)| is_taken(quantity)).collect())
    }

    /// Adds what came before or after it.
    pub fn merge(&mut self, other: Self) {
        for (quantity, theirs) in other.0 {
            let tally = self.tally(&quantity);
            tally.add(theirs.amount, theirs.base, theirs.peak);
            match (&mut tally.series, theirs.series) {
                (Some(series), Some(theirs)) => series.merge(&theirs),
                (ours @ None, theirs) => *ours = theirs,
                _ => {}
            }
        }
    }
}
