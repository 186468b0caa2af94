//! Taking deduplication keys inside the sender's transaction.
//!
//! InnoDB widens the lock on a row to the gap before it when its page splits there, and other senders'
//! new keys would wait for that. So the sender locks no key that a committed message holds.

use std::collections::HashSet;

use sqlx::{MySql, MySqlConnection, QueryBuilder};

use super::holders::{self, Asked, Hold, KeyState};
use super::take_over;
use crate::chunks::split;
use crate::records::Status;
use crate::store::rows::BY_ID;
use crate::store::sql::shape;
use crate::store::sql::{execute, fetch, id_table, list};
use crate::store::state::has_status;
use crate::store::{Error, Result, Store, Transition};

const KEYS_PER_PEEK: usize = 256;

/// A key that a send wants for the message that it has just inserted.
#[derive(Debug, Default)]
pub(crate) struct Wanted<'a> {
    topic: &'a str,
    key: &'a [u8],
    /// The message's place in its batch.
    pub(crate) index: usize,
    pub(crate) id: u64,
    committed: KeyState,
    /// The message that this one is a duplicate of.
    pub(crate) first: Option<u64>,
    /// The duplicate is not stored. Otherwise the first may start before this transaction commits, so the
    /// router decides after the commit.
    pub(crate) dropped: bool,
}

impl<'a> Wanted<'a> {
    pub(crate) fn new(topic: &'a str, key: &'a [u8], index: usize) -> Self {
        Self { topic, key, index, ..Self::default() }
    }

    fn order(&self) -> (&'a str, &'a [u8], usize) {
        (self.topic, self.key, self.index)
    }

    fn asked(&self) -> Asked {
        holders::ask(self.topic, self.key)
    }

    fn lose_to(&mut self, (first, hold): (u64, Hold)) {
        (self.first, self.dropped) = (Some(first), hold == Hold::Firm);
    }
}

