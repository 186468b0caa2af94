//! A topic's router. It gives each group its copy of a new message, lines ordered messages up behind
//! their keys, queues messages behind their tenants, and pays what finished messages owe.
//!
//! It runs apart from every handler, so a slow group holds up no other.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::instance::Instance;
use crate::runner::Task;
use crate::store::{self, GroupId, Lane, Position, Progress, Routed, SortedBy, State};
use crate::time::Micros;
use crate::wake::{Sizer, TopicLanes, Watch, sleep_until_any};

const BATCH_ROWS: usize = 1000;
/// For a flood while others send too, since they wait for each of its turns. It costs the flood a sixth.
const SHARED_BATCH_ROWS: usize = 300;
/// The span of `sort_key` over which tenants that name one due time are spread.
const ONE_INSTANT: Duration = Duration::from_micros(1024);
/// Messages that fell due this lately take turns with an older backlog.
const RECENT: Duration = Duration::from_secs(1);

pub(crate) async fn run(
    instance: Arc<Instance>,
    topic: Arc<TopicLanes>,
    stopped: CancellationToken,
) {
    let runner = instance.monitor.runner("route", format!("topic {:?}", topic.topic));
    let (sizer, turns, shared_at) = Default::default();
    let mut router = Router { instance, topic, stopped, sizer, turns, shared_at };
    while !router.stopped.is_cancelled() {
        runner.round(&mut router).await;
    }
}

struct Router {
    instance: Arc<Instance>,
    topic: Arc<TopicLanes>,
    stopped: CancellationToken,
    sizer: Sizer,
    /// For each lane that is [taken in turns](Self::takes_turns), the `sort_key` whose turn is next.
    turns: HashMap<Lane, Position>,
    /// When a few other messages last had their turn behind a flood.
    shared_at: Option<Instant>,
}

impl Task for Router {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        let mut result = Ok(());
        if self.stopped.run_until_cancelled(self.instance.alive()).await.is_some() {
            let (own, new) = self.lanes();
            // Only the highest priority, and a lane that fails must not stop the others.
            let new = new.into_iter().find(|watch| watch.due_from().is_some());
            for watch in own.into_iter().chain(new) {
                result = result.and(self.serve(&watch).await);
            }
        }
        result
    }

    async fn wait(&mut self) {
        let (woken, arrived) = (self.topic.router.notified(), self.topic.arrivals.notified());
        let (own, new) = self.lanes();
        let timers: Vec<_> = own.iter().chain(&new).map(|watch| watch.timer()).collect();
        if own.iter().chain(&new).all(|watch| watch.due_from().is_none()) {
            tokio::select! {
                () = self.stopped.cancelled() => {}
                () = woken => {}
                () = arrived, if !new.is_empty() => {}
                () = sleep_until_any(timers) => {}
            }
        }
    }
}

impl Router {
    /// The lanes that only the router serves, and those of other new messages unless a direct group has them.
    fn lanes(&self) -> (Vec<Arc<Watch>>, Vec<Arc<Watch>>) {
        let (topic, groups) = (&self.topic, self.topic.groups());
        let of_groups = groups.iter().flat_map(|group| [&group.follow_up, &group.resent]);
        let fair = groups.iter().filter(|group| group.settings().fair);
        let own = of_groups.chain(fair.flat_map(|group| &group.ready.0));
        let own =
            own.chain([&topic.new_keyed, &topic.new_ordered, &topic.new_tenant, &topic.follow_up]);
        let new = topic.new.0.iter().filter(|_| topic.direct().is_none());
        (own.cloned().collect(), new.cloned().collect())
    }

    /// Whether a pass goes on after the last `sort_key` that the one before it reached, finished or not.
    /// A flood on one key, or of one tenant, then gets one turn like any other.
    fn takes_turns(&self, state: State) -> bool {
        match state {
            State::FollowUp => false,
            State::New(_) => self.topic.groups().iter().any(|group| group.settings().fair),
            _ => true,
        }
    }

