//! Shares work among the CPUs.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

use crate::os::thread;

/// How long the caller goes without word at the most, so that it can show progress.
const TICK: Duration = Duration::from_millis(200);
/// How many messages of each thread may wait. It bounds the memory if the caller is the slower.
const BACKLOG: usize = 4;

enum Message<Step, Outcome> {
    Step(Step),
    Done(usize, Outcome),
}

/// Does `work` on each item, and gives the outcomes in the order of the items.
///
/// What `work` passes to its second argument goes to `receive`, on the calling thread. `receive`
/// is also called with nothing, at least once a [`TICK`].
pub fn map<Item: Send + 'static, Step: Send + 'static, Outcome: Send + 'static>(
    items: Vec<Item>,
    work: impl Fn(Item, &dyn Fn(Step)) -> Outcome + Clone + Send + 'static,
    mut receive: impl FnMut(Option<Step>) -> io::Result<()>,
) -> io::Result<Vec<Outcome>> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(items.len());
    let mut outcomes: Vec<Option<Outcome>> = items.iter().map(|_| None).collect();
    let queue = Arc::new(Mutex::new(items.into_iter().enumerate()));
    let (sender, receiver) = mpsc::sync_channel(BACKLOG * threads);
    for _ in 0..threads {
        let (queue, sender, work) = (queue.clone(), sender.clone(), work.clone());
        thread::spawn("report", move || {
            let next = || queue.lock().next();
            while let Some((index, item)) = next() {
                let outcome = work(item, &|step| drop(sender.send(Message::Step(step))));
                sender.send(Message::Done(index, outcome)).ok();
            }
        })?;
    }
    drop(sender);
    loop {
        let mut step = None;
        match receiver.recv_timeout(TICK) {
            Ok(Message::Step(sent)) => step = Some(sent),
            Ok(Message::Done(index, outcome)) => outcomes[index] = Some(outcome),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => break,
        }
        receive(step)?;
    }
    Ok(outcomes.into_iter().flatten().collect())
}
