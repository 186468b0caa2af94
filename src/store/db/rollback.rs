//! Rolling a transaction back, so that its connection returns to the application's pool clean or not at all.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use sqlx::mysql::MySqlTransactionManager as Manager;
use sqlx::{MySql, MySqlConnection, MySqlPool, Transaction};
use sqlx_core::transaction::TransactionManager;

use super::autocommit::Autocommit;
use super::connections::connect;
use super::sql::{execute, fetch_and_last};
use crate::store::Result;
use crate::store::error::within;

/// How long a dropped transaction's last statement may go on before its connection is closed.
pub(super) const ROLLBACK_DEADLINE: Duration = Duration::from_secs(2);

/// A query that was dropped midway can leave replies unread, and sqlx would then hang or hand them
/// to the next user. So the connection has to echo a number, or it is closed.
pub(super) async fn roll_back(
    mut tx: Transaction<'static, MySql>,
    pool: MySqlPool,
    autocommit: Autocommit,
    deadline: Duration,
) -> Result<()> {
    let asked = i64::from(fastrand::u32(1..));
    let restore = if autocommit == Autocommit::OffInline { "SET autocommit = 1;" } else { "" };
    // A reader such as Aurora's lets a transaction begin and refuses its writes. It echoes wrongly.
    let sql = format!("ROLLBACK; {restore} SELECT {asked} + @@innodb_read_only");
    let echo = async {
        let (_, echo) = match fetch_and_last::<i64>(&mut tx, &sql).await {
            // The error of a dropped query, which sqlx reports without having sent ours.
            Err(error) if error.number().is_some() => fetch_and_last(&mut tx, &sql).await,
            result => result,
        }?;
        if echo == asked && autocommit == Autocommit::OffLeading {
            execute(&mut tx, "SET autocommit = 1").await?;
        }
        Result::<i64>::Ok(echo)
    };
    let echo = AssertUnwindSafe(within(deadline, echo)).catch_unwind();
    let result = match echo.await {
        Ok(Ok(echo)) if echo == asked => return Ok(()),
        Ok(Err(error)) => Err(error),
        _ => Ok(()),
    };
    tokio::spawn(discard(tx, pool));
    result
}

/// Closes the transaction's connection. sqlx gives no way to take it out, so it is swapped for one that
/// the server has hung up on, which the pool then throws away.
async fn discard(mut tx: Transaction<'static, MySql>, pool: MySqlPool) {
    while !pool.is_closed() {
        let spare = within(ROLLBACK_DEADLINE * 5, async {
            let mut spare = connect(&pool).await?;
            match execute(&mut spare, "ROLLBACK RELEASE").await {
                // Galera hangs up before it answers.
                Err(error) if !error.is_disconnect() => spoil(&mut spare).await.map(|()| spare),
                _ => Ok(spare),
            }
        });
        match spare.await {
            Ok(spare) => return *tx = spare,
            Err(_) => tokio::time::sleep(Duration::from_millis(250)).await,
        }
    }
}

/// For Vitess, which cannot be asked to hang up. The pool also throws a connection away if its last
/// rollback fails, as one does to a savepoint that is gone.
async fn spoil(conn: &mut MySqlConnection) -> Result<()> {
    Manager::begin(conn, None).await?;
    Manager::begin(conn, None).await?;
    execute(conn, "ROLLBACK").await.map(drop)
}
