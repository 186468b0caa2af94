//! Resending, closing, cancelling and replaying messages, one small transaction at a time.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::Audit;
use super::action::Action;
use super::columns::{BATCH_BYTES, first_batch};
use super::selection::Selection;
use super::walk::Walk;
use crate::Error;
use crate::records::Status;
use crate::store::dedup::admit::admit;
use crate::store::failures::close;
use crate::store::message::{self, Listed};
use crate::store::route::{Placement, placements};
use crate::store::sql::{execute, get, text};
use crate::store::state::{has_status, key_hash};
use crate::store::{GroupId, Result, RowId, State, Store, groups, rows, workflow};
use crate::time::Micros;

/// What one batch did.
#[derive(Debug, Default)]
pub(crate) struct Changed {
    pub(crate) changed: usize,
    /// Rows that it may change, but that were locked or did not fit.
    pub(crate) left: Vec<RowId>,
}

/// The `id`, `copy` and `size` of those of the rows that still match and that the action may change.
async fn changeable(
    conn: &mut MySqlConnection,
    action: Action,
    selection: &Selection,
    ids: Vec<RowId>,
    lock: bool,
) -> Result<Vec<MySqlRow>> {
    let columns = format!("size, {} AS error", selection.error_column(false));
    let condition = format!("{} AND {} = 0", selection.condition, action.obstacle(selection));
    let mut found = match lock {
        true => rows::lock_and_read(conn, None, ids, &columns, &condition).await?.rows,
        false => rows::read(conn, &columns, ids, &format!("AND {condition}")).await?,
    };
    found.retain(|row| text(row, "error").is_ok_and(|error| selection.accepts(&error)));
    Ok(found)
}

impl Store {
    /// Changes those of the rows that still match the walk's filter.
    pub(crate) async fn change(
        &self,
        action: Action,
        walk: &Walk,
        ids: &[RowId],
        audit: &mut Audit,
    ) -> Result<Changed, Error> {
        let committing = &AtomicBool::new(false);
        let (selection, entry) = (&walk.selection, &*audit);
        let work = self.admin.insist(|conn| {
            Box::pin(async move {
                if committing.load(Relaxed) {
                    // Not repeated, because a replay that did commit would then run twice.
                    return Err(crate::store::Error::CommitUnanswered);
                }
                execute(conn, "BEGIN").await?;
                let taken =
                    first_batch(&changeable(conn, action, selection, ids.to_vec(), true).await?)?;
                let others: Vec<RowId> =
                    ids.iter().copied().filter(|id| !taken.contains(id)).collect();
                let left = rows::ids(&changeable(conn, action, selection, others, false).await?)?;

                let mut targets = match &selection.groups {
                    Some(groups) => self.rows_of_group(conn, taken, groups).await?,
                    None => taken,
                };
                let changed = targets.len();
                if action == Action::Cancel {
                    targets = workflow::cancel::runs_among(conn, targets).await?;
                }
                rows::update(conn, &action.assignments(entry), targets).await?;
                committing.store(changed > 0, Relaxed);
                let id = match changed {
                    0 => execute(conn, "COMMIT").await.map(|_| entry.id)?,
                    _ => Some(entry.commit(conn, changed).await?),
                };
                Ok((Changed { changed, left }, id))
            })
        });
        let (changed, id) = work.await.map_err(|error| match committing.load(Relaxed) {
            true => Error::CommitUnknown(error.into()),
            false => error.into(),
        })?;
        audit.id = id;
        Ok(changed)
    }

    /// A change to one group must spare the others, so rows in no group are first given to them all.
    async fn rows_of_group(
        &self,
        conn: &mut MySqlConnection,
        ids: Vec<RowId>,
        wanted: &[GroupId],
    ) -> Result<Vec<RowId>> {
        let mut unassigned: BTreeMap<String, Vec<RowId>> = BTreeMap::new();
        let mut targets = Vec::new();
        for row in rows::read(conn, "group_id, topic", ids, "").await? {
            match GroupId(get(&row, "group_id")?) {
                GroupId::NONE => {
                    unassigned.entry(text(&row, "topic")?).or_default().push(RowId::read(&row)?)
                }
                _ => targets.push(RowId::read(&row)?),
            }
        }
        for (topic, ids) in unassigned {
            let named = groups::of_topic(conn, &topic).await?;
            let Some(ours) = named.iter().find(|group| wanted.contains(&group.id)) else {
                continue;
            };
            let columns = format!(
                "{}, {} AS key_hash",
                Listed::columns(BATCH_BYTES),
                key_hash("COALESCE(ordering_key, '')")
            );
            let mut listed = Vec::new();
            for row in rows::read(conn, &columns, ids.clone(), "").await? {
                listed.push(Listed::read(&row)?);
                // A closed row is sorted by its ending, but the copies of an ordered one by their key.
                if let Some(last) = listed.last_mut() {
                    last.row.sort_key = Micros(get(&row, "key_hash")?);
                }
            }
            let closed = rows::lock(conn, ids, &has_status(&[Status::Closed])).await?;
            // Or the other groups would get duplicates.
            let pending = listed.iter_mut().filter(|it| !closed.contains(&it.row.id)).collect();
            let group_ids = Vec::from_iter(named.iter().map(|group| group.id));
            let admission = admit(conn, &topic, pending, &group_ids, None).await?;
            listed.retain(|it| {
                !admission.closed.contains(&it.row.id) && !admission.waiting.contains(&it.row.id)
            });
            let rows = message::load_for_copies(conn, listed, true).await?;

            let mut placements = placements(&rows, &named);
            let mut still_closed = Vec::new();
            for Placement { row, group, state, is_copy } in &mut placements {
                let was_closed = closed.contains(&row.id);
                if was_closed && !*is_copy {
                    *state = State::Closed;
                } else if row.content.ordering_key.is_some() {
                    *state = State::NewOrdered;
                }
                let row = RowId { id: row.id.id, copy: if *is_copy { group.copy() } else { 0 } };
                if *group == ours.id {
                    targets.push(row);
                } else if *is_copy && was_closed {
                    still_closed.push(row);
                }
            }
            self.place(conn, &topic, &placements).await?;
            rows::update(conn, &close("closed before it was given to this group"), still_closed)
                .await?;
        }
        Ok(targets)
    }
}
