//! Where a message can be, and how it gets there. Every update of `state`, `sort_key` or `status` is a
//! [`Transition`], and only this file and `init.sql` know the numbers of the states.
//!
//! ```text
//! NewKeyed -> New | Closed         the router takes its deduplication key, or finds it taken
//! New -> Running                   a topic with one group: a claim takes it as it was sent
//! New -> Ready                     several groups: the router gives each its row
//! NewOrdered -> Ready | Blocked    Blocked -> Ready when its ordering key is passed to it
//! NewTenant | New | Ready -> Queued  in a group that has tenants
//! Ready | Queued | Suspect | Isolated -> Running
//! Running -> Ready                 a retry, or a claim that is given back
//! Blocked -> Running               in the settle of the message before it
//! Blocked <-> Running              as a later message of a run
//! Running -> Suspect | Isolated    its instance crashed
//! Running -> Done | Dead | Closed  through FollowUp if it owes something, as does any other ending
//! Running -> Callback <-> CallbackRunning -> Dead | CallbackGivenUp
//! ```
//!
//! `state` alone says where a row is, and `status` is its coarse form for users. There is one
//! exception: a row in a brief claim stays as it was, so `rows::lock` also asks `mq_claim`. If it is
//! `Blocked`, it has its ordering key by `mq_order` alone, until it is written.

use std::fmt::{self, Display};

use super::Marks;
use super::sql::{NOW, NOW_MICROS, micros};
use crate::Priority;
use crate::records::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum State {
    /// Has a deduplication key that its sender has not taken, and no ordering key.
    NewKeyed,
    /// Sent, and in no group yet.
    New(Priority),
    /// Has an ordering key, and has not joined that key's line. It has a group only if it was resent.
    NewOrdered,
    /// Sent with a tenant, due, and in no group yet.
    NewTenant,
    /// In line behind the message that holds its ordering key.
    Blocked,
    /// Pending in a group.
    Ready(Priority),
    /// Due in a group that has tenants, and waiting for its tenant's turn.
    Queued(Priority),
    /// Was in two crashes, so an instance runs only one such message at a time.
    Suspect,
    /// Crashed as the only suspect, so it runs with nothing beside it.
    Isolated,
    Running,
    /// Has ended, and owes its ordering key or what its [`Marks`] say. Its status says how it ended.
    FollowUp,
    /// Dead, with its dead-letter callback still to run.
    Callback,
    CallbackRunning,
    Done,
    Dead,
    /// Dead, and its callback has failed for the last time.
    CallbackGivenUp,
    Closed,
}

/// What `sort_key` holds in a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SortedBy {
    /// A new message that has a tenant gets up to a millisecond more, which keeps apart the tenants
    /// that name one instant.
    DueTime,
    /// A short hash of the ordering key, or of the tenant and priority. It keeps the messages of each
    /// together and in the order of ids, so that the router can take them in turn.
    Key,
    /// [`tenant_hash`], which a claim leaves in place.
    Tenant,
    EndTime,
}

impl State {
    #[rustfmt::skip]
    pub(crate) const ALL: [Self; 23] = {
        use {Priority::*, State::*};
        [
            NewKeyed, New(High), New(Normal), New(Low), NewOrdered, NewTenant, Blocked, Ready(High),
            Ready(Normal), Ready(Low), Queued(High), Queued(Normal), Queued(Low), Suspect, Isolated,
            Running, FollowUp, Callback, CallbackRunning, Done, Dead, CallbackGivenUp, Closed,
        ]
    };

    /// The value of the column. `init.sql` gives a new row its own, and checks each row's status.
    pub(super) const fn code(self) -> u8 {
        match self {
            Self::NewKeyed => 0,
            Self::New(priority) => (2 + priority as i8) as u8,
            Self::NewOrdered => 4,
            Self::Blocked => 5,
            Self::Ready(priority) => (7 + priority as i8) as u8,
            Self::Suspect => 9,
            Self::Isolated => 10,
            Self::Running => 11,
            Self::FollowUp => 12,
            Self::Callback => 13,
            Self::CallbackRunning => 14,
            Self::Queued(priority) => (17 + priority as i8) as u8,
            Self::NewTenant => 19,
            // These need no more work. They sort last, so one look shows whether a topic has any other.
            Self::Done => 20,
            Self::Dead => 21,
            Self::CallbackGivenUp => 22,
            Self::Closed => 23,
        }
    }

