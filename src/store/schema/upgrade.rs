//! Running the steps of an upgrade, or printing them as a script that does the same.

use std::time::Duration;

use sqlx::{Connection, MySqlConnection, MySqlPool};
use tokio::time::sleep;

use super::steps::{LIVE_INSTANCES, LOCK, SESSION, Step, steps};
use super::{DEADLINE, refuse};
use crate::Error;
use crate::store::Result;
use crate::store::connections::connect;
use crate::store::error::within;
use crate::store::sql::{execute, fetch, get, text};

/// For one round of a step. Dropping a large table is the slowest.
const STEP_DEADLINE: Duration = Duration::from_secs(600);
/// Lets the senders go on who queued behind a statement that waited for a lock in vain.
const PAUSE: Duration = Duration::from_secs(2);
/// ER_SIGNAL_EXCEPTION
const REFUSED: u16 = 1644;

/// How far [`migrate_with_progress`](crate::migrate_with_progress) has come with an upgrade.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UpgradeProgress {
    /// What it is about to do, in words for a person.
    pub step: &'static str,
    /// How much of the range of message ids is copied, from 0 to 100.
    pub percent: u8,
}

pub(super) async fn run(
    pool: &MySqlPool,
    mut report: impl FnMut(UpgradeProgress),
) -> Result<(), Error> {
    let mut conn = within(DEADLINE, connect(pool)).await?;
    // The server hangs up on a frozen process, which frees its lock for the next.
    let session = format!("{SESSION}; SET SESSION wait_timeout = {}", DEADLINE.as_secs());
    within(DEADLINE, execute(&mut conn, session)).await?;
    let mut last = None;
    let mut report = |progress: UpgradeProgress| {
        if last.replace(progress) != Some(progress) {
            tracing::info!(percent = progress.percent, "upgrading the schema: {}", progress.step);
        }
        report(progress);
    };
    for step in steps() {
        loop {
            match within(STEP_DEADLINE, round(&mut conn, &step, &mut report)).await {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) if error.is_conflict() => {
                    within(DEADLINE, execute(&mut conn, "ROLLBACK")).await?;
                    sleep(PAUSE).await;
                }
                Err(error) if error.number() == Some(REFUSED) => {
                    return refuse(within(DEADLINE, refusal(conn)).await?);
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
    let _ = within(DEADLINE, conn.close()).await;
    Ok(())
}

/// Runs the step once, and says so, if it is needed.
async fn round(
    conn: &mut MySqlConnection,
    step: &Step,
    report: &mut impl FnMut(UpgradeProgress),
) -> Result<bool> {
    let sql = format!("SELECT {}, CAST(@mq_percent AS UNSIGNED) LIMIT 1", step.condition);
    let row = fetch(conn, sql).await?.pop().ok_or(sqlx::Error::RowNotFound)?;
    let needed = get(&row, 0)?;
    if needed {
        report(UpgradeProgress { step: step.name, percent: get(&row, 1)? });
        execute(conn, &step.sql).await?;
    }
    Ok(needed)
}

async fn refusal(mut conn: MySqlConnection) -> Result<String> {
    let sql = format!(
        "SELECT CONCAT(' (', host, ', pid ', pid, ', heartbeat valid for ',
            TIMESTAMPDIFF(SECOND, UTC_TIMESTAMP(6), expires_at) + 1, ' s)')
        {LIVE_INSTANCES} ORDER BY expires_at DESC LIMIT 1"
    );
    let which = fetch(&mut conn, sql).await?.first().map(|row| text(row, 0)).transpose()?;
    let _ = conn.close().await;
    Ok(format!(
        "an instance of release 0.1 is alive{}: stop every instance that consumes, and migrate again. \
        One that was killed counts until its heartbeat expires",
        which.unwrap_or_default()
    ))
}

/// A script for the `mysql` client that upgrades the tables of release 0.1, as [`migrate`](crate::migrate) does.
///
/// It can be stopped and run again, and changes nothing in a database that is current. For a new
/// database, use [`INIT_SQL`](crate::INIT_SQL).
pub fn upgrade_sql() -> String {
    let pause = PAUSE.as_secs();
    let repeat = |Step { name, condition, sql }| {
        format!(
            "-- Step: {name}.
WHILE {condition} DO BEGIN
DECLARE EXIT HANDLER FOR 1205, 1213 BEGIN ROLLBACK; DO SLEEP({pause}); END;
{sql};
END; END WHILE;
"
        )
    };
    let steps = steps().into_iter().map(repeat).collect::<Vec<_>>().join("\n");
    format!(
        "-- Upgrades the tables of reliable-mq 0.1. It can be stopped and run again.
SET NAMES utf8mb4;
{SESSION};
DROP PROCEDURE IF EXISTS mq_upgrade;
DELIMITER //
CREATE PROCEDURE mq_upgrade() SQL SECURITY INVOKER BEGIN

{steps}
END//
DELIMITER ;
CALL mq_upgrade();
DROP PROCEDURE mq_upgrade;
DO RELEASE_LOCK({LOCK});
"
    )
}
