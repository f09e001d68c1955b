//! Gives up one resource when users ask for it, and takes it back when they are done.

use std::time::Instant;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    /// The gate is open and the byte is marked.
    Counting,
    /// The gate is closed, and the byte stays marked until the sources have stopped.
    Stopping,
    /// The gate is closed and the byte is free, which acknowledges the hand-over.
    #[default]
    Released,
    /// The gate is closed and the byte is being marked. The next observation shows whether a user
    /// has come in between.
    Resuming,
}

/// What one step knows about a resource.
pub struct Inputs {
    /// Whether a user's lock asks for it.
    pub is_asked: bool,
    /// Whether another agent has the right to it.
    pub is_anothers: bool,
    /// Whether a user's lock was in the way of its mark.
    pub is_mark_refused: bool,
    /// Whether its sources have stopped.
    pub is_vacated: bool,
    /// Whether no flock can be left since [`Switch::free_since`], and resuming is not too frequent.
    pub may_resume: bool,
}

#[derive(Default)]
pub struct Switch {
    phase: Phase,
    /// Since when nobody has wanted the resource, while its gate is still closed.
    pub free_since: Option<Instant>,
    /// Whether a user has asked for the resource since the agent last counted with it.
    was_asked: bool,
    pub is_handed_over: bool,
}

impl Switch {
    /// Notes whether anybody wants the resource. Call it before [`Self::advance`].
    pub fn follow_demand(&mut self, is_wanted: bool, now: Instant) {
        if is_wanted || self.is_counting() {
            self.free_since = None;
        } else {
            self.free_since.get_or_insert(now);
        }
    }

    pub fn advance(&mut self, inputs: Inputs) {
        let must_yield = inputs.is_asked || inputs.is_anothers || inputs.is_mark_refused;
        self.was_asked |= inputs.is_asked;
        self.is_handed_over |= self.was_asked && inputs.is_vacated;
        self.phase = match self.phase {
            Phase::Counting if must_yield => Phase::Stopping,
            Phase::Counting | Phase::Resuming if !must_yield => Phase::Counting,
            Phase::Stopping | Phase::Released if inputs.may_resume => Phase::Resuming,
            _ if inputs.is_vacated => Phase::Released,
            _ => Phase::Stopping,
        };
        if self.is_counting() {
            *self = Self { phase: Phase::Counting, ..Self::default() };
        }
    }

    pub fn is_counting(&self) -> bool {
        self.phase == Phase::Counting
    }

    pub fn is_resuming(&self) -> bool {
        self.phase == Phase::Resuming
    }

    pub fn is_marked(&self) -> bool {
        self.phase != Phase::Released
    }
}