    pub(crate) fn statuses(self) -> &'static [Status] {
        use State::*;
        match self {
            NewKeyed | New(_) | NewOrdered | NewTenant | Blocked => &[Status::Pending],
            Ready(_) | Queued(_) | Suspect | Isolated => &[Status::Pending],
            Running => &[Status::Running],
            FollowUp => &[Status::Done, Status::Dead, Status::Closed],
            Done => &[Status::Done],
            Callback | CallbackRunning | Dead | CallbackGivenUp => &[Status::Dead],
            Closed => &[Status::Closed],
        }
    }

    pub(crate) fn sorted_by(self) -> SortedBy {
        use State::*;
        match self {
            NewKeyed | NewOrdered | NewTenant | Blocked => SortedBy::Key,
            Queued(_) => SortedBy::Tenant,
            FollowUp | Done | Dead | CallbackGivenUp | Closed => SortedBy::EndTime,
            _ => SortedBy::DueTime,
        }
    }

    /// Whether a row with a group, or with none, can be in it.
    pub(crate) fn is_possible(self, has_group: bool) -> bool {
        match self {
            Self::NewKeyed | Self::New(_) | Self::NewTenant => !has_group,
            Self::NewOrdered | Self::FollowUp | Self::Closed => true,
            _ => has_group,
        }
    }

    /// Whether the router or a claim has yet to meet its rows.
    pub(crate) fn is_new(self) -> bool {
        matches!(self, Self::NewKeyed | Self::New(_) | Self::NewOrdered | Self::NewTenant)
    }
}

/// As SQL.
impl Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.code().fmt(f)
    }
}

/// A condition for the rows that have any of these statuses.
pub(super) fn has_status(statuses: &[Status]) -> String {
    let numbers: Vec<String> = statuses.iter().map(|status| (*status as u8).to_string()).collect();
    format!("status IN ({})", numbers.join(", "))
}

/// An expression for `sort_key` in the rows of this ordering key that wait for it.
pub(super) fn key_hash(key: &str) -> String {
    format!("CRC32({key})")
}

/// A condition for the rows in `FollowUp` that do not pass their ordering key on.
pub(super) fn keeps_order() -> String {
    format!("(status = 3 AND {})", Marks::KEEPS_ORDER.sql())
}

/// An expression for `sort_key` in the queued rows of this tenant. It is too long to forge, so that no
/// tenant can take another's turns, and negative, so that as a time it is always due.
pub(super) fn tenant_hash(tenant: &str) -> String {
    format!("-CAST(CONV(LEFT(SHA2(COALESCE({tenant}, ''), 256), 15), 16, 10) AS SIGNED)")
}

/// A handler or a dead-letter callback has the row, and its token is their fence.
pub(super) const CLAIMED: &str = "state IN (11, 14)";
/// Pending, and neither a claim nor a hand-off has put a token into it. Only such a row can be in a
/// brief claim, and whatever takes it out of one gives it a token.
pub(super) const NO_TOKEN: &str = "(token = 0 AND state IN (1, 2, 3, 5, 6, 7, 8, 16, 17, 18))";
/// For a pending row: takes away the token by which a hand-off would know it.
pub(super) const NO_HAND_OFF: &str = "token = IF(group_id = 0, LEAST(token, 1), token)";
/// Its first run is still to come. A brief claim would not show here.
pub(super) const UNSTARTED: &str = "(status = 0 AND owner = 0
    AND (TIMESTAMPDIFF(MICROSECOND, expires_at, UTC_TIMESTAMP(6)) >= 0) IS NOT TRUE)";
/// It will never start, though no consumer has closed it yet. A brief claim would not show here.
/// As for a claim, a date that does not exist never comes.
pub(super) const EXPIRED: &str =
    "(status = 0 AND (TIMESTAMPDIFF(MICROSECOND, expires_at, UTC_TIMESTAMP(6)) >= 0) IS TRUE)";
