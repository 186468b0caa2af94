//! The checker on histories that are known to be bad, each beside a like one that is good.

mod delivery;
mod keys;
mod progress;
mod repeats;
mod sagas;
mod tenants;

use std::ops::Range;

use super::Violation::*;
use super::*;
use crate::history::{Ending, Event, Fault, Letter, Outcome, Process, SECOND, Time};
use crate::tenants::TenantGroup::{self, Limited, Shared};
use crate::tenants::{FLOODER, RATE};
use crate::traffic::{Group, Kind, TICK, Uid};

/// Times are in seconds. Each transaction sends its own number as the first uid.
#[derive(Clone)]
struct Story(Vec<Record>);

impl Story {
    /// A message from 900 up in each group, and nothing wrong.
    fn new() -> Self {
        let mut story = Self(Vec::new()).at(1000, Event::Over { soak: false });
        for (uid, kind) in (900..).zip(Kind::ALL).filter(|(_, kind)| *kind != Kind::Tick) {
            let letters = vec![Letter { key: Some(uid), ..letter(uid) }];
            story = story.attempt(0, kind, letters, Outcome::Committed, true);
            for &group in kind.groups() {
                story = story.run(1, 1, group, uid);
                story = if group.is_exactly_once() { story.effects(group, &[uid]) } else { story };
            }
        }
        for group in TenantGroup::ALL {
            story = story.tenant_run(group, FLOODER, 0, 0..1).tenant_run(group, "small", 0, 0..1);
        }
        let touch = |story: Self, cancelled| story.at(1, Event::Touched { cancelled });
        [true, false].into_iter().fold(story, touch).run(998, 1, Group::Tick, 0)
    }

    fn by(mut self, second: Time, process: Process, event: Event) -> Self {
        self.0.push(Record(second * SECOND, process, event));
        self
    }

    fn at(self, second: Time, event: Event) -> Self {
        self.by(second, 1, event)
    }

    fn attempt(
        self,
        second: Time,
        kind: Kind,
        letters: Vec<Letter>,
        outcome: Outcome,
        stored: bool,
    ) -> Self {
        let tx = letters[0].uid;
        self.at(second, Event::Sending { tx, kind, letters })
            .at(second, Event::Ended { tx, outcome, error: None })
            .at(999, Event::Ledger { txs: stored.then_some(tx).into_iter().collect() })
    }

    fn send(self, second: Time, uid: Uid, kind: Kind) -> Self {
        self.attempt(second, kind, vec![letter(uid)], Outcome::Committed, true)
    }

    /// A handler that takes a second.
    fn try_run(
        self,
        second: Time,
        process: Process,
        (group, uid): (Group, Uid),
        retries: u32,
        ending: Ending,
    ) -> Self {
        let run = self.0.len() as u64;
        self.by(second, process, Event::Began { run, group, uid, id: uid, retries }).by(
            second + 1,
            process,
            Event::Finished { run, ending },
        )
    }

    fn run(self, second: Time, process: Process, group: Group, uid: Uid) -> Self {
        self.try_run(second, process, (group, uid), 0, Ending::Ok)
    }

    fn effects(self, group: Group, uids: &[Uid]) -> Self {
        self.at(999, Event::Effects { group, uids: uids.to_vec() })
    }

    fn left(self, uid: Uid, status: u8) -> Self {
        self.at(999, Event::Left { group: Some(Group::Plain), uid, status })
    }

    /// The times are in milliseconds.
    fn tenant_run(mut self, group: TenantGroup, tenant: &str, uid: Uid, time: Range<Time>) -> Self {
        let (run, tenant) = (self.0.len() as u64, tenant.into());
        self.0.push(Record(time.start * 1000, 1, Event::TenantBegan { run, group, tenant, uid }));
        self.0.push(Record(time.end * 1000, 1, Event::TenantEnded { run }));
        self
    }

    fn fault(self, fault: Fault, process: Option<Process>, from: Time, to: Time) -> Self {
        self.by(to, 0, Event::Injected { fault, process, since: from * SECOND })
    }

    /// Another topic gets a quick commit, and handles it, in each of these seconds.
    fn busy(self, seconds: Range<Time>) -> Self {
        seconds.fold(self, |story, second| {
            let uid = 500 + second as Uid;
            story.send(second, uid, Kind::Versioned).run(second, 1, Group::Versioned, uid)
        })
    }

    #[track_caller]
    fn shows(mut self, expected: &[Violation]) {
        self.0.sort_by_key(|record| record.0);
        let verdict = judge(&self.0);
        assert_eq!(verdict.violations.keys().copied().collect::<Vec<_>>(), expected, "{verdict}");
    }
}

fn letter(uid: Uid) -> Letter {
    Letter { uid, key: Some(7), due: None }
}
