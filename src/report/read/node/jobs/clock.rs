//! How long a run has lasted, by the agent's monotonic clock and not by the times of records.

use super::LAG_SECONDS;
use super::values::JobValues;
use crate::report::read::MARGIN_SECONDS;
use crate::report::read::node::identity::LEAST_STEP_SECONDS;
use crate::report::read::node::sample::Cadence;
use crate::report::series::TimeSpan;

/// A running agent sees a job sooner after its start than this.
const LATEST_SIGHTING_SECONDS: f64 = 10.0;

pub struct RunClock {
    /// When the agent's counters for the run began from 0, and how long it had lasted by then.
    pub appeared: f64,
    pub elapsed_at_appearance: f64,
    /// Whether `appeared` is the agent's own word, and not worked out from an age.
    is_appearance_logged: bool,
    /// Whether `appeared` is known at all. The first record of a run may have only other metrics.
    is_set: bool,
    /// The latest reading: its time, how long the run had lasted, and its age.
    time: f64,
    pub elapsed: f64,
    age: Option<f64>,
    /// Of the agent.
    pub restarts: u32,
    /// Of the node's clock, each with the time in which it happened.
    pub steps: Vec<(TimeSpan, f64)>,
}

impl RunClock {
    /// From the first values that are known of a run. Its start is `None` in archives of 0.1.
    pub fn new(values: &JobValues, time: f64) -> Self {
        let logged = values.time("appeared");
        let by_age = values.number("age").map(|age| time - age);
        let appeared = logged.or(by_age).or(values.time("start")).unwrap_or(time);
        let unseen = values
            .time("start")
            .map_or(0.0, |start| (appeared.min(time.max(start)) - start).max(0.0));
        Self {
            appeared,
            elapsed_at_appearance: unseen,
            is_appearance_logged: logged.is_some(),
            is_set: logged.or(by_age).is_some(),
            time: appeared,
            elapsed: unseen,
            age: None,
            restarts: u32::from(logged.is_some() && unseen > LATEST_SIGHTING_SECONDS),
            steps: Vec::new(),
        }
    }

    /// Begins again with what is known of the run by now, if it lacked that so far.
    pub fn complete(&mut self, values: &JobValues, time: f64) {
        let is_near = |appeared: f64| (appeared - self.appeared).abs() <= LAG_SECONDS;
        let is_confirmed =
            !self.is_appearance_logged && values.time("appeared").is_some_and(is_near);
        if !self.is_set || is_confirmed && self.restarts == 0 {
            *self = Self::new(values, time);
        }
    }

    /// Whether these values are of counters that have begun again from 0.
    pub fn has_restarted(&self, values: &JobValues, time: f64, cadence: &Cadence) -> bool {
        if let Some(appeared) = values.time("appeared") {
            let slack = if self.is_appearance_logged { 1e-3 } else { LAG_SECONDS };
            return (appeared - self.appeared).abs() > slack;
        }
        let Some((age, last_age)) = values.number("age").zip(self.age) else { return false };
        // Release 0.1 has only the age to show it, which also lags behind a clock that has stepped.
        let has_stepped =
            !cadence.is_one_step(time - self.time) && cadence.is_one_step(age - last_age);
        let appeared = time - age;
        let is_younger =
            appeared > self.appeared + LAG_SECONDS && appeared > self.time - LAG_SECONDS;
        age < last_age - LAG_SECONDS || is_younger && !has_stepped && !self.is_appearance_logged
    }

    pub fn restart(&mut self, values: &JobValues, time: f64) {
        let by_age = values.number("age").map(|age| time - age);
        self.appeared = values.time("appeared").or(by_age).unwrap_or(time);
        self.is_appearance_logged = values.time("appeared").is_some();
        let since = self.appeared.min(time);
        self.elapsed += (since - self.time).max(0.0);
        (self.time, self.elapsed_at_appearance, self.age) = (since, self.elapsed, None);
        self.restarts += 1;
    }

    /// Moves it on to a record's time.
    pub fn advance(&mut self, values: &JobValues, time: f64) {
        match values.number("age") {
            // It is of a restart or a run that no record has told of yet.
            Some(age) if self.age.is_some_and(|last| age < last - LAG_SECONDS) => {}
            Some(age) => self.set(time, self.elapsed_at_appearance + age, Some(age)),
            // Records in between, with other metrics, must not hide a step from the next age.
            None if self.age.is_some() => {}
            None => self.set(time, self.elapsed + time - self.time, None),
        }
    }

    /// Moves it on to the run's end. The age of a cgroup that was abandoned goes on after that.
    pub fn end(&mut self, values: &JobValues, end: f64, was_abandoned: bool) {
        let by_wall = self.elapsed + end - self.time;
        let by_age = values.number("age").map_or(by_wall, |age| self.elapsed_at_appearance + age);
        // Without a sample that shows it, the cgroup was abandoned for less than an interval.
        let is_overrun = was_abandoned || by_age - by_wall < MARGIN_SECONDS && by_wall >= 0.0;
        self.set(end, if is_overrun { by_age.min(by_wall) } else { by_age }, self.age);
    }

    fn set(&mut self, time: f64, elapsed: f64, age: Option<f64>) {
        let step = (time - self.time) - (elapsed - self.elapsed);
        if step.abs() >= LEAST_STEP_SECONDS {
            self.steps.push((TimeSpan { start: self.time, end: time }, step));
        }
        (self.time, self.elapsed, self.age) = (time, elapsed.max(0.0), age);
    }

    /// How long the run had lasted at the time of a record.
    pub fn elapsed_at(&self, time: f64) -> f64 {
        self.elapsed + (time - self.time).max(0.0)
    }
}
