//! One concurrency, shared by the subscriptions that a pattern has on its topics.
//!
//! A subscription reserves slots before it claims, so it takes no message that it cannot start. Those
//! that find none free get the next ones in turn, so a flood on one topic holds up no other.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// Slots change hands no more often, since that costs more than a quick call does.
const TURN: Duration = Duration::from_millis(2);

#[derive(Debug, Default)]
pub(super) struct Slots(Mutex<Table>);

#[derive(Debug, Default)]
struct Table {
    limit: usize,
    /// Running or reserved.
    taken: usize,
    seats: HashMap<u64, SeatState>,
    next_seat: u64,
    waiting: VecDeque<u64>,
    last_turn: Option<Instant>,
}

#[derive(Debug)]
struct SeatState {
    reserved: usize,
    is_waiting: bool,
    wake: Arc<Notify>,
}

/// One subscription's access to the slots.
#[derive(Debug)]
pub(super) struct Seat {
    pub(super) slots: Arc<Slots>,
    id: u64,
}

impl Slots {
    pub(super) fn set_limit(&self, limit: usize) {
        let mut table = self.0.lock();
        table.limit = limit;
        table.free(0);
    }

    /// `wake` is told when the seat is given a slot that it has waited for.
    pub(super) fn seat(self: &Arc<Self>, wake: Arc<Notify>) -> Seat {
        let mut table = self.0.lock();
        table.next_seat += 1;
        let id = table.next_seat;
        table.seats.insert(id, SeatState { reserved: 0, is_waiting: false, wake });
        Seat { slots: self.clone(), id }
    }
}

impl Table {
    /// The seat, with slots if any can be had, and otherwise in line for one.
    fn reserve(&mut self, id: u64) -> Option<&mut SeatState> {
        let seat = self.seats.get_mut(&id)?;
        if seat.reserved == 0 {
            // Half, so that other topics can claim at the same time.
            seat.reserved = self.limit.saturating_sub(self.taken).div_ceil(2);
            self.taken += seat.reserved;
        }
        if seat.reserved == 0 && !std::mem::replace(&mut seat.is_waiting, true) {
            self.waiting.push_back(id);
        }
        Some(seat)
    }

    fn free(&mut self, slots: usize) {
        self.taken -= slots;
        while self.taken < self.limit
            && let Some(id) = self.waiting.pop_front()
        {
            if let Some(seat) = self.seats.get_mut(&id) {
                (seat.reserved, seat.is_waiting) = (seat.reserved + 1, false);
                seat.wake.notify_waiters();
                self.taken += 1;
                self.last_turn = Some(Instant::now());
            }
        }
    }
}

impl Seat {
    pub(super) fn reserved(&self) -> usize {
        self.slots.0.lock().seats.get(&self.id).map_or(0, |seat| seat.reserved)
    }

    pub(super) fn reserve(&self) {
        self.slots.0.lock().reserve(self.id);
    }

    /// Gives back what it has reserved and not started.
    pub(super) fn give_back(&self) {
        let mut table = self.slots.0.lock();
        let reserved = table.seats.get_mut(&self.id).map(|it| std::mem::take(&mut it.reserved));
        table.free(reserved.unwrap_or(0));
    }

    /// As [`give_back`](Self::give_back), and it gets no slot again.
    pub(super) fn leave(&self) {
        let mut table = self.slots.0.lock();
        let seat = table.seats.remove(&self.id);
        table.free(seat.map_or(0, |seat| seat.reserved));
    }

    /// Takes a slot for one call.
    pub(super) fn start(&self) -> bool {
        let mut table = self.slots.0.lock();
        let seat = table.reserve(self.id).filter(|seat| seat.reserved > 0);
        seat.map(|seat| seat.reserved -= 1).is_some()
    }

    pub(super) fn finish(&self) {
        let mut table = self.slots.0.lock();
        let keeps =
            table.taken <= table.limit && table.last_turn.is_some_and(|at| at.elapsed() < TURN);
        match table.seats.get_mut(&self.id).filter(|_| keeps) {
            Some(seat) => seat.reserved += 1,
            None => table.free(1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_never_exceed_the_limit_and_no_slot_is_lost() {
        let (mut rng, slots) = (fastrand::Rng::with_seed(4), Arc::<Slots>::default());
        slots.set_limit(3);
        let mut seats: Vec<(Seat, usize)> =
            (0..5).map(|_| (slots.seat(Arc::default()), 0)).collect();
        for _ in 0..5000 {
            let (seat, running) = &mut seats[rng.usize(0..5)];
            match rng.u8(0..4) {
                0 => seat.reserve(),
                1 => seat.give_back(),
                2 => *running += usize::from(seat.start()),
                _ if *running > 0 => *running -= (seat.finish(), 1).1,
                _ => {}
            }
            let taken: usize = seats.iter().map(|(seat, running)| seat.reserved() + running).sum();
            let table = slots.0.lock();
            assert!(taken <= 3 && taken == table.taken);
            assert!(taken == 3 || table.waiting.is_empty());
        }
    }
}
