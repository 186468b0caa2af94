//! Storing messages inside the caller's transaction.
//!
//! Users' bytes go only as parameters, because sqlx logs the text of statements on this connection.

use std::mem::ManuallyDrop;

use sqlx::{Connection, MySql, MySqlConnection, QueryBuilder};

use super::payloads;
use crate::chunks::split;
use crate::store;
use crate::store::dedup::take::Wanted;
use crate::store::error::{NO_SAVEPOINT, within};
use crate::store::sql::{CALLER_DEADLINE as DEADLINE, PROBE, execute, fetch_and_last, shape};
use crate::store::vitess::{check_single_shard, in_transaction, left_its_shard};
use crate::store::{Draft, Due, Marks, Result, Store};
use crate::{Error, Priority};

/// What a send stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Sent {
    /// The message's id, which every group's delivery shows.
    pub id: u64,
    /// The deduplication key was taken, so nothing was stored and `id` is the first message's.
    pub duplicate: bool,
}

/// What keeps half of a send from being committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Guard {
    /// Our own transaction, which refuses to commit after a send that did not finish.
    OwnTx {
        /// Nothing has run on it since it was last seen alive.
        alive: bool,
    },
    /// The application's own transaction, in which a send of several statements is undone by a savepoint.
    Savepoint,
}

impl Store {
    pub(crate) async fn insert(
        &self,
        conn: &mut MySqlConnection,
        guard: Guard,
        topic: &str,
        drafts: &[Draft],
        nonce: Option<u64>,
    ) -> Result<Vec<Sent>, Error> {
        let id_step = match (guard, drafts) {
            _ if self.spans_shards() => {
                self.probe_transaction(conn, 1).await?;
                check_single_shard(conn).await.map(|()| 1)?
            }
            (Guard::OwnTx { alive: true }, [_]) => 1,
            _ => self.probe_transaction(conn, drafts.len()).await?,
        };
        let ours = guard != Guard::Savepoint;
        // A transaction that was begun by hand cannot undo half of a send.
        let stores_apart = ours || conn.is_in_transaction();
        let send =
            Insert { store: self, address: &|_| Address { topic, nonce }, id_step, stores_apart };
        let keyed = drafts.iter().any(|draft| draft.key_to_take().is_some());
        let one_statement =
            drafts.len() <= 1 && !keyed && drafts.iter().all(|draft| send.apart(draft).is_none());
        if ours || one_statement {
            let result = send.all(conn, drafts).await;
            return self.finish_write(conn, result).await;
        }
        if !conn.is_in_transaction() {
            return Err(Error::InvalidInput(
                "a batch or a deduplication key needs a transaction that sqlx or the queue began"
                    .into(),
            ));
        }
        // Dropping sqlx's nested transaction is the one way to undo statements without awaiting.
        // Dropping its `begin` midway would roll back the caller's too, so that future is leaked.
        let mut begin = ManuallyDrop::new(Box::pin(conn.begin()));
        let nested = begin.as_mut().await;
        drop(ManuallyDrop::into_inner(begin));
        let mut nested = nested.map_err(|error| Error::TransactionLost(Some(error)))?;
        let result = async move {
            let stored = send.all(&mut nested, drafts).await?;
            within(DEADLINE, nested.commit()).await.map(|()| stored)
        }
        .await;
        if result.is_err() {
            // Runs the undo now. After a deadlock it fails, and the caller should not meet that.
            let _ = within(DEADLINE, conn.ping()).await;
        }
        self.finish_write(conn, result).await
    }

    /// Takes the result of a write on the caller's connection.
    pub(crate) async fn finish_write<T>(
        &self,
        conn: &mut MySqlConnection,
        result: Result<T>,
    ) -> Result<T, Error> {
        if result.as_ref().is_err_and(store::Error::is_read_only) {
            // The server then hangs up when the transaction ends, so the pool drops the connection.
            let _ = within(DEADLINE, execute(conn, "SET SESSION completion_type = 2")).await;
        }
        result.map_err(classify)
    }

    /// Checks that the transaction is alive. Returns the step between ids, if there will be several.
    pub(super) async fn probe_transaction(
        &self,
        conn: &mut MySqlConnection,
        rows: usize,
    ) -> Result<u64, Error> {
        let step = within(DEADLINE, async {
            if self.server.vitess.is_some() && !in_transaction(conn).await? {
                return Ok(None);
            }
            match rows {
                0 | 1 => execute(conn, PROBE).await.map(|_| Some(1)),
                _ => {
                    let sql = format!("{PROBE}; SELECT @@auto_increment_increment");
                    Ok(Some(fetch_and_last(conn, sql).await?.1))
                }
            }
        });
        match step.await {
            Ok(Some(step)) => Ok(step),
            Err(error) if error.number() != Some(NO_SAVEPOINT) => Err(classify(error)),
            _ if conn.is_in_transaction() => Err(Error::TransactionLost(None)),
            _ => Err(Error::NotInTransaction),
        }
    }
}

fn classify(error: store::Error) -> Error {
    // A lock timeout undoes only its statement, unless the server is set to do more.
    let timeout = error.number() == Some(1205);
    if (error.is_conflict() && !timeout) || error.is_disconnect() || left_its_shard(&error) {
        Error::TransactionLost(Some(error.into()))
    } else {
        error.into()
    }
}

/// Where a draft goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address<'a> {
    pub(crate) topic: &'a str,
    /// The token by which a hand-off knows its row.
    pub(crate) nonce: Option<u64>,
}

