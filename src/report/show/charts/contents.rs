//! Which charts a run gets, and their rows.

use std::collections::BTreeSet;

use super::chart::{Chart, ChartForm, MOST_ROWS};
use super::frame::{ChartFrame, ChartRow};
use crate::report::account::Account;
use crate::report::account::Quantity::{self, *};
use crate::report::read::CHART_BINS;
use crate::report::run::{NodeRun, PartKind, Run};
use crate::report::series::{FINE_BINS, TimeGrid, TimeSeries};
use crate::report::show::parts::LAYOUTS;

const MOST_EVENTS: usize = 12;
const MOST_CORE_MAPS: usize = 4;

/// With their titles and units.
const CHARTED: [(Quantity, &str, &str); 22] = [
    (CpuTime, "CPU load", "%"),
    (HostCpuTime, "CPU load", "%"),
    (GpuBusy, "GPU load", "%"),
    (Flops, "Arithmetic", "FLOP/s"),
    (Ipc, "Instructions per cycle", "IPC"),
    (ResidentMemory, "Resident memory", "B"),
    (Memory, "Memory with page cache", "B"),
    (HostMemory, "Memory in use", "B"),
    (MemoryTraffic, "Memory traffic", "B/s"),
    (SmActive, "GPU SM activity", "%"),
    (TensorActive, "GPU tensor activity", "%"),
    (DramActive, "GPU memory activity", "%"),
    (GpuMemory, "GPU memory in use", "B"),
    (GpuEnergy, "Power of a GPU", "W"),
    (GpuClock, "GPU clock", "Hz"),
    (CpuEnergy, "CPU power", "W"),
    (DramEnergy, "DRAM power", "W"),
    (BoardEnergy, "Board power", "W"),
    (Voltage, "Supply voltage", "V"),
    (Temperature, "Temperature", "°C"),
    (FanSpeed, "Fan speed", "rpm"),
    (MemoryControllerLoad, "Memory controller load", "%"),
];
/// These are charted only if some node's mean is above the number.
const TROUBLES: [((Quantity, &str, &str), f64); 5] = [
    ((IoWait, "Waiting for I/O", "%"), 0.01),
    ((CpuWait, "Waiting for a CPU", "%"), 0.01),
    ((MemoryWait, "Waiting for memory", "%"), 0.01),
    ((BoardThrottle, "Throttled by heat", "%"), 0.0),
    ((HostSwap, "Swap in use", "B"), 0.0),
];
const MAPPED: [(PartKind, Quantity, &str, &str); 5] = [
    (PartKind::CudaThread, KernelTime, "GPU time by thread", "%"),
    (PartKind::CudaThread, LongestKernel, "Longest kernel by thread", "s"),
    (PartKind::Engine, EngineBusy, "Engine load", "%"),
    (PartKind::Rail, BoardEnergy, "Power by rail", "W"),
    (PartKind::Zone, Temperature, "Temperature by zone", "°C"),
];

struct Contents<'a> {
    run: &'a Run,
    frame: ChartFrame,
    /// The nodes and GPUs that findings name.
    named: &'a BTreeSet<&'a str>,
}

pub fn charts(run: &Run, named: &BTreeSet<&str>) -> Vec<Chart> {
    if run.span.seconds() == 0.0 {
        return Vec::new();
    }
    let bins = if run.job.is_none() && run.nodes.len() == 1 { FINE_BINS } else { CHART_BINS };
    let frame = ChartFrame { span: run.span, grid: TimeGrid::over(run.span, bins) };
    let contents = Contents { run, frame, named };
    let events = BTreeSet::from_iter(run.nodes.iter().flat_map(|node| &node.events));
    let events = events.into_iter().map(|name| (Event(name.as_str().into()), &**name, "/s"));
    let troubles = TROUBLES.into_iter().filter_map(|(charted, least)| {
        let is_troubled = |node: &NodeRun| node.account.rate(charted.0.clone()) > Some(least);
        run.nodes.iter().any(is_troubled).then_some(charted)
    });
    // Charts with the same rows are of one height, so they go side by side.
    let (mut of_gpus, mut of_nodes) = (Vec::new(), Vec::new());
    for (quantity, title, unit) in
        CHARTED.into_iter().chain(troubles).chain(events.take(MOST_EVENTS))
    {
        let gpus = contents.part_rows(PartKind::Gpu, &quantity);
        let (charts, noun, rows) = match gpus.len() {
            1..=MOST_ROWS => (&mut of_gpus, "GPU", gpus),
            _ => (&mut of_nodes, "node", contents.node_rows(&quantity)),
        };
        let form = ChartForm::Band { noun, limit: contents.limit(&quantity) };
        charts.extend(Chart::new(&frame, [title, unit], form, rows));
    }
    let maps = MAPPED.into_iter().filter_map(|(kind, quantity, title, unit)| {
        let form = ChartForm::Map { caption: "", most_rows: MOST_ROWS };
        Chart::new(&frame, [title, unit], form, contents.part_rows(kind, &quantity))
    });
    // The first of those of nodes is the CPU load, which the maps of the cores explain.
    let others = of_nodes.split_off(of_nodes.len().min(1));
    [of_gpus, of_nodes, contents.core_maps(), others].into_iter().flatten().chain(maps).collect()
}

