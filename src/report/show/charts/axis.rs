//! Where values and times fall on a chart, and their ticks.

use chrono::{DateTime, Local};

use crate::report::series::TimeSpan;
use crate::report::words::{self, prefix};

pub struct Tick {
    pub position: f64,
    pub label: String,
}

/// To the tenth of a pixel, which keeps the page small.
pub fn rounded(position: f64) -> f64 {
    (position * 10.0).round() / 10.0
}

/// From one round number to another.
pub struct ValueAxis {
    /// With the prefix that the labels leave out.
    pub unit: String,
    /// These two are in base units.
    pub bottom: f64,
    pub top: f64,
    divisor: f64,
    step: f64,
}

impl ValueAxis {
    /// The unit "%" is of shares.
    pub fn between(lowest: f64, highest: f64, unit: &str) -> Self {
        /// As a share of the highest value. A narrower axis would make noise look like an event.
        const LEAST_RANGE: f64 = 0.1;
        let (divisor, prefix) = match unit {
            "%" => (0.01, ""),
            "s" if highest < 1.0 => (1e-3, "m"),
            "rpm" => (1.0, ""),
            _ => prefix(highest, unit),
        };
        let highest = match highest / divisor {
            // A reading that is a little late must not stretch the axis.
            percent if unit == "%" && (100.0..105.0).contains(&percent) => 100.0,
            0.0 => 1.0,
            other => other,
        };
        let lowest = (lowest / divisor).min(highest - LEAST_RANGE * highest.abs());
        let range = highest - lowest;
        // Both ends are rounded outwards, so finer steps are needed to stay near the values.
        let most_steps = if lowest == 0.0 { 4.001 } else { 6.001 };
        let magnitude = 10_f64.powf((range / most_steps).log10().floor());
        let steps = [1.0, 2.0, 2.5, 5.0, 10.0].map(|step| step * magnitude);
        let step = steps.into_iter().find(|step| most_steps * step >= range).unwrap_or(range);
        let bottom = (lowest / step + 1e-3).floor() * step * divisor;
        let top = (highest / step - 1e-3).ceil() * step * divisor;
        Self { unit: format!("{prefix}{unit}"), bottom, top, divisor, step }
    }

    pub fn share(&self, value: f64) -> f64 {
        ((value - self.bottom) / (self.top - self.bottom)).clamp(0.0, 1.0)
    }

    pub fn label(&self, value: f64) -> String {
        ((value / self.divisor * 1e6).round() / 1e6).to_string()
    }

    /// `place` turns a share of the axis into a position.
    pub fn ticks(&self, place: impl Fn(f64) -> f64) -> Vec<Tick> {
        let step = self.step * self.divisor;
        let steps = ((self.top - self.bottom) / step).round() as u32;
        let values = (0..=steps).map(|n| self.bottom + f64::from(n) * step);
        values
            .map(|value| Tick {
                position: rounded(place(self.share(value))),
                label: self.label(value),
            })
            .collect()
    }
}

/// At round times of the local clock.
pub fn time_ticks(span: TimeSpan, place: impl Fn(f64) -> f64) -> Vec<Tick> {
    const MOST: f64 = 6.0;
    const DAY: f64 = 86400.0;
    const STEPS: [f64; 16] = [
        1., 2., 5., 10., 15., 30., 60., 120., 300., 600., 900., 1800., 3600., 7200., 14400., 43200.,
    ];
    let least = span.seconds() / MOST;
    let step = STEPS.into_iter().find(|&step| step >= least).unwrap_or((least / DAY).ceil() * DAY);
    let pattern = match step {
        ..60.0 => "%T",
        DAY.. => "%b %-d",
        _ if span.seconds() > DAY => "%a %R",
        _ => "%R",
    };
    let start = DateTime::from_timestamp(span.start as i64, 0).unwrap_or_default();
    let offset = f64::from(start.with_timezone(&Local).offset().local_minus_utc());
    let first = ((span.start + offset) / step).ceil() * step - offset;
    let times = (0..).map(|n| first + f64::from(n) * step).take_while(|&time| time <= span.end);
    times
        .map(|time| Tick { position: rounded(place(time)), label: words::time(time, pattern) })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(highest: f64, unit: &str) -> String {
        labels_of(ValueAxis::between(0.0, highest, unit))
    }

    fn labels_of(axis: ValueAxis) -> String {
        let labels: Vec<_> = axis.ticks(|share| share).into_iter().map(|tick| tick.label).collect();
        format!("{} {}", labels.join(" "), axis.unit)
    }

    #[test]
    fn ticks_are_round_and_reach_the_highest_value() {
        assert_eq!(labels(1.02, "%"), "0 25 50 75 100 %");
        assert_eq!(labels(1.4, "%"), "0 50 100 150 %");
        assert_eq!(labels(83e9, "FLOP/s"), "0 25 50 75 100 GFLOP/s");
        assert_eq!(labels(0.7, "W"), "0 0.2 0.4 0.6 0.8 W");
        assert_eq!(labels(0.0, "B"), "0 0.25 0.5 0.75 1 B");
        assert_eq!(labels(0.4, "s"), "0 100 200 300 400 ms");
        assert_eq!(labels_of(ValueAxis::between(35.0, 87.0, "°C")), "30 40 50 60 70 80 90 °C");
        assert_eq!(labels_of(ValueAxis::between(5.0, 5.0, "V")), "4.5 4.6 4.7 4.8 4.9 5 V");
    }
}
