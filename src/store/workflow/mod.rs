//! The tables of workflows.
//!
//! A run is its start message: the claim on that row is the right to execute the run, and fences every
//! write to its steps. The row stays pending while the run waits, and holds the run's key in `mq_dedup`.
//! The purge, cancels and the counting of fan-outs are in every build, because any instance may have to do them.

#[cfg(feature = "workflow")]
mod admin;
pub(super) mod cancel;
pub(super) mod fan_out;
#[cfg(feature = "workflow")]
mod inbox;
#[cfg(feature = "workflow")]
mod look;
pub(super) mod purge;
#[cfg(feature = "workflow")]
mod record;
#[cfg(feature = "workflow")]
mod sets;
#[cfg(feature = "workflow")]
mod write;

use sqlx::MySqlConnection;

use super::Result;
use super::sql::{execute, literal, string};
#[cfg(feature = "workflow")]
pub(crate) use {
    admin::Repair,
    fan_out::{HEADER as FAN_OUT_HEADER, Part},
    inbox::{Delivery, RunKey, undecodable_signal},
    look::Summary,
    record::{Load, Loaded, Mark, Record},
    write::{Then, Write, Written},
};

/// A workflow's name follows this in the topic of its runs.
pub(crate) const RUNS: &str = "workflow:";
/// The same for its signals, whose ordering key is the key of their run.
pub(crate) const SIGNALS: &str = "workflow-signal:";
/// Why the run of the message `m` has failed, if it has: the error of its `Mark::End`.
#[cfg(feature = "testing")]
pub(super) const RUN_FAILURE: &str =
    "(SELECT s.error FROM mq_step s WHERE s.run_id = m.id AND s.seq = 4294967295 AND s.status = 2)";
/// The header of a child run, with the workflow and the key of its parent as a JSON array.
pub(crate) const PARENT_HEADER: &str = "mq-parent";
/// The header that names a signal.
pub(crate) const SIGNAL_HEADER: &str = "signal";
/// The signal that cancels a run.
pub(crate) const CANCEL: &str = "mq:cancel";

/// Sends a signal to the run of this workflow and key, in a transaction of ours.
async fn send_signal(
    conn: &mut MySqlConnection,
    (workflow, key): (&str, &str),
    tenant: Option<&[u8]>,
    name: &str,
    payload: &[u8],
) -> Result<()> {
    let sql = format!(
        "INSERT INTO mq_message (topic, ordering_key, tenant, headers, payload) VALUES ({}, {}, {}, {}, {})",
        literal(format!("{SIGNALS}{workflow}")),
        literal(key),
        tenant.map_or("NULL".into(), literal),
        string(&serde_json::json!({ SIGNAL_HEADER: name }).to_string()),
        literal(payload),
    );
    execute(conn, sql).await.map(drop)
}

/// A condition for the row `g` of `mq_group` that executes the runs, or takes the signals, of a topic.
#[cfg(feature = "workflow")]
fn own_group(topic: &str) -> String {
    let name = literal(crate::DEFAULT_GROUP);
    format!("g.topic = {topic} AND g.removed = 0 AND g.name = {name}")
}

/// The statements that move every wait into the past. A run that an instance keeps in memory is read
/// again, because its message seems to be another.
#[cfg(feature = "testing")]
pub(super) fn bring_forward(earlier: impl Fn(&str) -> String) -> String {
    format!(
        "UPDATE mq_message SET created_at = {} WHERE topic LIKE '{RUNS}%' OR topic LIKE '{SIGNALS}%';
        UPDATE mq_step SET started_at = {}, updated_at = {}, due_at = {}",
        earlier("created_at"),
        earlier("started_at"),
        earlier("updated_at"),
        earlier("due_at"),
    )
}
