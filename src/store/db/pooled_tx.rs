//! A transaction on a connection from the application's pool: beginning it, and its commit.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sqlx::mysql::MySqlTransactionManager as Manager;
use sqlx::pool::PoolConnection;
use sqlx::{AssertSqlSafe, Connection, MySql, MySqlPool, SqlSafeStr, Transaction};
use sqlx_core::transaction::TransactionManager;

use super::autocommit::{Autocommit, STILL_OPEN};
use super::rollback::{ROLLBACK_DEADLINE, roll_back};
use super::spares::{self, LONGEST_LOAN};
use super::sql::{CALLER_DEADLINE as DEADLINE, NOW, PROBE, execute, list};
use super::vitess::in_transaction;
use crate::Error;
use crate::finish::to_the_end;
use crate::store::error::{NO_SAVEPOINT, within};
use crate::store::rows::BY_ID;
use crate::store::state::{CLAIMED, UNDER_WAY};
use crate::store::{Fence, Result, Store, Transition};

/// A former primary refuses this, before the caller has run anything on it.
const BEGIN: &str = "START TRANSACTION READ WRITE";
/// A longer list of ids could exceed the optimizer's memory, and the server would then scan the table.
const IDS_PER_UPDATE: usize = 1000;
/// ER_WRONG_VALUE_FOR_VAR, which a commit raises on purpose when its claim is lost.
const WRONG_VALUE: u16 = 1231;
/// After a refusal, how long the pool's connections are tested before use.
const DOUBT: Duration = Duration::from_secs(10);

pub(crate) type Spares = spares::Spares<PooledTx>;
type Inner = Transaction<'static, MySql>;

/// The claim that a handler's transaction settles.
#[derive(Clone, Debug)]
pub(crate) struct TxClaim {
    pub(crate) fence: Fence,
    /// The claim is a brief one, so the row does not have the fence yet.
    pub(crate) brief: bool,
    pub(crate) spares: Arc<Spares>,
    /// Of its message, for those that are sent in the transaction.
    pub(crate) shard_key: Option<Vec<u8>>,
}

#[derive(Debug)]
pub(crate) struct PooledTx {
    /// Taken only by what consumes it.
    tx: Option<Inner>,
    pool: MySqlPool,
    /// If set, the commit also runs these statements, and leaves the message running. For a workflow's steps.
    pub(crate) keeping_claim: Option<String>,
    /// What its commit settles.
    claims: Vec<TxClaim>,
    autocommit: Autocommit,
    /// When the connection left the pool.
    acquired: Instant,
}

impl Store {
    /// The way to turn autocommit off that works. After an outage another proxy may be in between, so it is found anew.
    pub(crate) async fn autocommit(&self) -> Result<Autocommit> {
        let outages = self.outages();
        let known = || self.autocommit.lock().filter(|(_, at)| *at >= outages);
        if let Some((way, _)) = known() {
            return Ok(way);
        }
        let _alone = self.trying_autocommit.lock().await;
        if let Some((way, _)) = known() {
            return Ok(way);
        }
        let way =
            within(DEADLINE, Autocommit::find(&self.pool, self.server.vitess.is_some())).await;
        let way = way.inspect_err(|error| self.work.observe(error))?;
        *self.autocommit.lock() = Some((way, outages));
        Ok(way)
    }

    /// Begins a transaction, passing over connections that still lead to a former primary.
    pub(crate) async fn begin(&self, claims: Vec<TxClaim>) -> Result<PooledTx> {
        let brief = claims.iter().filter(|claim| claim.brief).map(|claim| claim.fence);
        self.write_out(&brief.collect::<Vec<_>>()).await?;
        if let Some(mut spare) = claims.first().and_then(|claim| claim.spares.take()) {
            spare.claims = claims;
            return Ok(spare);
        }
        let autocommit = if claims.is_empty() { Autocommit::On } else { self.autocommit().await? };
        let mut attempts = self.pool.size() + 1;
        loop {
            let mut conn = self.pressure.watch(self.pool.acquire()).await?;
            // sqlx takes back a connection whose transaction was never ended, and begins nothing on it.
            if conn.is_in_transaction() {
                conn.close_on_drop();
                continue;
            }
            let doubted = *self.doubt_until.lock() > Instant::now();
            let begin = begin(conn, self.pool.clone(), claims.clone(), autocommit, doubted);
            match within(DEADLINE, to_the_end(begin)).await {
                Err(error) if error.is_read_only() && attempts > 0 => {
                    *self.doubt_until.lock() = Instant::now() + DOUBT;
                    attempts -= 1;
                }
                result => return result,
            }
        }
    }

