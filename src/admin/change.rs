//! Resending, closing and replaying.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::Serialize;

use super::{Admin, By, Filter, Status};
use crate::Error;
use crate::store::{Action, Audit, RowId, Walk};

const BATCH: usize = 500;
const GATHER_STEP: usize = 10_000;
/// Bounds the memory. More matches take another search.
const MOST_GATHERED: usize = 500_000;
/// How often a locked row is come back to.
const RETURNS: u32 = 4;

/// A change to one message or many. `.await` it.
///
/// It goes in transactions of up to 500 messages, so an interrupted one keeps its progress and can
/// simply be repeated.
#[must_use = "nothing changes until this is awaited"]
pub struct Change<'a> {
    admin: &'a Admin,
    action: Action,
    filter: Filter,
    by: By,
    dry_run: bool,
    /// In a mutex only so that a reference to the change is `Send`.
    progress: Mutex<Box<dyn FnMut(Outcome) + Send + 'a>>,
}

/// What a [`Change`] did, counting each group's message apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Changed, or in a dry run would be.
    pub changed: u64,
    /// Matched, but were in a status that forbids the change, or stayed locked.
    pub skipped: u64,
}

impl Admin {
    /// Makes dead or closed messages pending again, due now and with a fresh set of retries.
    ///
    /// It also brings forward one that waits for a retry. A filter with no id and no status means the
    /// dead. For an id, it is an [`Error::Refused`] if nothing can change, as when it is done or running.
    pub fn resend(&self, which: impl Into<Filter>, by: &By) -> Change<'_> {
        self.change(Action::Resend, which.into(), by)
    }

    /// Ends dead or pending messages without handling them. They can still be resent.
    ///
    /// A filter with no id and no status means the dead. For an id, it is an [`Error::Refused`] if
    /// nothing can change, as when it is done or running.
    pub fn close(&self, which: impl Into<Filter>, by: &By) -> Change<'_> {
        self.change(Action::Close, which.into(), by)
    }

    /// Runs done messages again, for the day that a faulty handler returned `Ok`.
    ///
    /// Their effects happen again. The filter must name a group, and a topic or an id.
    pub fn replay(&self, which: Filter, by: &By) -> Change<'_> {
        self.change(Action::Replay, which, by)
    }

    fn change(&self, action: Action, filter: Filter, by: &By) -> Change<'_> {
        Change {
            admin: self,
            action,
            filter,
            by: by.clone(),
            dry_run: false,
            progress: Mutex::new(Box::new(drop)),
        }
    }
}

impl<'a> Change<'a> {
    /// Only counts what would change.
    pub fn dry_run(self) -> Self {
        Self { dry_run: true, ..self }
    }

    /// Calls `progress` with the totals so far, after each batch.
    pub fn on_progress(self, progress: impl FnMut(Outcome) + Send + 'a) -> Self {
        Self { progress: Mutex::new(Box::new(progress)), ..self }
    }

    fn verb(&self) -> (&'static str, &'static str) {
        match self.action {
            Action::Resend => ("resend", "dead, closed or waiting for a retry"),
            Action::Close => ("close", "pending or dead"),
            Action::Replay => ("replay", "done"),
        }
    }

    fn check(&mut self) -> Result<(), Error> {
        let ((verb, allowed), filter) = (self.verb(), &mut self.filter);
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

    /// The place of a row in the order of work. Ordered messages must become pending oldest first,
    /// and be closed newest first, or one would run ahead of its turn.
    fn place(&self, row: RowId) -> (u64, RowId) {
        (if self.action == Action::Close { !row.id } else { row.id }, row)
    }

    /// The first matches after `after`, in the order of work. The index has them in another.
    async fn gather(
        &self,
        after: Option<(u64, RowId)>,
        last_id: u64,
    ) -> Result<(Walk, Vec<RowId>), Error> {
        let store = &self.admin.store;
        let mut walk = store.walk(&store.catalog().await?, &self.filter, None).await?;
        let mut places = BTreeSet::new();
        while !walk.finished {
            let found = store
                .step(&mut walk, GATHER_STEP)
                .await?
                .into_iter()
                .filter(|row| row.id <= last_id);
            places.extend(found.map(|row| self.place(row)).filter(|place| Some(*place) > after));
            while places.len() > MOST_GATHERED {
                places.pop_last();
            }
        }
        Ok((walk, places.into_iter().map(|(_, row)| row).collect()))
    }

    /// Returns how many of the rows changed.
    async fn batch(&self, walk: &Walk, rows: &[RowId], audit: &mut Audit) -> Result<usize, Error> {
        let store = &self.admin.store;
        if self.dry_run {
            return Ok(store.changeable(self.action, rows).await?);
        }
        let (mut left, mut changed, mut returns) = (rows.to_vec(), 0, 0);
        while !left.is_empty() && returns <= RETURNS {
            let batch =
                store.change(self.action, walk, self.filter.group.as_deref(), &left, audit).await?;
            (changed, left) = (changed + batch.changed, batch.left);
            if batch.changed == 0 && !left.is_empty() {
                returns += 1;
                tokio::time::sleep(Duration::from_millis(20) * returns).await;
            }
        }
        Ok(changed)
    }

    async fn run(mut self) -> Result<Outcome, Error> {
        self.check()?;
        let last_id = self.admin.store.last_id().await?;
        let mut audit = Audit::new(&self.by, self.verb().0, self.filter.to_string());
        let mut outcome = Outcome::default();
        // Routing moves pending rows between lanes, which can hide one from a single search.
        let twice = self.action == Action::Close
            && self.filter.status == Some(Status::Pending)
            && !self.dry_run;
        for _ in 0..=u8::from(twice) {
            let mut after = None;
            outcome.skipped = 0;
            loop {
                let (walk, rows) = self.gather(after, last_id).await?;
                for rows in rows.chunks(BATCH) {
                    let changed = self.batch(&walk, rows, &mut audit).await?;
                    outcome.changed += changed as u64;
                    outcome.skipped += rows.len().saturating_sub(changed) as u64;
                    (self.progress.get_mut())(outcome);
                }
                match rows.last() {
                    Some(last) if rows.len() == MOST_GATHERED => after = Some(self.place(*last)),
                    _ => break,
                }
            }
        }
        match self.filter.id {
            Some(id) if outcome.changed == 0 => {
                Err(explain(self.admin, id, outcome, self.verb()).await?)
            }
            _ => Ok(outcome),
        }
    }
}

async fn explain(
    admin: &Admin,
    id: u64,
    outcome: Outcome,
    (verb, allowed): (&str, &str),
) -> Result<Error, Error> {
    let Some(message) = admin.message(id).await? else {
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

impl<'a> IntoFuture for Change<'a> {
    type Output = Result<Outcome, Error>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

impl fmt::Debug for Change<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Change");
        debug.field("action", &self.action).field("filter", &self.filter).finish_non_exhaustive()
    }
}
