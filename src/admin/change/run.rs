//! Carrying out a change, a batch at a time.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Change, Outcome};
use crate::Error;
use crate::records::Status;
use crate::store::{Action, Audit, RowId, Walk};

const BATCH: usize = 500;
const SEARCH_STEP: usize = 10_000;
/// Bounds the time of a dry run, which a person waits for.
const MOST_COUNTED: u64 = 100_000;
/// Bounds the memory. More matches take another search.
const MOST_GATHERED: usize = 500_000;
/// How often a locked row is come back to, and the first wait before that.
const RETURNS: u32 = 4;
const FIRST_WAIT: Duration = Duration::from_millis(20);

/// Where a row comes in the order of work.
type Place = (u64, RowId);

impl Change<'_> {
    pub(super) async fn run(mut self) -> Result<Outcome, Error> {
        self.check()?;
        let outcome = if self.dry_run { self.count().await? } else { self.apply().await? };
        match self.filter.id {
            Some(id) if outcome.changed == 0 => Err(self.explain(id, outcome).await?),
            _ => Ok(outcome),
        }
    }

    /// Also gives a filter with no id and no status the status that it means.
    fn check(&mut self) -> Result<(), Error> {
        let (verb, allowed) = (self.action.verb(), self.action.allowed_in_words());
        let filter = &mut self.filter;
        filter.check()?;
        self.by.check()?;
        let replay = self.action == Action::Replay;
        if replay && (filter.group.is_none() || (filter.topic.is_none() && filter.id.is_none())) {
            return Err(Error::InvalidInput(
                "a replay must name a group, and a topic or an id".into(),
            ));
        }
        if filter.id.is_none() {
            filter.status.get_or_insert(if replay { Status::Done } else { Status::Dead });
        }
        match filter.status {
            Some(status) if status == Status::Running || (status == Status::Done) != replay => {
                Err(Error::Refused(format!(
                    "cannot {verb} {status} messages, only those that are {allowed}"
                )))
            }
            _ => Ok(()),
        }
    }

    async fn count(&mut self) -> Result<Outcome, Error> {
        let store = &self.admin.store;
        let mut walk = store.walk(&self.filter, None).await?;
        let mut outcome = Outcome::default();
        while !walk.finished && outcome.changed + outcome.skipped < MOST_COUNTED {
            let found = store.step(&mut walk, SEARCH_STEP).await?;
            for rows in found.chunks(BATCH) {
                let changed = store.changeable(self.action, rows).await?;
                self.record(&mut outcome, rows, changed);
            }
        }
        Ok(Outcome { capped: !walk.finished, ..outcome })
    }

    async fn apply(&mut self) -> Result<Outcome, Error> {
        let last_id = self.admin.store.last_id().await?;
        let mut audit = Audit::new(&self.by, self.action.verb(), self.filter.to_string());
        let mut outcome = Outcome::default();
        // Routing moves pending rows between lanes, which can hide one from a single search.
        let twice = self.action == Action::Close && self.filter.status == Some(Status::Pending);
        for _ in 0..=u8::from(twice) {
            let mut after = None;
            outcome.skipped = 0;
            loop {
                let (walk, rows) = self.gather(after, last_id).await?;
                for rows in rows.chunks(BATCH) {
                    let changed = self.batch(&walk, rows, &mut audit).await?;
                    self.record(&mut outcome, rows, changed);
                }
                match rows.last() {
                    Some(last) if rows.len() == MOST_GATHERED => after = Some(self.place(*last)),
                    _ => break,
                }
            }
        }
        Ok(outcome)
    }

    fn record(&mut self, outcome: &mut Outcome, batch: &[RowId], changed: usize) {
        outcome.changed += changed as u64;
        outcome.skipped += batch.len().saturating_sub(changed) as u64;
        (self.progress.get_mut())(*outcome);
    }

    /// Ordered messages must become pending oldest first, and be closed newest first, or one would
    /// run ahead of its turn.
    fn place(&self, row: RowId) -> Place {
        (if self.action == Action::Close { !row.id } else { row.id }, row)
    }

    /// The first matches after `after`, in the order of work. The index has them in another.
    async fn gather(
        &self,
        after: Option<Place>,
        last_id: u64,
    ) -> Result<(Walk, Vec<RowId>), Error> {
        let store = &self.admin.store;
        let mut walk = store.walk(&self.filter, None).await?;
        let mut places = BTreeSet::new();
        while !walk.finished {
            let mut found = store.step(&mut walk, SEARCH_STEP).await?;
            found.retain(|row| row.id <= last_id && Some(self.place(*row)) > after);
            places.extend(found.into_iter().map(|row| self.place(row)));
            while places.len() > MOST_GATHERED {
                places.pop_last();
            }
        }
        Ok((walk, places.into_iter().map(|(_, row)| row).collect()))
    }

    /// Returns how many of the rows changed.
    async fn batch(&self, walk: &Walk, rows: &[RowId], audit: &mut Audit) -> Result<usize, Error> {
        let (store, group) = (&self.admin.store, self.filter.group.as_deref());
        let (mut left, mut changed, mut returns) = (rows.to_vec(), 0, 0);
        while !left.is_empty() && returns <= RETURNS {
            let batch = store.change(self.action, walk, group, &left, audit).await?;
            (changed, left) = (changed + batch.changed, batch.left);
            if batch.changed == 0 && !left.is_empty() {
                returns += 1;
                tokio::time::sleep(FIRST_WAIT * returns).await;
            }
        }
        Ok(changed)
    }

    /// Why nothing of one message changed.
    async fn explain(&self, id: u64, outcome: Outcome) -> Result<Error, Error> {
        let (verb, allowed) = (self.action.verb(), self.action.allowed_in_words());
        let Some(message) = self.admin.message(id).await? else {
            return Ok(Error::NotFound(format!("there is no message {id}")));
        };
        let states = message.groups.iter().map(|state| match &state.group {
            Some(group) => format!("{} in group {group:?}", state.status),
            None => state.status.to_string(),
        });
        let states = states.collect::<Vec<_>>().join(", ");
        Ok(match outcome.skipped {
            0 => Error::NotFound(format!("message {id} does not match the filter: it is {states}")),
            _ => Error::Refused(format!(
                "cannot {verb} message {id}: it is {states}, and must be {allowed}, unlocked and in a group that exists"
            )),
        })
    }
}
