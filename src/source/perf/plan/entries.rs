//! Adds the entries of `[perf.events]` to a plan.

use super::super::event::{self, ConfigEntry, EventSpec, ListMember, ResolvedEvent, WrittenGroup};
use super::builder::{PlacedCounter, PlanBuilder};
use super::{EventOrigin, PlannedEvent, SeriesKey, groups};

impl PlanBuilder<'_> {
    pub(super) fn add_entry(&mut self, name: &str, entry: &ConfigEntry) {
        match entry.for_processor(&self.machine().processor) {
            Some(list) => list.groups.iter().for_each(|group| self.add_group(name, group)),
            None => self.skip(name, EventOrigin::OtherProcessor, "it is for other processors"),
        }
    }

    /// Adds an event that is served as `hwperf.event.NAME`, if the machine has it.
    pub(super) fn add_fallback(&mut self, name: &str, spec: &EventSpec) {
        if let Ok(resolved) = event::resolve(spec, self.machine(), self.database) {
            let (name, text) = (name.to_owned(), spec.to_string());
            self.serve(PlannedEvent { name, text, origin: EventOrigin::Fallback, resolved }, None);
        }
    }

    fn add_group(&mut self, entry: &str, group: &WrittenGroup) {
        let resolve = |member: &ListMember| {
            event::resolve(&member.spec, self.machine(), self.database)
                .map_err(|why| format!("{}: {why}", member.spec))
        };
        let outcomes: Vec<_> = group.members.iter().map(resolve).collect();
        let obstacle = (outcomes.len() > 1).then(|| self.obstacle(group, &outcomes));
        let is_bound = obstacle == Some(None);
        let obstacle = obstacle.flatten().filter(|_| !group.is_weak());

        let (bundle, first_counter) = (self.plan.events.len(), self.plan.counters.len());
        // Events in braces must count together, so they cannot share a preset's counter, which runs
        // only when the preset's group does.
        let adoptable = is_bound.then(|| std::mem::take(&mut self.adoptable));
        for (member, outcome) in group.members.iter().zip(outcomes) {
            let (name, origin) = (member.name(entry), EventOrigin::Config);
            match (outcome, &obstacle) {
                (Err(why), _) => self.skip(name, origin, why),
                (Ok(_), Some(why)) => self.skip(name, origin, format!("{}: {why}", member.spec)),
                (Ok(resolved), None) => {
                    let event =
                        PlannedEvent { name, text: member.spec.to_string(), origin, resolved };
                    self.serve(event, is_bound.then_some(bundle));
                }
            }
        }
        if let Some(adoptable) = adoptable {
            self.adoptable = adoptable;
            groups::bind(&mut self.plan.counters[first_counter..], &self.plan.machine);
        }
    }

    /// Why the group's events cannot count together.
    fn obstacle(
        &self,
        group: &WrittenGroup,
        outcomes: &[Result<ResolvedEvent, String>],
    ) -> Option<String> {
        match outcomes.iter().position(Result::is_err) {
            Some(missing) => Some(format!("its group lacks {}", group.members[missing].spec)),
            None => groups::shortfall(&Vec::from_iter(outcomes.iter().flatten()), self.machine()),
        }
    }

    fn serve(&mut self, event: PlannedEvent, bundle: Option<usize>) {
        let key = SeriesKey::Event(event.name.clone());
        if event.resolved.snapshot {
            self.gauges.insert(key.clone(), event.resolved.scale.unwrap_or(1.0));
        }
        for PlacedCounter { counter, place, .. } in self.add(event, bundle) {
            self.feed(&key, place, counter, 1.0);
        }
    }
}
