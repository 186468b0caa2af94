//! A drain beside rows of the same topic that it must not touch.

use anyhow::Result;
use sqlx::{AssertSqlSafe, Executor};

use super::{Contender, MESSAGES, Workload, drain};
use crate::database::Database;
use crate::designs::{Library, TOPIC_NAME};
use crate::report::{Figures, rate};
use crate::trial::Trial;

const ROWS_A_STATEMENT: usize = 20_000;

pub fn workload() -> Workload {
    let about = "a drain beside 10 done rows and 5 that are not due, for each message";
    Workload::new("crowded", about, drain::BACKLOG)
        .with(Contender::new("crowded", run).versus("empty", 0.8))
        .with(drain::plain("empty"))
}

async fn run(trial: Trial) -> Result<Figures> {
    let messages = trial.size.messages;
    let library = Library::open(&trial.database).await?;
    let payload = serde_json::to_string(&trial.order(0))?;
    tokio::try_join!(
        plant(&trial.database, 10 * messages, &payload, 2, 0),
        plant(&trial.database, 5 * messages, &payload, 0, 1),
    )?;
    trial.fill(&library).await?;
    let time = trial.drain(&library).await?;
    Ok(rate(messages, time, MESSAGES))
}

/// The server makes the rows itself, which spares sending them.
pub async fn plant(
    database: &Database,
    rows: usize,
    payload: &str,
    status: u8,
    days_ahead: u8,
) -> Result<()> {
    let mut connection = database.connect().await?;
    for planted in (0..rows).step_by(ROWS_A_STATEMENT) {
        let zeros = vec!["0"; ROWS_A_STATEMENT.min(rows - planted)].join(",");
        let sql = format!(
            "INSERT INTO mq_message (topic, payload, status, execute_at)
            SELECT '{TOPIC_NAME}', '{payload}', {status}, UTC_TIMESTAMP(6) + INTERVAL {days_ahead} DAY
            FROM JSON_TABLE('[{zeros}]', '$[*]' COLUMNS (n FOR ORDINALITY)) AS series"
        );
        connection.execute(AssertSqlSafe(sql)).await?;
    }
    Ok(())
}
