//! A Jetson's model and power modes, its supply's deepest sag, and when it first throttled.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use crate::pcp::client::archive::LoggedValue;
use crate::report::account::Quantity;
use crate::report::board::{BoardRecord, PowerMode, Supply, VoltageSag};
use crate::report::read::node::hardware::HardwareIncrement;
use crate::report::read::node::sample::LoggedSample;
use crate::report::series::TimeSpan;
use crate::source::jetson::INPUT_RAILS;

/// A sag is measured from the median of up to so many readings, of up to this long before.
const BASELINE_READINGS: usize = 60;
const BASELINE_SECONDS: f64 = 200.0;

#[derive(Default)]
pub struct BoardReader {
    is_found: bool,
    record: BoardRecord,
    rails: BTreeMap<Rc<str>, RailVoltage>,
}

fn text(sample: &LoggedSample, name: &str) -> Option<String> {
    Some(match sample.named(name).next()?.1 {
        LoggedValue::Text(text) => String::from_utf8_lossy(text).into(),
        LoggedValue::Number(number) => format!("number {number}"),
    })
}

impl BoardReader {
    pub fn is_found(&self) -> bool {
        self.is_found
    }

    /// `increments` are those of the same sample.
    pub fn read(&mut self, sample: &LoggedSample, increments: &[HardwareIncrement]) {
        let record = &mut self.record;
        record.model = record.model.take().or_else(|| text(sample, "jetson.board.model"));
        let mode = text(sample, "jetson.power.mode.name");
        if let Some(name) = mode.or_else(|| text(sample, "jetson.power.mode.id"))
            && record.power_modes.last().is_none_or(|last| last.name != name)
        {
            record.power_modes.push(PowerMode { name, since: sample.time });
        }
        for HardwareIncrement { part, increment, .. } in increments {
            use Quantity::*;
            let time = increment.during.end;
            match (&increment.quantity, part, increment.level) {
                (Voltage, Some((_, rail)), Some(volts)) => {
                    self.rails.entry(rail.clone()).or_default().add(time, volts);
                }
                (ThrottleState, _, Some(state)) if state > 0.0 => {
                    record.first_throttled.get_or_insert(time);
                }
                (BoardEnergy | BoardThrottle | GpuLoad | ThrottleState, ..) => {}
                _ => continue,
            }
            self.is_found = true;
        }
    }

    pub fn finish(self) -> Option<Box<BoardRecord>> {
        // A module with no monitor on its input has them ahead of its regulators, so the rail
        // with the highest voltage has that of the supply.
        let rank = |(name, rail): &(Rc<str>, RailVoltage)| {
            (INPUT_RAILS.contains(&&**name), (rail.most * 1e3) as i64)
        };
        let supply = self.rails.into_iter().max_by_key(rank).map(|(name, rail)| Supply {
            rail: name.to_string(),
            least_volts: rail.least,
            most_volts: rail.most,
            deepest_sag: rail.deepest,
        });
        self.is_found.then(|| Box::new(BoardRecord { supply, ..self.record }))
    }
}

#[derive(Default)]
struct RailVoltage {
    least: f64,
    most: f64,
    /// Times and volts, the latest last.
    recent: VecDeque<(f64, f64)>,
    deepest: Option<VoltageSag>,
}

impl RailVoltage {
    fn add(&mut self, time: f64, volts: f64) {
        match self.recent.back() {
            // A copy of the archive brings each reading again.
            Some(&(last, _)) if last == time => return,
            Some(_) => (self.least, self.most) = (self.least.min(volts), self.most.max(volts)),
            None => (self.least, self.most) = (volts, volts),
        }
        if let Some(sag) = self.deepest.as_mut().filter(|sag| !sag.has_recovered) {
            sag.during.end = time;
            sag.has_recovered = volts > (sag.from_volts + sag.to_volts) / 2.0;
        }
        self.recent.retain(|&(then, _)| (0.0..=BASELINE_SECONDS).contains(&(time - then)));
        let is_deeper = |sag: &VoltageSag| sag.depth() > self.deepest.map_or(0.0, |it| it.depth());
        self.deepest = self.sag_at(time, volts).filter(is_deeper).or(self.deepest);
        if self.recent.len() == BASELINE_READINGS {
            self.recent.pop_front();
        }
        self.recent.push_back((time, volts));
    }

    fn sag_at(&self, time: f64, to_volts: f64) -> Option<VoltageSag> {
        let mut before = Vec::from_iter(self.recent.iter().map(|&(_, volts)| volts));
        let middle = (!before.is_empty()).then_some(before.len() / 2)?;
        let from_volts = *before.select_nth_unstable_by(middle, f64::total_cmp).1;
        let is_low = |reading: &&(f64, f64)| reading.1 <= (from_volts + to_volts) / 2.0;
        let start = self.recent.iter().rev().take_while(is_low).last().map_or(time, |low| low.0);
        let during = TimeSpan { start, end: time };
        (from_volts > 0.0).then_some(VoltageSag {
            from_volts,
            to_volts,
            during,
            has_recovered: false,
        })
    }
}