    async fn serve(&mut self, watch: &Watch) -> store::Result<()> {
        let Some(pass) = watch.pass() else { return Ok(()) };
        let (store, lane) = (&self.instance.store, &watch.lane);
        // After a failure it begins again, or what lies before could wait for good.
        let turn = self.turns.remove(lane);
        let shared = self.shared_at.is_some_and(|at| at.elapsed() < RECENT);
        let rows = if shared { SHARED_BATCH_ROWS } else { BATCH_ROWS };
        let window = self.sizer.window(turn.unwrap_or(pass.from), rows);
        let result = match lane.state {
            State::NewKeyed | State::NewOrdered => store.line_up(lane, window).await,
            State::FollowUp => store.follow_up(lane, window).await,
            _ => store.assign(lane, window).await.map(Some),
        };
        let Some(Routed { progress, groups, ready, queued, superseded, diverted }) =
            result.inspect_err(|_| self.sizer.learn(None))?
        else {
            // Another instance has the topic's ordering keys for a moment.
            self.turns.extend(turn.map(|turn| (lane.clone(), turn)));
            watch.hurry();
            pass.pass_over();
            return Ok(());
        };
        self.sizer.learn(Some(&progress));
        if turn.is_some() && progress.rows > 0 && progress.more.is_none() {
            self.shared_at = Some(Instant::now());
        }
        if let Some(more) = progress.more.filter(|_| self.takes_turns(lane.state)) {
            let next = next_turn(lane.state.sorted_by(), window.from.at..more.at, progress.now);
            self.turns.extend(next.map(|at| (lane.clone(), Position::at(at))));
        }
        let more = turn.map(|_| pass.from).or(progress.more);
        pass.finish(&Progress { more, ..progress });
        if let Some(groups) = groups {
            self.topic.set_groups(&groups);
        }
        for ((_, priority), due) in ready.iter().filter(|((id, _), _)| *id == GroupId::NONE) {
            self.topic.new[*priority].expect(*due, progress.now);
        }
        if queued.iter().any(|(id, _)| *id == GroupId::NONE) {
            self.topic.new_tenant.nudge(Duration::ZERO);
        }
        for group in self.topic.groups() {
            if superseded {
                group.follow_up.nudge(Duration::ZERO);
            }
            if diverted {
                group.resent.nudge(Duration::ZERO);
            }
            let of_group = ready.iter().rev().filter(|((id, _), _)| *id == group.id);
            of_group
                .for_each(|((_, priority), due)| group.ready[*priority].expect(*due, progress.now));
            let of_group = queued.iter().rev().filter(|(id, _)| *id == group.id);
            of_group.for_each(|(_, priority)| group.queued[*priority].nudge(Duration::ZERO));
        }
        Ok(())
    }
}

/// Where to go on after a full pass that has `covered` these values of `sort_key`, leaving the rest of
/// the last for later. `None` goes back to the earliest messages that are left.
fn next_turn(sorted_by: SortedBy, covered: Range<Micros>, now: Micros) -> Option<Micros> {
    if sorted_by != SortedBy::DueTime || covered.end.since(covered.start) < ONE_INSTANT {
        return Some(Micros(covered.end.0 + 1));
    }
    Some(now.minus(RECENT)).filter(|recent| covered.end < *recent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_skips_the_rest_of_a_key_or_an_instant_and_an_old_backlog_alternates_with_recent_messages()
     {
        let now = Micros(1 << 50);
        let (old, recent) = (now.minus(RECENT * 60), now.minus(RECENT));
        let by_time = |covered| next_turn(SortedBy::DueTime, covered, now);
        assert_eq!(next_turn(SortedBy::Key, Micros::EARLIEST..Micros(7), now), Some(Micros(8)));
        assert_eq!(by_time(old..old), Some(Micros(old.0 + 1)));
        assert_eq!(by_time(old..old.plus(RECENT)), Some(recent));
        assert_eq!(by_time(recent..now), None);
    }
}
