//! The counters that the sampler keeps. They outlive its thread, reloads and devices. No I/O.

use std::time::Instant;

use super::Settings;
use super::board::{Gpu, GpuSample};
use super::busy::Busy;
use super::context_trace::{ContextTrace, Split};
use super::metrics::{CONTEXT_ENABLED, CONTEXT_LOST, GPU_BUSY_TIME, GPU_ENABLED, GPU_LOAD};
use super::process::{Accounts, Census};
use super::round::Round;
use super::tally::{Tallies, microseconds};
use crate::metric::Values;

#[derive(Default)]
pub struct Ledger {
    /// When the last round's values go stale.
    pub fresh_until: Option<Instant>,
    pub accounts: Accounts,
    busy: Busy,
    tallies: Tallies,
    was_tracing: bool,
}

impl Ledger {
    /// Books one sample of the GPU, and says whether the next is wanted before the next round.
    pub fn book_gpu(
        &mut self,
        now: Instant,
        sample: GpuSample,
        settings: &Settings,
        trace: Option<&ContextTrace>,
    ) -> bool {
        let is_tracing = settings.context_trace && trace.is_some() && self.accounts.is_gpu_shared();
        if let Some(step) =
            self.busy.step(now, sample.percent, sample.cycles, settings.shelf_life())
        {
            match trace.filter(|_| is_tracing) {
                Some(trace) => trace.divide(step),
                None => self.accounts.add_busy_time(step.amount),
            }
        }
        if std::mem::replace(&mut self.was_tracing, is_tracing) && !is_tracing {
            trace.inspect(|trace| trace.close());
        }
        let is_busy = sample.percent.is_some_and(|percent| percent > 0.0);
        is_busy && (is_tracing || !self.busy.is_exact_at(settings.interval))
    }

    /// Adds the counters to a round's values. Gives the context trace's fault, if it has one.
    pub fn close_round(
        &mut self,
        round: &mut Round,
        gpu: Option<GpuSample>,
        census: &Census,
        settings: &Settings,
        (trace, is_locked): (Option<&ContextTrace>, bool),
    ) -> Option<String> {
        for flow in &round.flows {
            self.tallies.add(flow, round.now, settings.shelf_life(), &mut round.values);
        }
        let (percent, total) = (gpu.and_then(|gpu| gpu.percent), self.busy.total);
        round.put(GPU_LOAD, Gpu::INSTANCE, percent);
        round.put(GPU_BUSY_TIME, Gpu::INSTANCE, percent.map(|_| microseconds(total.amount)));
        round.put(GPU_ENABLED, Gpu::INSTANCE, gpu.map(|_| microseconds(total.seconds)));

        let (mut split, mut fault, mut can_see) = (Split::default(), None, None);
        if let Some(mut outcome) = trace.map(|trace| trace.outcome.lock()) {
            split = std::mem::take(&mut outcome.split);
            if settings.context_trace {
                round.put(CONTEXT_ENABLED, Values::SINGULAR, Some(microseconds(outcome.seconds)));
                round.put(CONTEXT_LOST, Values::SINGULAR, (!is_locked).then_some(outcome.lost));
                fault = outcome.fault.clone().filter(|_| self.was_tracing);
                can_see = Some(fault.is_none() && !is_locked);
            }
        }
        let is_off = gpu.is_some_and(|gpu| gpu.powered == Some(false));
        self.accounts.settle(census, is_off, split);
        self.accounts.serve(census, percent.is_some(), can_see, round);
        fault
    }
}
