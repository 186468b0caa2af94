//! `state.rs` and the server agree: on new rows, on every predicate, and on every transition.

use sqlx::MySqlConnection;

use super::sql::{NOW, NOW_MICROS, execute, fetch, get, micros};
use super::state::{ACTIVE, AMENDABLE, CANCELLED, CLAIMED, NO_TOKEN, UNSTARTED};
use super::state::{has_status, key_hash, tenant_hash};
use super::{Marks, OrderingKey, SortedBy, State, Transition};
use crate::Priority::{self, Normal};
use crate::records::Status;
use crate::testing::TestDatabase;

const DUE: &str = "TIMESTAMP'2100-01-01 00:00:00.5'";

const PAST: &str = "TIMESTAMP'2000-01-01 00:00:00.5'";

fn is_due(state: State) -> bool {
    matches!(state, State::NewTenant | State::Queued(_))
}

/// What a transition can depend on.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Row {
    state: State,
    status: Status,
    priority: Priority,
    grouped: bool,
    ordered: bool,
    holds_key: bool,
    callback: bool,
    marks: Marks,
}

/// Every row that the queue can leave.
fn rows() -> Vec<Row> {
    use State::*;
    let mut rows = Vec::new();
    for (state, priority) in
        State::ALL.into_iter().flat_map(|it| Priority::HIGHEST_FIRST.map(|rank| (it, rank)))
    {
        for (&status, bits) in
            state.statuses().iter().flat_map(|it| (0..64).map(move |bits| (it, bits)))
        {
            let [grouped, ordered, holds_key, callback] = [1, 2, 4, 8].map(|bit| bits & bit > 0);
            let (owes, keeps) = (bits & 16 > 0, bits & 32 > 0);
            let marks = [(owes, Marks::FAN_OUT), (keeps, Marks::KEEPS_ORDER)];
            let marks = marks.iter().filter(|it| it.0).fold(Marks::default(), |all, it| all | it.1);
            let key_fits = match state {
                NewKeyed | New(_) | NewTenant => !ordered && !holds_key,
                NewOrdered | Blocked => ordered && !holds_key,
                Ready(_) | Queued(_) | Suspect | Isolated | Running => holds_key == ordered,
                FollowUp => (ordered && holds_key) || (owes && !holds_key),
                Done | Closed => !holds_key,
                _ => ordered || !holds_key,
            };
            let callback_fits = match state {
                Callback | CallbackRunning => callback,
                FollowUp => !callback || status == Status::Dead,
                _ => !callback,
            };
            let priority_fits =
                !matches!(state, New(own) | Ready(own) | Queued(own) if own != priority);
            if state.is_possible(grouped)
                && key_fits
                && callback_fits
                && priority_fits
                && (!ordered || priority == Normal)
            {
                rows.push(Row {
                    state,
                    status,
                    priority,
                    grouped,
                    ordered,
                    holds_key,
                    callback,
                    marks,
                });
            }
        }
    }
    rows
}

/// Where the transition takes the row, if it is ever applied to such a row.
fn expected(transition: Transition, row: Row) -> Option<(State, Status, bool)> {
    use {State::*, Status as S, Transition as T};
    let Row { state, status, priority, holds_key, .. } = row;
    let (owes, keeps) = (row.marks.has(Marks::DEBTS), row.marks.has(Marks::KEEPS_ORDER));
    let resting = |status, callback| match status {
        S::Done => Done,
        S::Dead => {
            if callback {
                Callback
            } else {
                Dead
            }
        }
        _ => Closed,
    };
    Some(match (transition, state) {
        (T::Ready, New(_) | NewOrdered | NewTenant | Blocked | Queued(_))
        | (T::Requeue, Running | Suspect | Queued(_)) => (Ready(priority), S::Pending, row.ordered),
        (T::Enqueue, New(_) | NewOrdered | NewTenant | Ready(_)) => {
            (Queued(priority), S::Pending, row.ordered)
        }
        (T::Block, NewOrdered) | (T::LeaveRun { .. }, Running) if row.ordered => {
            (Blocked, S::Pending, false)
        }
        (T::Suspect, Running) => (Suspect, S::Pending, holds_key),
        (T::Isolate, Running) => (Isolated, S::Pending, holds_key),
        (T::Claim, New(_) | Ready(_) | Queued(_) | Suspect | Isolated) => {
            (Running, S::Running, holds_key)
        }
        (T::ClaimSuccessor, Blocked) => (Running, S::Running, true),
        (T::Claim, Callback) => (CallbackRunning, S::Dead, holds_key),
        (T::QueueCallback, CallbackRunning | CallbackGivenUp) => (Callback, S::Dead, holds_key),
        (T::GiveUpCallback, CallbackRunning) => (CallbackGivenUp, S::Dead, holds_key),
        (T::End { status, key: OrderingKey::PassOn, .. }, _) if holds_key => {
            (FollowUp, status, true)
        }
        (T::End { status, key: OrderingKey::Keep, .. }, _) if status != S::Dead => return None,
        (T::End { status: end, key, .. }, _)
            if owes && (key != OrderingKey::Keep || status != S::Dead) =>
        {
            (FollowUp, end, holds_key && key == OrderingKey::Keep)
        }
        (T::End { status, key, callback }, _) => {
            (resting(status, callback), status, holds_key && key == OrderingKey::Keep)
        }
        (T::FollowedUp, FollowUp) => {
            (resting(status, row.callback), status, holds_key && keeps && status == S::Dead)
        }
        (T::Resend, _) if row.ordered && !holds_key => (NewOrdered, S::Pending, false),
        (T::Resend, _) => {
            (if row.grouped { Ready(priority) } else { New(priority) }, S::Pending, holds_key)
        }
        (T::Admit, NewKeyed) => (New(priority), status, false),
        (T::Admit, NewOrdered) => (state, status, false),
        (T::Unadmit, NewKeyed | NewOrdered) => (state, status, false),
        (T::Cancel, _) if status == S::Pending => (
            if owes || holds_key || state == NewKeyed { FollowUp } else { Closed },
            S::Closed,
            holds_key,
        ),
        (T::Reschedule, NewKeyed | New(_) | NewOrdered | Blocked | Ready(_) | Callback) => {
            (state, status, holds_key)
        }
        (T::Reschedule, NewTenant) => (New(priority), status, holds_key),
        (T::Reschedule, Queued(_)) => (Ready(priority), status, holds_key),
        _ => return None,
    })
}

