//! Finding and listing messages.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Admin, AuditEntry, Cursor, ErrorGroup, Filter, MessageInfo, Page, Status};
use crate::Error;
use crate::limits::{self, check_bytes, check_count};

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
    /// With a topic, group or status, the latest due time or ending comes first, and messages that
    /// wait for an ordering key come last. Otherwise the highest id comes first.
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
        let mut walk = self.store.walk(filter, after).await?;
        let mut ids = self.store.step(&mut walk, limit).await?;
        while !walk.finished && ids.len() < limit && began.elapsed() < LONGEST_SEARCH {
            ids.extend(self.store.step(&mut walk, limit - ids.len()).await?);
        }
        let entries = self.store.entries(&ids).await?;
        Ok(Page { entries, next: walk.cursor.filter(|_| !walk.finished) })
    }

    /// The dead letters that hold an ordering key, so that later messages of that key wait.
    pub async fn held_keys(&self, after: Option<Cursor>, limit: usize) -> Result<Page, Error> {
        let filter = Filter { holds_key: true, ..Filter::new().status(Status::Dead) };
        self.list(&filter, after, limit).await
    }

    /// Dead letters by topic, group and error, the largest lot first.
    pub async fn dead_by_error(&self) -> Result<Vec<ErrorGroup>, Error> {
        let lanes = self.store.catalog().await?.lanes(&Filter::new().status(Status::Dead));
        let mut merged: BTreeMap<_, ErrorGroup> = BTreeMap::new();
        for found in self.store.error_groups(&self.store.occupied(lanes).await?).await? {
            let key = (found.topic.clone(), found.group.clone(), found.pattern.clone());
            let add = |group: &mut ErrorGroup| {
                group.count = group.count + found.count;
                group.latest = group.latest.max(found.latest);
            };
            merged.entry(key).and_modify(add).or_insert(found);
        }
        let mut groups: Vec<ErrorGroup> = merged.into_values().collect();
        groups.sort_by_key(|group| std::cmp::Reverse(group.count.value));
        Ok(groups)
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