    /// Must run to its end. `alive` says that nothing has run since the transaction was last probed.
    pub(crate) async fn commit(&self, mut tx: PooledTx, alive: bool) -> Result<(), Error> {
        let spares = tx.claims.first().map(|claim| claim.spares.clone());
        let spares =
            spares.filter(|_| tx.acquired.elapsed() < LONGEST_LOAN && !self.pressure.is_high());
        let (also, settling) = (tx.keeping_claim.take(), !tx.claims.is_empty());
        let sql = match tx.claims.first() {
            Some(_) => Some(self.settling_commit(&tx, also, spares.is_some())),
            // Any other depth is a nested transaction that the caller leaked.
            None if alive && Manager::get_transaction_depth(&tx) == 1 => None,
            None => Some(format!("{PROBE}; COMMIT")),
        };
        if self.server.vitess.is_some() && !settling && sql.is_some() {
            match within(DEADLINE, in_transaction(&mut tx)).await {
                Ok(true) => {}
                lost => return Err(Error::TransactionLost(lost.err().map(Into::into))),
            }
        }
        // Not `Transaction::commit`, which would keep the pool's slot for good if no answer came.
        let commit = async {
            match sql {
                Some(sql) => execute(&mut tx, sql).await.map(drop),
                // sqlx knows of this one, so no idle ROLLBACK follows it.
                None => Ok(Manager::commit(&mut tx).await?),
            }
        };
        within(DEADLINE, commit).await.map_err(|error| match error.number() {
            Some(WRONG_VALUE) => Error::ClaimLost,
            Some(NO_SAVEPOINT) => {
                // A proxy may have ended it.
                self.autocommit.lock().take_if(|_| settling);
                Error::TransactionLost(None)
            }
            // A handler's packet goes on after its `COMMIT`, and a server can step down in between.
            _ if settling && error.is_read_only() => Error::CommitUnknown(error.into()),
            _ if error.refuses_commit() => Error::TransactionLost(Some(error.into())),
            _ => Error::CommitUnknown(error.into()),
        })?;
        match spares {
            Some(spares) => spares.put(tx),
            // Dropping it turns autocommit on again, and nobody waits for that.
            None if tx.autocommit == Autocommit::OffLeading => drop(tx),
            None => drop(tx.tx.take()),
        }
        Ok(())
    }

    /// One packet, so that a host that vanishes cannot leave the messages' rows locked. The server
    /// stops at the first error, so a failed check means no commit. The savepoint is checked first,
    /// because outside a transaction the update would commit by itself.
    fn settling_commit(&self, tx: &PooledTx, also: Option<String>, chain: bool) -> String {
        let (commit, then) = match tx.autocommit {
            _ if chain => (self.server.commit_and_chain(), "; SAVEPOINT mq_handler"),
            Autocommit::OffInline => ("COMMIT", "; SET autocommit = 1"),
            _ => ("COMMIT", ""),
        };
        let set = also
            .as_ref()
            .map_or(Transition::DONE.sql(), |_| format!("{UNDER_WAY}, updated_at = {NOW}"));
        let (updates, also) = (self.fenced_updates(tx, &set), also.unwrap_or_default());
        format!("/* mq:commit */ {STILL_OPEN}; {updates} {also}{commit}{then}")
    }

    /// Statements that update the claimed rows, and fail with [`WRONG_VALUE`] if any claim is lost. They
    /// name each id, since at REPEATABLE READ a range would lock gaps against senders.
    fn fenced_updates(&self, tx: &PooledTx, set: &str) -> String {
        let mut fences: Vec<Fence> = tx.claims.iter().map(|claim| claim.fence).collect();
        fences.sort_unstable_by_key(|fence| (fence.token, fence.row));
        let alike = fences.chunk_by(|a, b| (a.token, a.row.copy) == (b.token, b.row.copy));
        let update = |fences: &[Fence]| {
            format!(
                "{prefix}UPDATE {BY_ID} SET {set}
                WHERE id IN ({ids}) AND copy = {copy} AND token = {token} AND {CLAIMED};
                SET autocommit = IF(ROW_COUNT() = {count}, {unchanged}, 2);",
                unchanged = tx.autocommit.value(),
                prefix = self.server.past_snapshot(),
                ids = list(fences.iter().map(|fence| fence.row.id)),
                copy = fences[0].row.copy,
                token = fences[0].token,
                count = fences.len(),
            )
        };
        alike.flat_map(|fences| fences.chunks(IDS_PER_UPDATE)).map(update).collect()
    }
}

async fn begin(
    mut conn: PoolConnection<MySql>,
    pool: MySqlPool,
    claims: Vec<TxClaim>,
    autocommit: Autocommit,
    doubted: bool,
) -> Result<PooledTx> {
    // Tested apart, because sqlx puts a connection whose `begin` failed back in the pool.
    if doubted && let Err(error) = execute(&mut conn, format!("{BEGIN}; ROLLBACK")).await {
        conn.close_on_drop();
        return Err(error);
    }
    let statement = claims.first().map_or(BEGIN.into(), |_| autocommit.begin(BEGIN));
    let statement = AssertSqlSafe(statement).into_sql_str();
    // What `Pool::begin` calls, apart from the wait for a connection, which may be cancelled.
    let tx = Transaction::begin(conn, Some(statement)).await?;
    let (tx, acquired) = (Some(tx), Instant::now());
    Ok(PooledTx { tx, pool, claims, autocommit, keeping_claim: None, acquired })
}

impl PooledTx {
    /// Must run to its end.
    pub(crate) async fn rollback(mut self) -> Result<(), Error> {
        match self.tx.take() {
            Some(tx) => Ok(roll_back(tx, self.pool.clone(), self.autocommit, DEADLINE).await?),
            None => Ok(()),
        }
    }
}

impl Drop for PooledTx {
    fn drop(&mut self) {
        if let (Some(tx), Ok(runtime)) = (self.tx.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(roll_back(tx, self.pool.clone(), self.autocommit, ROLLBACK_DEADLINE));
        }
    }
}

impl Deref for PooledTx {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        self.tx.as_ref().expect("only consuming it takes its transaction")
    }
}

impl DerefMut for PooledTx {
    fn deref_mut(&mut self) -> &mut Inner {
        self.tx.as_mut().expect("only consuming it takes its transaction")
    }
}