fn sort_key(state: State) -> String {
    match state.sorted_by() {
        SortedBy::DueTime => micros("execute_at"),
        SortedBy::Key if state == State::NewTenant => {
            "CRC32('acme') * 4 + 1 + SIGN(priority)".into()
        }
        SortedBy::Tenant => tenant_hash("tenant"),
        SortedBy::Key if state == State::NewKeyed => key_hash("dedup_key"),
        SortedBy::Key => key_hash("ordering_key"),
        SortedBy::EndTime => micros("updated_at"),
    }
}

/// Replaces the table's rows. Each has its index plus one as its id.
async fn plant(conn: &mut MySqlConnection, rows: &[Row]) {
    let values = (1..).zip(rows).map(|(id, it)| {
        let key = if it.ordered { "'key'" } else { "NULL" };
        let dedup_key = if it.state == State::NewKeyed { "'dedup'" } else { "NULL" };
        let (status, priority) = (it.status as u8, it.priority as i8);
        let Row { state, grouped, holds_key, callback, marks, .. } = it;
        let due = if is_due(*state) { PAST } else { DUE };
        format!("({id}, 't', '', {due}, {NOW}, {dedup_key}, {key}, {status}, {priority}, {grouped}, {holds_key}, {callback}, {marks}, {state}, {})", sort_key(*state))
    });
    let sql = format!(
        "DELETE FROM mq_message; INSERT INTO mq_message (id, topic, payload, execute_at, updated_at, dedup_key, ordering_key,
            status, priority, group_id, holds_key, callbacks_left, marks, state, sort_key) VALUES {}",
        super::sql::list(values)
    );
    execute(conn, sql).await.unwrap();
}

async fn connect() -> (TestDatabase, sqlx::pool::PoolConnection<sqlx::MySql>) {
    let db = TestDatabase::new().await.unwrap();
    crate::migrate(db.pool()).await.unwrap();
    let conn = db.pool().acquire().await.unwrap();
    (db, conn)
}

#[tokio::test]
async fn every_transition_takes_every_row_where_the_model_says() {
    use Transition::*;
    let (_db, mut conn) = connect().await;
    let mut transitions =
        vec![Ready, Requeue, Block, Suspect, Isolate, QueueCallback, GiveUpCallback, FollowedUp];
    transitions.extend([
        Enqueue,
        Claim,
        ClaimSuccessor,
        Resend,
        Reschedule,
        Admit,
        Unadmit,
        Cancel,
        LeaveRun { crashed: true },
    ]);
    for key in [OrderingKey::Keep, OrderingKey::PassOn, OrderingKey::Gone] {
        transitions.extend(
            [Status::Done, Status::Dead, Status::Closed].map(|it| Transition::end(it, key)),
        );
        transitions.push(End { status: Status::Dead, key, callback: true });
    }
    for transition in transitions {
        let rows: Vec<Row> =
            rows().into_iter().filter(|row| expected(transition, *row).is_some()).collect();
        if rows.is_empty() {
            continue;
        }
        plant(&mut conn, &rows).await;
        let set = match transition {
            Requeue | Resend | Reschedule | QueueCallback => {
                transition.sql_due("execute_at + INTERVAL 1 DAY")
            }
            Enqueue => transition.sql_due(PAST),
            Admit => format!("marks = {}, {}", Marks::ADMITTED, transition.sql()),
            _ => transition.sql(),
        };
        execute(&mut conn, format!("UPDATE mq_message SET {set}")).await.unwrap();
        for (id, row) in (1..).zip(rows) {
            let (state, status, holds_key) = expected(transition, row).unwrap();
            // A callback that has just been queued is due at once, whatever the message's due time was.
            let at_once = state == State::Callback && matches!(transition, End { .. } | FollowedUp);
            let sorted = match (transition, row.state) {
                _ if at_once => format!("<= {NOW_MICROS}"),
                (Claim, queued @ State::Queued(_)) => format!("= {}", sort_key(queued)),
                _ => format!("= {}", sort_key(state)),
            };
            let sql = format!(
                "SELECT state, status, holds_key, sort_key {sorted} FROM mq_message WHERE id = {id}"
            );
            let found = fetch(&mut conn, sql).await.unwrap().remove(0);
            let found: [u8; 4] = [0, 1, 2, 3].map(|index| get(&found, index).unwrap());
            assert_eq!(
                found,
                [state.code(), status as u8, holds_key.into(), 1],
                "{transition:?} of {row:?}"
            );
        }
    }
}

