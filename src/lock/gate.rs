//! How sources learn of a hand-over, and how the agent learns that they have let go.

use std::sync::Arc;

use parking_lot::Mutex;

/// Guards one kind of counter. A source holds a [`Permit`] for as long as it uses them, and the
/// hand-over is acknowledged once the gate is closed and the last permit is gone.
#[derive(Clone)]
pub struct Gate(Arc<Inner>);

struct Inner {
    state: Mutex<State>,
    on_vacated: Arc<dyn Fn() + Send + Sync>,
}

struct State {
    open: bool,
    permits: usize,
}

pub struct Permit(Gate);

impl Gate {
    pub fn closed(on_vacated: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self(Arc::new(Inner { state: Mutex::new(State { open: false, permits: 0 }), on_vacated }))
    }

    /// Gives a permit, unless a user has the counters.
    pub fn enter(&self) -> Option<Permit> {
        let mut state = self.0.state.lock();
        state.open.then(|| {
            state.permits += 1;
            Permit(self.clone())
        })
    }

    pub fn is_open(&self) -> bool {
        self.0.state.lock().open
    }

    pub fn open(&self) {
        self.0.state.lock().open = true;
    }

    pub fn close(&self) {
        self.0.state.lock().open = false;
    }

    /// Whether the gate is closed and every source has let go.
    pub fn is_vacated(&self) -> bool {
        let state = self.0.state.lock();
        !state.open && state.permits == 0
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let gate = &self.0;
        gate.0.state.lock().permits -= 1;
        if gate.is_vacated() {
            (gate.0.on_vacated)();
        }
    }
}
