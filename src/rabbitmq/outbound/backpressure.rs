//! Slowing down on the routes that the broker refuses.
//!
//! A publish that one full queue refuses still reaches the other queues of its exchange, so every
//! refusal is a duplicate there. After one, a route pauses, and then starts again with a single
//! message and a window that grows while the broker accepts.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;

use super::wire::Publication;

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// This many accepted since the last refusal show a consumer that keeps up.
const FLOWING: usize = 10;
/// A route whose window has grown to this, or that has long refused nothing, is at full speed.
const FULL_WINDOW: usize = 2000;
const FORGET_AFTER: Duration = Duration::from_secs(60);
/// Further routes share the last window. So many are likely to be keys that lead to one queue.
const MOST_WINDOWS: usize = 32;
const MOST_ROUTES: usize = 100_000;

/// An exchange and a routing key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Route(u64);

impl Route {
    pub(super) fn of(publication: &Publication) -> Self {
        let mut hasher = DefaultHasher::new();
        (publication.exchange.as_str(), publication.routing_key.as_str()).hash(&mut hasher);
        Self(hasher.finish())
    }
}

#[derive(Default)]
pub(super) struct Backpressure {
    /// Each refused route's index in `windows`.
    routes: HashMap<Route, usize>,
    windows: Vec<Window>,
}

struct Window {
    /// How many messages the next publish may have.
    size: usize,
    pause: Duration,
    refused_at: Instant,
    accepted_since: usize,
    /// Alive while a publish uses the window.
    in_use: Weak<()>,
}

/// The messages of one publish. Dropping it frees their windows.
pub(super) struct Turn<T> {
    pub(super) messages: Vec<(Route, T)>,
    token: Arc<()>,
}

impl Window {
    fn refused(now: Instant) -> Self {
        Self {
            size: 1,
            pause: SHORTEST_PAUSE,
            refused_at: now,
            accepted_since: 0,
            in_use: Weak::new(),
        }
    }

    fn limits(&self, now: Instant) -> bool {
        self.size < FULL_WINDOW && now < self.refused_at + FORGET_AFTER
    }

    fn next_pause(&self) -> Duration {
        let pause = match self.accepted_since {
            0 => self.pause * 2,
            1..FLOWING => self.pause * 3 / 4,
            _ => SHORTEST_PAUSE,
        };
        pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }
}

impl Backpressure {
    fn limiting(&self, route: Route, now: Instant) -> Option<usize> {
        self.routes.get(&route).copied().filter(|index| self.windows[*index].limits(now))
    }

    /// Takes from `waiting` what may be published now. Routes at full speed go apart from the others,
    /// because a refusal can close the channel.
    pub(super) fn admit<T>(&mut self, waiting: &mut Vec<(Route, T)>, now: Instant) -> Turn<T> {
        if !self.windows.iter().any(|window| window.limits(now)) {
            *self = Self::default();
        }
        let free = waiting.extract_if(.., |(route, _)| self.limiting(*route, now).is_none());
        let mut turn = Turn { messages: free.collect(), token: Arc::default() };
        if !turn.messages.is_empty() {
            return turn;
        }
        let ready = |it: &Window| it.in_use.strong_count() == 0 && it.refused_at + it.pause <= now;
        let mut room: Vec<usize> =
            self.windows.iter().map(|window| if ready(window) { window.size } else { 0 }).collect();
        turn.messages.extend(waiting.extract_if(.., |(route, _)| {
            let index = self.routes[route];
            let fits = room[index] > 0;
            if fits {
                room[index] -= 1;
                self.windows[index].in_use = Arc::downgrade(&turn.token);
            }
            fits
        }));
        turn
    }