#[tokio::test]
async fn every_predicate_holds_for_exactly_its_states() {
    let ((_db, mut conn), rows) = (connect().await, rows());
    assert!(State::ALL.iter().all(|state| rows.iter().any(|row| row.state == *state)));
    plant(&mut conn, &rows).await;
    let dead = has_status(&[Status::Dead]);
    type Predicate<'a> = (&'a str, fn(&Row) -> bool);
    let predicates: [Predicate<'_>; 7] = [
        (CLAIMED, |it| matches!(it.state, State::Running | State::CallbackRunning)),
        (NO_TOKEN, |it| {
            matches!(it.state, State::New(_) | State::Blocked | State::Ready(_) | State::Queued(_))
        }),
        (ACTIVE, |it| it.state.sorted_by() != SortedBy::EndTime || it.state == State::FollowUp),
        (AMENDABLE, |it| matches!(it.state, State::NewKeyed | State::New(_))),
        (UNSTARTED, |it| it.status == Status::Pending),
        (CANCELLED, |it| it.status == Status::Closed && !it.grouped),
        (&dead, |it| it.status == Status::Dead),
    ];
    for (predicate, holds) in predicates {
        let found = fetch(&mut conn, format!("SELECT {predicate} FROM mq_message ORDER BY id"))
            .await
            .unwrap();
        let found: Vec<bool> = found.iter().map(|row| get(row, 0).unwrap()).collect();
        assert_eq!(found, Vec::from_iter(rows.iter().map(holds)), "{predicate}");
    }
}

#[tokio::test]
async fn a_plain_insert_is_new_and_the_server_refuses_a_status_that_its_state_cannot_have() {
    let (_db, mut conn) = connect().await;
    let new = Priority::HIGHEST_FIRST.map(|rank| (State::New(rank), rank as i8 * 5, "NULL"));
    for (state, priority, key) in new.into_iter().chain([(State::NewOrdered, 0, "'key'")]) {
        let sql = format!(
            "DELETE FROM mq_message; INSERT INTO mq_message (topic, payload, execute_at, priority, ordering_key)
            VALUES ('t', '', {DUE}, {priority}, {key});
            SELECT 1 FROM mq_message WHERE state = {state} AND sort_key = {}",
            sort_key(state)
        );
        assert_eq!(fetch(&mut conn, sql).await.unwrap().len(), 1, "{state:?}");
    }
    let keyed = format!(
        "INSERT INTO mq_message (topic, payload, dedup_key) VALUES ('t', '', 'dedup');
        SELECT 1 FROM mq_message WHERE state = {} AND sort_key = {}",
        State::NewKeyed,
        sort_key(State::NewKeyed)
    );
    assert_eq!(fetch(&mut conn, keyed).await.unwrap().len(), 1);
    let sql = format!(
        "DELETE FROM mq_message; INSERT INTO mq_message (topic, payload, execute_at, tenant, ordering_key)
        VALUES ('t', '', {DUE}, 'acme', NULL), ('t', '', {PAST}, 'acme', NULL);
        SELECT 1 FROM mq_message WHERE (state = {} AND sort_key = {} + CRC32('acme') % 1024) OR (state = {} AND sort_key = {});
        UPDATE mq_message SET state = {}, sort_key = 0, execute_at = {PAST}, ordering_key = 'key', dedup_key = 'dedup'",
        State::New(Normal),
        micros(DUE),
        State::NewTenant,
        sort_key(State::NewTenant),
        State::NewOrdered,
    );
    assert_eq!(fetch(&mut conn, sql).await.unwrap().len(), 2);
    for (state, status) in
        State::ALL.into_iter().flat_map(|state| Status::ALL.map(|it| (state, it)))
    {
        let sql = format!(
            "UPDATE mq_message SET state = {state}, status = {}, sort_key = {}",
            status as u8,
            sort_key(state)
        );
        assert_eq!(
            execute(&mut conn, sql).await.is_ok(),
            state.statuses().contains(&status),
            "{state:?} {status}"
        );
    }
}