/// A counter's series, unless the level behind it was logged more often.
fn finest_series<'a>(account: &'a Account, quantity: &Quantity) -> Option<&'a TimeSeries> {
    let level = match quantity {
        GpuBusy => account.series(&GpuLoad),
        EngineBusy => account.series(&EngineLoad),
        BoardEnergy => account.series(&BoardPower),
        _ => None,
    };
    let own = account.series(quantity);
    let least_count = own.map_or(0, |own| own.reading_count() * 3 / 2);
    level.filter(|level| level.reading_count() > least_count).or(own)
}

impl Contents<'_> {
    /// `place` is the row's name as findings give it.
    fn row(
        &self,
        node: &NodeRun,
        [name, place]: [&str; 2],
        account: &Account,
        quantity: &Quantity,
    ) -> Option<ChartRow> {
        let (grid, series) = (self.frame.grid, finest_series(account, quantity)?);
        let lock = match quantity {
            Ipc | Cycles | Flops | MemoryTraffic | CpuEnergy | DramEnergy | Event(_) => {
                Some(CpuLock)
            }
            _ => quantity.is_profiled().then_some(GpuLock),
        };
        let lock = lock.and_then(|lock| node.account.series(&lock)).map(|lock| lock.on(grid));
        let is_locked = |bin: usize| lock.as_ref().is_some_and(|lock| lock[bin].amount > 0.0);
        let extremes = series.extremes_on(grid);
        let values = match quantity {
            LongestKernel => extremes.iter().map(|range| range.map(|it| it[1].into())).collect(),
            _ => series.on(grid).into_iter().map(|bin| bin.rate()).collect(),
        };
        Some(ChartRow {
            name: name.into(),
            is_named: self.named.contains(place),
            values,
            extremes,
            locked: (0..grid.bins).map(is_locked).collect(),
        })
    }

    fn node_rows(&self, quantity: &Quantity) -> Vec<ChartRow> {
        let row = |node: &NodeRun| {
            let account = match quantity {
                Voltage => {
                    let supply = node.board.as_ref()?.supply.as_ref()?;
                    &node.parts(PartKind::Rail).find(|rail| rail.name == supply.rail)?.account
                }
                _ => &node.account,
            };
            self.row(node, [&node.node; 2].map(String::as_str), account, quantity)
        };
        self.run.nodes.iter().filter_map(row).collect()
    }

    fn part_rows(&self, kind: PartKind, quantity: &Quantity) -> Vec<ChartRow> {
        let mut rows = Vec::new();
        let Some(layout) = LAYOUTS.iter().find(|layout| layout.kind == kind) else { return rows };
        for node in &self.run.nodes {
            for part in layout.parts(node) {
                let place = node.place_of(part.name);
                let name = if self.run.nodes.len() == 1 { part.name } else { &place };
                rows.extend(
                    part.account.and_then(|it| self.row(node, [name, &place], it, quantity)),
                );
            }
        }
        rows
    }

    /// That of the node which came nearest to its own.
    fn limit(&self, quantity: &Quantity) -> Option<f64> {
        let fullness = |node: &NodeRun| {
            let limit = match quantity {
                Memory | ResidentMemory => node.memory_limit?,
                HostMemory => node.host_memory?,
                _ => return None,
            };
            Some((node.account.peak(quantity.clone())? / limit, limit))
        };
        Some(self.run.nodes.iter().filter_map(fullness).max_by(|a, b| a.0.total_cmp(&b.0))?.1)
    }

    /// Of the nodes that findings name, and then of those whose CPUs differ most.
    fn core_maps(&self) -> Vec<Chart> {
        let (quantity, title, unit, caption) = match self.run.job {
            Some(_) => {
                (Cycles, "Cycles by CPU", "Hz", "a faint row is a CPU that the job left idle")
            }
            None => (HostCpuTime, "Load by CPU", "%", ""),
        };
        let unevenness = |node: &NodeRun| {
            let rates =
                node.parts(PartKind::Cpu).filter_map(|cpu| cpu.account.rate(quantity.clone()));
            let rates = Vec::from_iter(rates);
            let most = rates.iter().copied().reduce(f64::max).filter(|_| rates.len() > 1)?;
            Some(rates.iter().map(|rate| most - rate).sum::<f64>() / rates.len() as f64)
        };
        let nodes = self.run.nodes.iter().filter_map(|node| Some((node, unevenness(node)?)));
        let mut nodes = Vec::from_iter(nodes);
        nodes.sort_by(|a, b| b.1.total_cmp(&a.1));
        nodes.sort_by_key(|(node, _)| !self.named.contains(&*node.node));
        let count = nodes.len();
        let map = |(node, _): (&NodeRun, f64)| {
            let rows = node.parts(PartKind::Cpu);
            let rows =
                rows.filter_map(|cpu| self.row(node, [&cpu.name, ""], &cpu.account, &quantity));
            let title = match self.run.nodes.len() {
                1 => title.into(),
                _ => format!("{title} on {}", node.node),
            };
            let form = ChartForm::Map { caption, most_rows: usize::MAX };
            let mut chart = Chart::new(&self.frame, [&title, unit], form, rows.collect())?;
            if count > MOST_CORE_MAPS {
                chart.caption +=
                    &format!(" (one of the {MOST_CORE_MAPS} least even of {count} nodes)");
            }
            Some(chart)
        };
        nodes.into_iter().take(MOST_CORE_MAPS).filter_map(map).collect()
    }
}
