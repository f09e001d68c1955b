//! Before Linux 6.6, `perf list` prints only the low 32 bits of a term, which makes most offcore
//! events look like others. `perf stat -vv` shows them whole, as it fails to open them.

use std::io;

use super::super::super::machine::{Machine, Pmu};
use super::super::syntax::parse_number;
use super::super::terms::encode_terms;
use super::super::{Encoding, EventTerm};
use super::listing::PrintedEvent;
use super::run::PerfQuery;
use super::{pmus_of, sys};

const PRINTED_BITS: u32 = 32;
/// An argument may have 128 KiB, and perf sorts all events again after each one.
const EVENTS_PER_ARGUMENT: usize = 500;
const WORDS: [&str; 4] = ["config", "config1", "config2", "config3"];

/// An event with a term that has room for more than was printed.
struct DoubtfulEvent<'a> {
    /// The event's index among the printed events.
    index: usize,
    pmu: &'a Pmu,
    terms: Vec<EventTerm>,
}

/// Restores what was cut off. An event that stays in doubt is left with no terms.
pub fn complete(
    events: &mut [PrintedEvent],
    machine: &Machine,
    query: &PerfQuery,
) -> io::Result<()> {
    let mut doubtful = Vec::new();
    for (index, event) in events.iter().enumerate() {
        let terms = EventTerm::list(&event.terms).unwrap_or_default();
        if terms.iter().filter_map(|term| term.value).any(|value| value >> PRINTED_BITS != 0) {
            return Ok(());
        }
        // One event that perf cannot encode would make it refuse them all.
        if let Some(&(_, pmu)) = pmus_of(&event.unit, machine).first()
            && terms.iter().any(|term| is_wide(term, pmu))
            && encode_terms(pmu, &terms).is_ok()
        {
            doubtful.push(DoubtfulEvent { index, pmu, terms });
        }
    }
    if doubtful.is_empty() {
        return Ok(());
    }
    let log = match sys::refuse_perf_events() {
        Ok(()) => query.run(&stat_arguments(&doubtful, events))?.stderr,
        Err(_) => String::new(),
    };
    let encodings = attempted_encodings(&log, doubtful.len());
    for (event, encoding) in doubtful.iter().zip(encodings) {
        events[event.index].terms =
            encoding.and_then(|e| whole_terms(event, &e)).unwrap_or_default();
    }
    Ok(())
}

fn is_wide(term: &EventTerm, pmu: &Pmu) -> bool {
    pmu.field(&term.name).is_some_and(|field| field.width() > PRINTED_BITS)
}

/// The arguments of a `perf stat` that tries each doubtful event, naming them `e0`, `e1` and so on.
fn stat_arguments(doubtful: &[DoubtfulEvent], events: &[PrintedEvent]) -> Vec<String> {
    let named = |(number, event): (usize, &DoubtfulEvent)| {
        format!("{}/{},name=e{number}/", event.pmu.name, events[event.index].name)
    };
    let named = Vec::from_iter(doubtful.iter().enumerate().map(named));
    let lists = named.chunks(EVENTS_PER_ARGUMENT).map(|some| format!("--event={}", some.join(",")));
    // With only uncore events, perf would watch the whole machine and visit each CPU.
    let first = ["stat", "-vv", "--event=dummy"].map(String::from);
    first.into_iter().chain(lists).chain(["/bin/true".into()]).collect()
}

/// The encoding that perf tried for each event. Its log has the event's attributes, less those that
/// are 0, and then says that the event is not supported.
fn attempted_encodings(log: &str, count: usize) -> Vec<Option<Encoding>> {
    let (mut encodings, mut last) = (vec![None; count], None);
    for line in log.lines() {
        // `config1` is printed as `{ bp_addr, config1 }`.
        let words = line.split([' ', '{', '}', ',']).filter(|word| !word.is_empty());
        match (&words.collect::<Vec<_>>()[..], &mut last) {
            (["perf_event_attr:"], _) => last = Some(Encoding::default()),
            ([name, "event", "is", "not", "supported", ..], _) => {
                let number = name.strip_prefix('e').and_then(|number| number.parse::<usize>().ok());
                let attempted = last.take();
                if let Some(encoding) = number.and_then(|number| encodings.get_mut(number)) {
                    *encoding = attempted;
                }
            }
            (["bp_addr" | "bp_len", field, value, ..] | [field, value, ..], Some(encoding)) => {
                if let Some(word) = WORDS.iter().position(|word| word == field) {
                    encoding.config[word] = parse_number(value).unwrap_or_default();
                }
            }
            _ => {}
        }
    }
    encodings
}

/// The event's terms with their high bits restored, if they then give just what perf tried to open.
fn whole_terms(event: &DoubtfulEvent, attempted: &Encoding) -> Option<String> {
    let mut terms = event.terms.clone();
    for term in terms.iter_mut().filter(|term| is_wide(term, event.pmu)) {
        let whole = event.pmu.field(&term.name)?.value(&attempted.config);
        term.value = Some(term.value? | whole >> PRINTED_BITS << PRINTED_BITS);
    }
    let text = |term: &EventTerm| format!("{}={:#x}", term.name, term.value.unwrap_or(1));
    (encode_terms(event.pmu, &terms).ok()?.config == attempted.config)
        .then(|| Vec::from_iter(terms.iter().map(text)).join(","))
}