pub(super) struct Insert<'a> {
    pub(super) store: &'a Store,
    /// Of the draft at each index.
    pub(super) address: &'a (dyn Fn(usize) -> Address<'a> + Sync),
    pub(super) id_step: u64,
    /// Large payloads go into their own table.
    pub(super) stores_apart: bool,
}

impl Insert<'_> {
    fn apart(&self, draft: &Draft) -> Option<u32> {
        payloads::apart(draft.content.payload.len()).filter(|_| self.stores_apart && !draft.one_row)
    }

    pub(super) async fn all(
        &self,
        conn: &mut MySqlConnection,
        drafts: &[Draft],
    ) -> Result<Vec<Sent>> {
        let max_bytes = self.store.server.batch_bytes();
        let keys = drafts.iter().enumerate().filter_map(|(index, draft)| {
            Some(Wanted::new((self.address)(index).topic, draft.key_to_take()?, index))
        });
        let mut wanted: Vec<Wanted<'_>> = keys.collect();
        // Side by side, so that the lookup costs the sender no round trip.
        let (ids, ()) = tokio::join!(self.rows(conn, drafts), self.store.look_up(&mut wanted));
        let ids = ids?;
        wanted.iter_mut().for_each(|wanted| wanted.id = ids[wanted.index]);
        for part in split(&wanted, |_| 0, max_bytes, shape) {
            within(DEADLINE, self.store.take_keys(conn, &mut wanted[part])).await?;
        }

        let mut stored: Vec<Sent> = ids.iter().map(|&id| Sent { id, duplicate: false }).collect();
        let mut kept = vec![true; ids.len()];
        for Wanted { index, id, first, dropped, .. } in wanted {
            stored[index] = Sent { id: first.unwrap_or(id), duplicate: first.is_some() };
            kept[index] = !dropped;
        }
        let large = (0..ids.len()).filter(|&at| kept[at] && self.apart(&drafts[at]).is_some());
        let large: Vec<(u64, &[u8])> =
            large.map(|at| (ids[at], &*drafts[at].content.payload)).collect();
        for part in split(&large, |(_, bytes)| bytes.len() + 64, max_bytes, shape) {
            within(DEADLINE, payloads::insert(conn, &large[part])).await?;
        }
        Ok(stored)
    }

    /// Returns their ids.
    async fn rows(&self, conn: &mut MySqlConnection, drafts: &[Draft]) -> Result<Vec<u64>> {
        let mut ids = Vec::with_capacity(drafts.len());
        let max_bytes = self.store.server.batch_bytes();
        for part in split(drafts, |draft| draft.content.bytes(), max_bytes, shape) {
            let rows = part.len() as u64;
            // InnoDB reserves the ids for a list of values in one step, whatever else runs.
            let first = within(DEADLINE, self.messages(conn, part.start, &drafts[part])).await?;
            ids.extend((0..rows).map(|row| first + row * self.id_step));
        }
        Ok(ids)
    }

    /// Inserts the drafts that begin at index `start`, and returns the first id.
    async fn messages(
        &self,
        conn: &mut MySqlConnection,
        start: usize,
        drafts: &[Draft],
    ) -> Result<u64> {
        let addresses = || (start..start + drafts.len()).map(self.address);
        let offered = addresses().any(|address| address.nonce.is_some());
        // Only the columns that some message of the statement uses, since each costs the server time.
        let labelled = drafts.iter().any(|draft| draft.content.is_labelled());
        let timed = drafts.iter().any(|draft| {
            draft.due != Due::Now
                || draft.priority != Priority::Normal
                || draft.expiry.is_some()
                || draft.due_by.is_some()
        });
        let large = drafts.iter().any(|draft| self.apart(draft).is_some());
        let sharded = drafts.iter().any(|draft| draft.content.shard_key.is_some());
        let mut query = QueryBuilder::<MySql>::new(format!(
            "INSERT INTO mq_message (topic, payload{}{}{}{}{}) ",
            if sharded { ", shard_key" } else { "" },
            if large { ", apart" } else { "" },
            if offered { ", token" } else { "" },
            if labelled { ", dedup_key, ordering_key, tenant, marks, headers" } else { "" },
            if timed { ", priority, execute_at, expires_at, due_by" } else { "" },
        ));
        query.push_values(
            drafts.iter().zip(addresses()),
            |mut values,
             (draft @ Draft { content, due, priority, expiry, due_by, .. }, address)| {
                let apart = self.apart(draft);
                values
                    .push_bind(address.topic.as_bytes())
                    .push_bind(apart.map_or(&*content.payload, |_| &[]));
                if sharded {
                    values.push_bind(&content.shard_key);
                }
                if large {
                    values.push_bind(apart);
                }
                if offered {
                    values.push_bind(address.nonce.unwrap_or(0));
                }
                if labelled {
                    values.push_bind(&content.dedup_key).push_bind(&content.ordering_key);
                    let admitted = draft.key_to_take().map(|_| Marks::ADMITTED);
                    values
                        .push_bind(&content.tenant)
                        .push_bind((content.marks | admitted.unwrap_or_default()).0);
                    // As bytes, so that the connection's character set cannot change them.
                    values.push_bind(content.headers.as_ref().map(String::as_bytes));
                }
                if timed {
                    values.push_bind(*priority as i8);
                    Due::push(Some(*due), &mut values);
                    Due::push(*expiry, &mut values);
                    Due::push(*due_by, &mut values);
                }
            },
        );
        Ok(query.build().execute(conn).await?.last_insert_id())
    }
}
