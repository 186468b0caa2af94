//! What to claim next, and when a limit forbids it.

use tokio::time::Instant;

use crate::Priority;
use crate::store::{Limits, Position};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Isolated,
    Suspect,
    Queued(Priority),
    Ready(Priority),
    New(Priority),
    /// The topic's in-memory channel.
    Handoff,
}

/// What a subscription could claim now. Lanes are by priority, highest first, with where their due
/// work begins.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Due {
    pub(crate) isolated: bool,
    pub(crate) suspect: bool,
    pub(crate) queued: [bool; 3],
    pub(crate) ready: [Option<Position>; 3],
    pub(crate) new: [Option<Position>; 3],
    pub(crate) handoff: bool,
}

/// Suspects go first, or a backlog would keep a poison message from ever being found.
pub(crate) fn pick(due: &Due) -> Option<Source> {
    let in_lanes = |(rank, priority): (usize, Priority)| {
        let lanes =
            [(due.ready[rank], Source::Ready(priority)), (due.new[rank], Source::New(priority))];
        let oldest =
            lanes.into_iter().filter(|(from, _)| from.is_some()).min_by_key(|(from, _)| *from);
        // A hand-off comes after the lanes of its priority, so that it overtakes no backlog.
        let handoff = (due.handoff && priority == Priority::Normal).then_some(Source::Handoff);
        let queued = due.queued[rank].then_some(Source::Queued(priority));
        queued.or(oldest.map(|(_, source)| source)).or(handoff)
    };
    let suspects =
        due.isolated.then_some(Source::Isolated).or(due.suspect.then_some(Source::Suspect));
    suspects.or_else(|| Priority::HIGHEST_FIRST.into_iter().enumerate().find_map(in_lanes))
}

/// A limit allowed nothing to a claim that had these `limits` and so many `idle` handlers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limited {
    pub(crate) until: Instant,
    pub(crate) limits: Limits,
    pub(crate) idle: usize,
}

impl Limited {
    /// Whether it is still no use to ask. `freed` says that one of our own claims has ended since.
    pub(crate) fn holds(&self, limits: Limits, idle: usize, freed: bool, now: Instant) -> bool {
        // Claiming ahead may use only half of a concurrency, but an idle handler may use the rest.
        let has_slot = limits.concurrency.is_some() && (freed || (self.idle == 0 && idle > 0));
        now < self.until && limits == self.limits && !has_slot
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::Micros;

    #[test]
    fn suspects_go_first_and_then_the_highest_priority_with_its_oldest_lane() {
        use {Priority::*, Source::*};
        let at = |time| Some(Position::at(Micros(time)));
        let (ready, new) = ([at(9), at(3), at(1)], [at(8), at(4), None]);
        let queued = [false, false, true];
        let mut due = Due { isolated: true, suspect: true, queued, ready, new, handoff: true };
        let mut order = Vec::new();
        while let Some(source) = pick(&due) {
            let rank =
                |priority| Priority::HIGHEST_FIRST.iter().position(|it| *it == priority).unwrap();
            match source {
                Isolated => due.isolated = false,
                Suspect => due.suspect = false,
                Queued(priority) => due.queued[rank(priority)] = false,
                Ready(priority) => due.ready[rank(priority)] = None,
                New(priority) => due.new[rank(priority)] = None,
                Handoff => due.handoff = false,
            }
            order.push(source);
        }
        let lanes =
            [New(High), Ready(High), Ready(Normal), New(Normal), Handoff, Queued(Low), Ready(Low)];
        assert_eq!(order, [&[Isolated, Suspect][..], &lanes].concat());
    }

    #[test]
    fn a_limit_holds_until_its_time_a_free_slot_or_a_change() {
        let (now, second) = (Instant::now(), std::time::Duration::from_secs(1));
        let rate = Limits { rate: Some((5, second)), concurrency: None };
        let slots = Limits { concurrency: Some(5), ..rate };
        let limited = |limits| Limited { until: now + second, limits, idle: 0 };
        assert!(
            limited(rate).holds(rate, 1, true, now) && limited(slots).holds(slots, 0, false, now)
        );
        assert!(
            !limited(rate).holds(rate, 0, false, now + second)
                && !limited(rate).holds(slots, 0, false, now)
        );
        assert!(
            !limited(slots).holds(slots, 0, true, now)
                && !limited(slots).holds(slots, 1, false, now)
        );
    }
}
