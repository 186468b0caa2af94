//! Watching a topic without consuming it.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::{Admin, Entry, Filter};
use crate::Error;
use crate::store::RowId;

const POLL: Duration = Duration::from_millis(200);
/// Ids are not in commit order, so those of this long ago are read again.
const LATE_COMMITS: Duration = Duration::from_secs(30);
const IDS_PER_STATEMENT: u64 = 200_000;
const BATCH: usize = 1000;

/// The messages that are sent to a topic, as they commit.
///
/// It misses a transaction that stays open for over 30 s, and a message that is purged at once.
#[derive(Debug)]
pub struct Tail {
    admin: Admin,
    topic: String,
    floor: u64,
    /// The highest id that each recent poll reached.
    marks: VecDeque<(Instant, u64)>,
    seen: BTreeSet<u64>,
    unread: VecDeque<RowId>,
}

impl Admin {
    /// Begins to watch a topic, from now.
    pub async fn tail(&self, topic: &str) -> Result<Tail, Error> {
        Filter::new().topic(topic).check()?;
        Ok(Tail {
            admin: self.clone(),
            topic: topic.into(),
            floor: self.store.last_id().await?,
            marks: VecDeque::new(),
            seen: BTreeSet::new(),
            unread: VecDeque::new(),
        })
    }
}

impl Tail {
    /// Waits for new messages, and returns up to 1,000 of them.
    ///
    /// After an error or a dropped future, the next call goes on without a gap.
    pub async fn next(&mut self) -> Result<Vec<Entry>, Error> {
        while self.unread.is_empty() {
            tokio::time::sleep(POLL).await;
            self.poll().await?;
        }
        let ids: Vec<RowId> = self.unread.iter().take(BATCH).copied().collect();
        let entries = self.admin.store.entries(&ids).await?;
        self.unread.drain(..ids.len());
        Ok(entries)
    }

    async fn poll(&mut self) -> Result<(), Error> {
        let store = &self.admin.store;
        let (last, mut after) = (store.last_id().await?, self.floor);
        // A reader that has fallen behind catches up over many polls, so that memory is bounded.
        while after < last && self.unread.len() < BATCH {
            let upto = last.min(after.saturating_add(IDS_PER_STATEMENT));
            let sent = store.sent_between(&self.topic, after, upto).await?;
            self.unread.extend(sent.into_iter().filter(|row| self.seen.insert(row.id)));
            after = upto;
        }
        self.marks.push_back((Instant::now(), after));
        while let Some((_, id)) = self.marks.pop_front_if(|(at, _)| at.elapsed() > LATE_COMMITS) {
            self.floor = self.floor.max(id);
        }
        self.seen = self.seen.split_off(&self.floor);
        Ok(())
    }
}
