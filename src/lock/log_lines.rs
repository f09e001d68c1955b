//! What the log says of hand-overs and holds.

use std::time::Duration;

use super::observation::Process;
use super::record::holder::{Holder, HoldersInBrief};
use super::record::holders::HoldEvent;
use super::state::Event;
use crate::privacy;

/// `lasted` is the length of the hand-over that the event ends, if it ends one.
pub fn log_event(event: Event, lasted: Option<Duration>) {
    match event {
        Event::HandedOver { resources, to } => {
            let (counters, to) = (resources.in_words(), holders_in_words(to));
            log::info!(target: "hand-over", "handed the {counters} counters to {to}");
        }
        Event::Resumed(resources) => {
            let (counters, lasted) = (resources.in_words(), lasted.unwrap_or_default());
            log::info!(target: "resumption", "took the {counters} counters back after {lasted:.1?}");
        }
        Event::Revoked { resources, from, cause } => {
            let (counters, from) = (resources.in_words(), holders_in_words(from));
            log::warn!(target: "revocation", "the {counters} counters are taken back from {from} {cause}");
        }
    }
}

pub fn log_hold(event: HoldEvent) {
    match event {
        HoldEvent::Began { holder, was_long_away } => {
            // Each target has its own room in the log, so one user cannot hide another's hold.
            let target = if was_long_away { "first hold" } else { "further hold" };
            let (counters, holder) = (holder.resources.in_words(), holder_in_words(&holder));
            log::info!(target: target, "{holder} holds the {counters} counters");
        }
        HoldEvent::EndedUnnamed(lasted) => {
            log::info!("an unnamed process held the lock for {lasted:.1?}");
        }
    }
}

fn holders_in_words(holders: HoldersInBrief) -> String {
    match (holders.first.as_ref().map(holder_in_words), holders.count) {
        (None, _) => "a process not yet identified".into(),
        (Some(only), 1) => only,
        (Some(first), count) => format!("{first} and {} more", count - 1),
    }
}

fn holder_in_words(holder: &Holder) -> String {
    let Some(Process { pid, uid, command, job }) = holder.process.as_deref() else {
        return "an unnamed process".into();
    };
    let command = if privacy::may_write_names() { format!(" ({command})") } else { String::new() };
    let job = job.as_ref().map(|job| format!(" in job {job}")).unwrap_or_default();
    format!("pid {pid}{command} of uid {uid}{job}")
}
