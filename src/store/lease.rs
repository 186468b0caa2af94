//! A transaction on a connection from the application's pool, which always goes back clean.

use std::ops::{Deref, DerefMut};
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use sqlx::pool::PoolConnection;
use sqlx::{MySql, MySqlPool, SqlSafeStr, Transaction};

use super::connections::connect;
use super::fault::{self, within};
use super::insert::PROBE;
use super::rows::BY_ID;
use super::settle::MARK_DONE;
use super::sql::{execute, fetch_and_last};
use super::{Fence, Store};
use crate::Error;

/// For each statement. Longer than InnoDB's default wait for a lock.
pub(super) const DEADLINE: Duration = Duration::from_secs(60);
/// How long a dropped transaction's last statement may go on before its connection is closed.
const ROLLBACK_DEADLINE: Duration = Duration::from_secs(2);

/// With autocommit off, what a handler writes after a swallowed deadlock stays uncommitted, and the
/// missing savepoint tells of it.
const BEGIN_SETTLING: &str = "SET autocommit = 0; BEGIN; SAVEPOINT mq_handler";

type Inner = Transaction<'static, MySql>;

#[derive(Debug)]
pub(crate) struct Lease {
    /// Taken only by what consumes the lease.
    tx: Option<Inner>,
    pool: MySqlPool,
    settles: Option<Fence>,
}

impl Store {
    pub(crate) async fn acquire(&self) -> sqlx::Result<PoolConnection<MySql>> {
        self.pool.acquire().await
    }

    /// Must run to its end, or the connection could go back to the pool inside a transaction.
    pub(crate) async fn begin(
        &self,
        conn: PoolConnection<MySql>,
        settles: Option<Fence>,
    ) -> sqlx::Result<Lease> {
        let statement = settles.map(|_| BEGIN_SETTLING.into_sql_str());
        // What `Pool::begin` calls, apart from the wait for a connection, which may be cancelled.
        let tx = within(DEADLINE, Transaction::begin(conn, statement)).await?;
        Ok(Lease { tx: Some(tx), pool: self.pool.clone(), settles })
    }

    /// Must run to its end. `alive` says that nothing has run since the transaction was last probed.
    pub(crate) async fn commit(&self, mut lease: Lease, alive: bool) -> Result<(), Error> {
        let lost = |error: sqlx::Error| {
            Error::TransactionLost(
                Some(error).filter(|e| fault::number(e) != Some(fault::NO_SAVEPOINT)),
            )
        };
        let committed = match lease.settles {
            Some(Fence { row, token }) => {
                let sql = format!(
                    "RELEASE SAVEPOINT mq_handler; {prefix}UPDATE {BY_ID} SET {MARK_DONE}
                    WHERE id = {id} AND copy = {copy} AND token = {token} AND status = 1",
                    prefix = self.server.past_snapshot(),
                    id = row.id,
                    copy = row.copy,
                );
                if within(DEADLINE, execute(&mut lease, sql)).await.map_err(lost)? == 0 {
                    return Err(Error::ClaimLost);
                }
                let committed =
                    within(DEADLINE, execute(&mut lease, "COMMIT; SET autocommit = 1")).await;
                committed.map(|_| drop(lease.tx.take()))
            }
            None => {
                if !alive {
                    within(DEADLINE, execute(&mut lease, PROBE)).await.map_err(lost)?;
                }
                match lease.tx.take() {
                    Some(tx) => within(DEADLINE, tx.commit()).await,
                    None => Ok(()),
                }
            }
        };
        committed.map_err(|error| match fault::is_conflict(&error) || fault::is_read_only(&error) {
            true => Error::TransactionLost(Some(error)),
            false => Error::CommitUnknown(error),
        })
    }
}

impl Lease {
    /// Must run to its end.
    pub(crate) async fn rollback(mut self) -> Result<(), Error> {
        match self.tx.take() {
            Some(tx) => {
                Ok(roll_back(tx, self.pool.clone(), self.settles.is_some(), DEADLINE).await?)
            }
            None => Ok(()),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let (Some(tx), Ok(runtime)) = (self.tx.take(), tokio::runtime::Handle::try_current()) {
            let settling = self.settles.is_some();
            runtime.spawn(roll_back(tx, self.pool.clone(), settling, ROLLBACK_DEADLINE));
        }
    }
}

/// A query that was dropped midway can leave replies unread, and sqlx would then hang or hand them
/// to the next user. So the connection has to echo a number, or it is closed.
async fn roll_back(
    mut tx: Inner,
    pool: MySqlPool,
    settling: bool,
    deadline: Duration,
) -> sqlx::Result<()> {
    let asked = i64::from(fastrand::u32(1..));
    let restore = if settling { "SET autocommit = 1;" } else { "" };
    // A former primary gives no echo, so that the pool lets go of it.
    let sql = format!("ROLLBACK; {restore} SELECT IF(@@read_only IN ('0', 'OFF'), {asked}, 0)");
    let echo =
        AssertUnwindSafe(within(deadline, fetch_and_last::<i64>(&mut tx, sql))).catch_unwind();
    let result = match echo.await {
        Ok(Ok((_, echo))) if echo == asked => return Ok(()),
        Ok(Err(error)) => Err(error),
        _ => Ok(()),
    };
    tokio::spawn(discard(tx, pool));
    result
}

/// A sqlx transaction does not give up its connection, except in exchange for another. It gets one
/// that the server has hung up on, which the pool then throws away.
async fn discard(mut tx: Inner, pool: MySqlPool) {
    while !pool.is_closed() {
        let spare = within(ROLLBACK_DEADLINE * 5, async {
            let mut spare = connect(&pool).await?;
            execute(&mut spare, "ROLLBACK RELEASE").await?;
            Ok(spare)
        });
        match spare.await {
            Ok(spare) => return *tx = spare,
            Err(_) => tokio::time::sleep(Duration::from_millis(250)).await,
        }
    }
}

impl Deref for Lease {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        self.tx.as_ref().expect("only consuming the lease takes its transaction")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Inner {
        self.tx.as_mut().expect("only consuming the lease takes its transaction")
    }
}
