//! Finding and listing messages.

use std::time::{Duration, Instant};

use super::{Admin, AuditEntry, Cursor, Filter, MessageInfo, Page, Status};
use crate::Error;
use crate::limits::{self, check_bytes, check_count};
use crate::store::{Order, Walk};

const LONGEST_PAGE: usize = 1000;
const LONGEST_SEARCH: Duration = Duration::from_secs(1);

impl Admin {
    /// One message, with its state and failures in each group. `None` if it is unknown or purged.
    pub async fn message(&self, id: u64) -> Result<Option<MessageInfo>, Error> {
        Ok(self.store.message(id).await?)
    }

    /// The messages with this deduplication key: at most one for each topic.
    pub async fn find_by_key(&self, key: &str) -> Result<Vec<MessageInfo>, Error> {
        check_bytes("deduplication key", key.len(), 1..=limits::KEY_BYTES)?;
        let mut messages = Vec::new();
        for id in self.store.ids_of_key(key).await? {
            messages.extend(self.store.message(id).await?);
        }
        Ok(messages)
    }

    /// Up to `limit` matching messages, of at most 1,000. For more, pass the page's `next` as `after`.
    ///
    /// The highest id comes first, or in a list of done or closed messages the latest to end. The pages
    /// have every message that matches throughout exactly once, whatever the queue does meanwhile.
    ///
    /// ```
    /// # use reliable_mq::admin::{Admin, Filter, Status};
    /// # async fn example(admin: &Admin) -> Result<(), reliable_mq::Error> {
    /// let (dead, mut after) = (Filter::new().status(Status::Dead), None);
    /// loop {
    ///     let page = admin.list(&dead, after, 100).await?;
    ///     page.entries.iter().for_each(|entry| println!("{}: {}", entry.id, entry.preview));
    ///     after = page.next;
    ///     if after.is_none() {
    ///         return Ok(());
    ///     }
    /// }
    /// # }
    /// ```
    pub async fn list(
        &self,
        filter: &Filter,
        after: Option<Cursor>,
        limit: usize,
    ) -> Result<Page, Error> {
        filter.check()?;
        check_count("the limit", limit, 1..=LONGEST_PAGE)?;
        let began = Instant::now();
        let mut walk = Walk::new(&self.store.catalog().await?, filter, Order::newest_first(filter));
        walk.cursor = after;
        let mut found = self.store.step(&mut walk, limit).await?;
        while !walk.finished && found.len() < limit && began.elapsed() < LONGEST_SEARCH {
            found.extend(self.store.step(&mut walk, limit - found.len()).await?);
        }
        let entries = self.store.entries(&Vec::from_iter(found.iter().map(|it| it.row))).await?;
        Ok(Page { entries, next: walk.cursor.filter(|_| !walk.finished) })
    }

    /// The dead letters that hold an ordering key, so that later messages of that key wait.
    pub async fn held_keys(&self, after: Option<Cursor>, limit: usize) -> Result<Page, Error> {
        let filter = Filter { holds_key: true, ..Filter::new().status(Status::Dead) };
        self.list(&filter, after, limit).await
    }

    /// Up to `limit` changes, of at most 1,000, newest first. For more, pass the last id as `before`.
    pub async fn audit_log(
        &self,
        before: Option<u64>,
        limit: usize,
    ) -> Result<Vec<AuditEntry>, Error> {
        check_count("the limit", limit, 1..=LONGEST_PAGE)?;
        Ok(self.store.audit_log(before.unwrap_or(u64::MAX), limit).await?)
    }
}