/// For a message whose handler has recorded progress: it has started, and does not kill its process.
pub(super) const UNDER_WAY: &str = "expires_at = NULL, crash_count = 0";
/// No handler has had the row, unless in a brief claim: a run that leaves it pending leaves a history.
pub(super) const UNTRIED: &str = "(status = 0 AND failures IS NULL)";
/// For a message that is pending again without a failure, so that it is not [`UNTRIED`].
#[cfg(feature = "workflow")]
pub(super) const TRIED: &str = "failures = COALESCE(failures, '[]')";
/// Some loop still has to do something with the row.
pub(super) const ACTIVE: &str = "state < 20";
/// In no group and not yet due, so its sender can still cancel or move it.
pub(super) const AMENDABLE: &str = "(state IN (0, 1, 2, 3) AND execute_at > UTC_TIMESTAMP(6))";
/// Closed before it had a group, as a cancel leaves it.
pub(super) const CANCELLED: &str = "(status = 4 AND group_id = 0)";

/// `Ready`, with the row's own priority.
const READY: &str = "7 + SIGN(priority)";
const QUEUED: &str = "17 + SIGN(priority)";
const NEW: &str = "2 + SIGN(priority)";

/// A change of state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Transition {
    /// To where the defaults of the columns put a row that is sent with its marks. Only for an `UPDATE`
    /// of one table on our own connection, which makes its assignments in order.
    Admit,
    /// For a row that its sender has just inserted as admitted: the router is to decide instead.
    Unadmit,
    /// To `Ready`. An ordered message holds its key from now on.
    Ready,
    /// The same, at the end of a claim.
    Requeue,
    /// To `Queued`. An ordered message holds its key from now on.
    Enqueue,
    /// To `Blocked`.
    Block,
    /// Stays `Running`, as the first of a [run](super::claim::runs) whose last holds the key.
    LeadRun,
    /// From such a run back to `Blocked`.
    LeaveRun { crashed: bool },
    /// To `Suspect`.
    Suspect,
    /// To `Isolated`.
    Isolate,
    /// To `Running`, or from `Callback` to `CallbackRunning`.
    Claim,
    /// From `Blocked` to `Running`. It holds its key from now on.
    ClaimSuccessor,
    /// To `Callback`.
    QueueCallback,
    /// To `CallbackGivenUp`.
    GiveUpCallback,
    /// Every ending goes through here, so this alone decides what a finished message still owes.
    End { status: Status, key: OrderingKey, callback: bool },
    /// As `CLOSE`, and its deduplication key is free from then on.
    Cancel,
    /// Out of `FollowUp`, once it owes nothing more.
    FollowedUp,
    /// Back to pending, as if it had just been sent. An ordered message without its key lines up again.
    Resend,
    /// Gets another due time. It leaves `NewTenant` and `Queued`, which hold only what is due.
    Reschedule,
}

/// What an ending does with the ordering key, if the message holds one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum OrderingKey {
    /// Later messages wait behind it. Only for a dead letter.
    Keep,
    /// The message goes through `FollowUp`.
    PassOn,
    /// The same transaction has passed it on or dropped it.
    Gone,
}

impl Transition {
    pub(crate) const DONE: Self = Self::end(Status::Done, OrderingKey::PassOn);
    pub(crate) const CLOSE: Self = Self::end(Status::Closed, OrderingKey::PassOn);

    /// Whether it ends a handler's claim so that the message runs again.
    pub(super) fn is_pending(self) -> bool {
        !matches!(self, Self::End { .. } | Self::QueueCallback | Self::GiveUpCallback)
    }

    /// An ending with no callback.
    pub(crate) const fn end(status: Status, key: OrderingKey) -> Self {
        Self::End { status, key, callback: false }
    }

    /// The assignments of an `UPDATE`, which leave the due time as it is.
    pub(super) fn sql(self) -> String {
        self.assignments("execute_at")
    }

    /// The same, with a new due time. No assignment reads a column that an earlier one has written,
    /// because the servers differ on which value it would get.
    pub(super) fn sql_due(self, due: &str) -> String {
        format!("{}, execute_at = {due}", self.assignments(due))
    }