impl Store {
    /// Also sorts the keys, so that two batches with the same ones cannot deadlock.
    pub(crate) async fn look_up(&self, wanted: &mut [Wanted<'_>]) {
        wanted.sort_unstable_by_key(Wanted::order);
        // In parts, so that a large batch takes turns with the other senders.
        for part in wanted.chunks_mut(KEYS_PER_PEEK) {
            let states = self.peeks.committed(part.iter().map(Wanted::asked).collect()).await;
            part.iter_mut().zip(states).for_each(|(wanted, state)| wanted.committed = state);
        }
    }

    /// Takes each key for its message, or else makes that message a duplicate.
    pub(crate) async fn take_keys(
        &self,
        conn: &mut MySqlConnection,
        all: &mut [Wanted<'_>],
    ) -> Result<()> {
        let is_held = |it: &&mut Wanted<'_>| {
            it.committed.waiting.is_some() || it.committed.holder.is_some_and(|it| !it.1.is_free())
        };
        let (held, mut open): (Vec<_>, Vec<_>) = all.iter_mut().partition(is_held);
        let mut free = Vec::from_iter(open.iter().filter_map(|it| Some(it.committed.holder?.0)));

        // An open transaction, which can be the caller's, may have cancelled what is committed.
        for (wanted, latest) in self.latest(held).await? {
            let KeyState { holder, waiting } = wanted.committed;
            let is_committed = |id| [holder.map(|it| it.0), waiting].contains(&Some(id));
            match latest.holder {
                Some((id, hold)) if !hold.is_free() && is_committed(id) => {
                    // Half of a router's or a purge's work looks firm, so only what is committed drops a send.
                    let is_firm = holder == Some((id, Hold::Firm));
                    wanted.lose_to((id, if is_firm { hold } else { Hold::UntilStart }))
                }
                Some((id, Hold::Closed)) if !self.stays_closed(conn, id).await? => {
                    open.push(wanted)
                }
                _ => match latest.waiting.filter(|id| is_committed(*id)) {
                    Some(id) => wanted.lose_to((id, Hold::UntilStart)),
                    None => {
                        free.extend(latest.holder.filter(|it| it.1.is_free()).map(|it| it.0));
                        open.push(wanted);
                    }
                },
            }
        }
        open.sort_unstable_by_key(|it| it.order());

        // A second round is for keys that the caller has sent and cancelled in this transaction.
        while !open.is_empty() && !self.insert_keys(conn, &open, &free).await? {
            let tried = std::mem::take(&mut free);
            for (wanted, latest) in self.latest(std::mem::take(&mut open)).await? {
                let elsewhere = "the transaction is in another database than the queue";
                match latest.holder.ok_or(Error::unexpected(elsewhere))? {
                    (id, _) if id == wanted.id => {}
                    (id, Hold::Closed)
                        if !tried.contains(&id) && self.stays_closed(conn, id).await? =>
                    {
                        free.push(id);
                        open.push(wanted);
                    }
                    holder => wanted.lose_to(holder),
                }
            }
        }
        self.undo_duplicates(conn, all).await
    }

    /// Those of the topics' keys that an open transaction has taken or cancelled. A send of one would wait
    /// for that transaction.
    pub(crate) async fn contested_keys(
        &self,
        keys: &[(&str, &[u8])],
    ) -> Result<HashSet<(String, Vec<u8>)>> {
        let mut contested = HashSet::new();
        for keys in keys.chunks(holders::KEYS_PER_STATEMENT) {
            let asked = &Vec::from_iter(keys.iter().map(|(topic, key)| holders::ask(topic, key)));
            let (committed, latest) = (self.publishing)
                .run(|conn| {
                    Box::pin(async move {
                        let latest = holders::latest(conn, asked).await?;
                        // No application's transaction deletes a key, so one that is free was free before.
                        if latest.iter().all(|it| it.holder.is_none()) {
                            return Ok(Default::default());
                        }
                        Ok((holders::committed(conn, asked).await?, latest))
                    })
                })
                .await?;
            let seen = |it: KeyState| it.holder.map(|(id, hold)| (id, hold == Hold::Closed));
            for ((topic, key), (committed, latest)) in
                keys.iter().zip(committed.into_iter().zip(latest))
            {
                if seen(committed) != seen(latest) {
                    contested.insert((topic.to_string(), key.to_vec()));
                }
            }
        }
        Ok(contested)
    }

    /// On a connection of ours, since the caller's snapshot may be older than the first message.
    async fn latest<'w, 'k>(
        &self,
        wanted: Vec<&'w mut Wanted<'k>>,
    ) -> Result<Vec<(&'w mut Wanted<'k>, KeyState)>> {
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let keys = Vec::from_iter(wanted.iter().map(|it| it.asked()));
        let states = self.work.insist(|ours| Box::pin(holders::latest(ours, &keys))).await?;
        Ok(wanted.into_iter().zip(states).collect())
    }

    /// Waits for any other transaction that has cancelled the message, and says whether that holds.
    async fn stays_closed(&self, conn: &mut MySqlConnection, id: u64) -> Result<bool> {
        let sql = format!(
            "{}SELECT 1 FROM {BY_ID} WHERE id = {id} AND copy = 0 AND {} LOCK IN SHARE MODE",
            self.server.past_snapshot(),
            has_status(&[Status::Pending, Status::Running]),
        );
        Ok(fetch(conn, sql).await?.is_empty())
    }

    /// Also takes over the keys of the messages in `free`. Returns `true` if it is sure to have them all.
    async fn insert_keys(
        &self,
        conn: &mut MySqlConnection,
        keys: &[&mut Wanted<'_>],
        free: &[u64],
    ) -> Result<bool> {
        let mut inserted = 0;
        for part in split(keys, |_| 0, usize::MAX, shape) {
            // IGNORE takes a shared lock on a duplicate, so those who waited for a key go on together.
            let mut insert = QueryBuilder::<MySql>::new(format!(
                "{}INSERT {}INTO mq_dedup (topic, dedup_key, message_id) ",
                self.server.past_snapshot(),
                if free.is_empty() { "IGNORE " } else { "" },
            ));
            insert.push_values(&keys[part], |mut values, wanted| {
                values
                    .push_bind(wanted.topic.as_bytes())
                    .push_bind(wanted.key)
                    .push_bind(wanted.id);
            });
            if let Some((before, after)) =
                take_over("?").split_once('?').filter(|_| !free.is_empty())
            {
                insert.push(before).push_bind(list(free)).push(after);
            }
            inserted += insert.build().execute(&mut *conn).await?.rows_affected();
        }
        Ok(free.is_empty() && inserted == keys.len() as u64)
    }

    /// Not by rolling back to a savepoint, which could leave locks that block others.
    async fn undo_duplicates(&self, conn: &mut MySqlConnection, all: &[Wanted<'_>]) -> Result<()> {
        let prefix = self.server.past_safe_updates();
        for dropped in [true, false] {
            let duplicates = all.iter().filter(|it| it.first.is_some() && it.dropped == dropped);
            let ids = Vec::from_iter(duplicates.map(|it| it.id));
            if ids.is_empty() {
                continue;
            }
            let rows = format!(
                "{} STRAIGHT_JOIN {BY_ID} ON mq_message.id = j.id AND copy = 0",
                id_table(ids)
            );
            let sql = match dropped {
                true => format!("{prefix}DELETE mq_message FROM {rows}"),
                false => format!("{prefix}UPDATE {rows} SET {}", Transition::Unadmit.sql()),
            };
            execute(conn, sql).await?;
        }
        Ok(())
    }
}