    /// Learns which routes of a turn were accepted and which refused.
    pub(super) fn record<T>(
        &mut self,
        turn: &Turn<T>,
        accepted: &[Route],
        refused: &[Route],
        now: Instant,
    ) {
        let is_ours = |window: &Window| window.in_use.as_ptr() == Arc::as_ptr(&turn.token);
        let mut counts = vec![0; self.windows.len()];
        accepted
            .iter()
            .filter_map(|route| self.routes.get(route))
            .for_each(|index| counts[*index] += 1);
        for (window, count) in self.windows.iter_mut().zip(counts) {
            if count > 0 && is_ours(window) {
                window.accepted_since += count;
                window.size += 1 + count / 4;
            }
        }
        for route in refused {
            let window = self.window(*route, now);
            // The publishes that were under way beside the first to be refused tell nothing new.
            if is_ours(window) || !window.limits(now) {
                let pause = if window.limits(now) { window.next_pause() } else { SHORTEST_PAUSE };
                *window = Window { pause, ..Window::refused(now) };
            }
        }
    }

    fn window(&mut self, route: Route, now: Instant) -> &mut Window {
        if self.routes.len() >= MOST_ROUTES {
            self.routes.clear();
        }
        let index = *self.routes.entry(route).or_insert_with(|| {
            if self.windows.len() < MOST_WINDOWS {
                self.windows.push(Window::refused(now));
            }
            self.windows.len() - 1
        });
        &mut self.windows[index]
    }

    /// What is left of the route's pause.
    pub(super) fn pause_left(&self, route: Route, now: Instant) -> Duration {
        let window = self.limiting(route, now).map(|index| &self.windows[index]);
        window
            .map_or(Duration::ZERO, |window| (window.refused_at + window.pause).duration_since(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(10);

    /// Publishes a backlog into a queue of 500 that is full at first and loses `drained` messages in
    /// each step. Returns how many publishes were accepted and refused in two minutes.
    fn simulate(routes: u64, drained: f64) -> (usize, usize) {
        let (mut backpressure, mut now) = (Backpressure::default(), Instant::now());
        let mut waiting: Vec<_> = (0..100).map(|n| (Route(n % routes), ())).collect();
        let (mut depth, mut totals) = (500.0, (0, 0));
        for _ in 0..12_000 {
            (now, depth) = (now + STEP, f64::max(depth - drained, 0.0));
            let turn = backpressure.admit(&mut waiting, now);
            let all: Vec<Route> = turn.messages.iter().map(|(route, ())| *route).collect();
            let (accepted, refused) = all.split_at(all.len().min((500.0 - depth) as usize));
            backpressure.record(&turn, accepted, refused, now);
            depth += accepted.len() as f64;
            totals = (totals.0 + accepted.len(), totals.1 + refused.len());
            waiting.extend(turn.messages);
        }
        totals
    }

    #[test]
    fn a_consumer_is_kept_busy_with_few_refusals() {
        for (routes, drained) in [(1, 10.0), (1, 1.0), (100, 10.0)] {
            let (accepted, refused) = simulate(routes, drained);
            assert!(accepted as f64 > 12_000.0 * drained * 0.9, "{routes}, {drained}: {accepted}");
            assert!(refused < accepted / 4, "{routes}, {drained}: {refused} and {accepted}");
        }
    }

    #[test]
    fn a_queue_that_stays_full_is_tried_four_times_a_minute() {
        let (_, refused) = simulate(1, 0.0);
        // The first publish, eight while the pause grows in 25.5 s, and then one in each 15 s.
        assert_eq!(refused, 100 + 8 + 6);
    }

    #[test]
    fn a_window_serves_one_publish_at_a_time_even_if_that_is_cancelled() {
        let (mut backpressure, now) = (Backpressure::default(), Instant::now());
        let mut waiting = vec![(Route(1), ()); 5];
        let first = backpressure.admit(&mut waiting.clone(), now);
        backpressure.record(&first, &[], &[Route(1)], now);
        let later = now + SHORTEST_PAUSE;
        let mut admit = |now| backpressure.admit(&mut waiting, now);
        assert_eq!(admit(now).messages.len(), 0);
        let probe = admit(later);
        assert_eq!((probe.messages.len(), admit(later).messages.len()), (1, 0));
        drop(probe);
        assert_eq!(admit(later).messages.len(), 1);
    }
}