    fn assignments(self, due: &str) -> String {
        let (by_due, by_key) = (micros(due), key_hash("ordering_key"));
        let to = |state: State, status: Status, sort_key: &str| {
            let status = status as u8;
            format!("state = {state}, status = {status}, sort_key = {sort_key}, updated_at = {NOW}")
        };
        match self {
            Self::Admit => format!("updated_at = {NOW}, state = DEFAULT, sort_key = DEFAULT"),
            Self::Unadmit => format!(
                "state = IF(ordering_key IS NULL, {}, {}), sort_key = {}, marks = marks & ~{}",
                State::NewKeyed,
                State::NewOrdered,
                key_hash("COALESCE(ordering_key, dedup_key)"),
                Marks::ADMITTED,
            ),
            Self::Ready => format!(
                "state = {READY}, status = 0, sort_key = {by_due}, holds_key = ordering_key IS NOT NULL"
            ),
            Self::Requeue => format!("{}, updated_at = {NOW}", Self::Ready.assignments(due)),
            Self::Enqueue => format!(
                "state = {QUEUED}, sort_key = {}, holds_key = ordering_key IS NOT NULL, updated_at = {NOW}",
                tenant_hash("tenant"),
            ),
            Self::Block => to(State::Blocked, Status::Pending, &by_key),
            Self::LeadRun => format!("sort_key = {by_key}, holds_key = 0"),
            Self::LeaveRun { crashed } => format!(
                "{}, holds_key = 0, crash_count = crash_count + {crashed}",
                Self::Block.assignments(due)
            ),
            Self::Suspect => to(State::Suspect, Status::Pending, &by_due),
            Self::Isolate => to(State::Isolated, Status::Pending, &by_due),
            Self::Claim => format!(
                "state = IF(status = 3, {}, {}), status = IF(status = 3, 3, 1), updated_at = {NOW}",
                State::CallbackRunning,
                State::Running,
            ),
            Self::ClaimSuccessor => to(State::Running, Status::Running, &by_due) + ", holds_key = 1",
            Self::QueueCallback => to(State::Callback, Status::Dead, &by_due),
            Self::GiveUpCallback => to(State::CallbackGivenUp, Status::Dead, NOW_MICROS),
            Self::End { status, key, callback } => {
                let rest = match status {
                    Status::Done => State::Done,
                    Status::Dead if callback => State::Callback,
                    Status::Dead => State::Dead,
                    _ => State::Closed,
                };
                let (debts, keeps) = (Marks::DEBTS.sql(), Marks::KEEPS_ORDER);
                let owes = match key {
                    // The end of a callback is no further ending.
                    OrderingKey::Keep => format!("{debts} AND status <> 3"),
                    OrderingKey::PassOn => format!("{debts} OR holds_key"),
                    OrderingKey::Gone => debts,
                };
                let key = match (key, status) {
                    (OrderingKey::Gone, _) => ", holds_key = 0".into(),
                    (OrderingKey::Keep, _) => format!(", marks = marks | {keeps}"),
                    (_, Status::Dead) => format!(", marks = marks & ~{keeps}"),
                    _ => String::new(),
                };
                let state = format!("IF({owes}, {}, {rest}){key}", State::FollowUp);
                let (status, callbacks) =
                    (status as u8, if callback { "" } else { ", callbacks_left = 0" });
                format!(
                    "state = {state}, status = {status}, sort_key = {NOW_MICROS}, updated_at = {NOW}{callbacks}"
                )
            }
            Self::Cancel => format!(
                "state = IF({} OR holds_key OR dedup_key IS NOT NULL, {}, {}), status = 4,
                sort_key = {NOW_MICROS}, updated_at = {NOW}, marks = marks | IF(dedup_key IS NULL, 0, {})",
                Marks::DEBTS.sql(),
                State::FollowUp,
                State::Closed,
                Marks::UNTIL_FINISHED,
            ),
            Self::FollowedUp => format!(
                "state = CASE WHEN status = 2 THEN {} WHEN status = 4 THEN {}
                    WHEN callbacks_left > 0 THEN {} ELSE {} END, holds_key = holds_key AND {}",
                State::Done,
                State::Closed,
                State::Callback,
                State::Dead,
                keeps_order(),
            ),
            Self::Resend => {
                let cancelled = Marks::CANCELLED;
                let lacks_key = "ordering_key IS NOT NULL AND NOT holds_key";
                format!(
                    "state = IF({lacks_key}, {}, IF(group_id = 0, {NEW}, {READY})), status = 0,
                    sort_key = IF({lacks_key}, {by_key}, {by_due}), retry_count = 0, crash_count = 0,
                    callbacks_left = 0, expires_at = NULL, updated_at = {NOW}, marks = marks & ~{cancelled}",
                    State::NewOrdered,
                )
            }
            Self::Reschedule => format!(
                "sort_key = IF(state IN (0, 4, 5), sort_key, {by_due}), updated_at = {NOW},
                state = CASE WHEN state = 19 THEN {NEW} WHEN state IN (16, 17, 18) THEN {READY} ELSE state END"
            ),
        }
    }
}
