//! Runs one kind of look-up on a thread of its own, so that no hand-over waits for it.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::lock::observation::{Answer, Extent};
use crate::os::waker::Waker;
use crate::os::{clock, thread};

pub struct Query<Request, Found> {
    requests: Sender<Request>,
    answers: Receiver<Answer<Found>>,
}

impl<Request: Send + 'static, Found: Send + 'static> Query<Request, Found> {
    pub fn spawn(
        name: &str,
        on_answer: Waker,
        mut look_up: impl FnMut(Request) -> (Found, Extent) + Send + 'static,
    ) -> io::Result<Self> {
        let (requests, request_receiver) = channel();
        let (answer_sender, answers) = channel();
        thread::spawn(name, move || {
            for request in request_receiver {
                let before = clock::thread_cpu_time();
                let (found, extent) = look_up(request);
                let cpu_time = clock::thread_cpu_time().saturating_sub(before);
                answer_sender.send(Answer { found, extent, cpu_time }).ok();
                on_answer.wake();
            }
        })?;
        Ok(Self { requests, answers })
    }

    pub fn ask(&self, request: Request) {
        self.requests.send(request).ok();
    }

    pub fn answer(&self) -> Option<Answer<Found>> {
        self.answers.try_recv().ok()
    }
}
