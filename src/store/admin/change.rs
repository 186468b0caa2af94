//! Resending, closing and replaying messages, one small transaction at a time.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::Audit;
use super::columns::{BATCH_BYTES, first_batch};
use super::selection::Selection;
use super::walk::Walk;
use crate::Error;
use crate::store::failures::{CALLBACK_GIVEN_UP, close};
use crate::store::route::placements;
use crate::store::rows::{self, Listed};
use crate::store::sql::{NOW, execute, get, join, text};
use crate::store::{GroupId, Kind, Progress, Result, RowId, Store, brief, groups};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Resend,
    Close,
    Replay,
    RerunCallback,
}

/// Why an action cannot change a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    WrongStatus = 1,
    NotRetrying,
    GroupRemoved,
    NotDue,
}

impl Obstacle {
    pub(super) fn from_code(code: u8) -> Option<Self> {
        let all = [Self::WrongStatus, Self::NotRetrying, Self::GroupRemoved, Self::NotDue];
        all.into_iter().find(|obstacle| *obstacle as u8 == code)
    }
}

impl Action {
    pub(crate) fn verb(self) -> &'static str {
        match self {
            Self::Resend => "resend",
            Self::Close => "close",
            Self::Replay => "replay",
            Self::RerunCallback => "rerun callback",
        }
    }

    /// [`verb`](Self::verb), as it stands before the word "message".
    pub(crate) fn transitive(self) -> &'static str {
        if self == Self::RerunCallback { "rerun the callback of" } else { self.verb() }
    }

    /// The messages that it may change, as a refusal puts it.
    pub(crate) fn allowed_in_words(self) -> &'static str {
        match self {
            Self::Resend => "dead, closed or waiting for a retry",
            Self::Close => "pending or dead",
            Self::Replay => "done",
            Self::RerunCallback => "dead, with a callback that was given up",
        }
    }

    /// An expression for the code of what keeps it from changing a row, or 0. A running row never changes.
    pub(super) fn obstacle(self, selection: &Selection) -> String {
        use Obstacle::*;
        let removed = "group_id IN (SELECT g.id FROM mq_group g WHERE g.removed > 0)";
        // Copying a message before it is due would put it out of the reach of a cancel.
        let shared = format!(
            "{one_group} AND group_id = 0 AND status = 0 AND execute_at > {NOW} AND
            (SELECT COUNT(*) FROM mq_group g WHERE g.topic = mq_message.topic AND g.removed = 0) > 1",
            one_group = selection.groups.is_some(),
        );
        let not_given_up = format!("NOT {CALLBACK_GIVEN_UP}");
        let cases: &[(&str, Obstacle)] = match self {
            Self::Resend => &[
                ("status IN (1, 2)", WrongStatus),
                ("status = 0 AND retry_count = 0", NotRetrying),
                (removed, GroupRemoved),
            ],
            Self::Close => &[("status NOT IN (0, 3)", WrongStatus), (&shared, NotDue)],
            Self::Replay => &[("status <> 2", WrongStatus), (removed, GroupRemoved)],
            Self::RerunCallback => &[(&not_given_up, WrongStatus), (removed, GroupRemoved)],
        };
        let cases = cases.iter().map(|(when, then)| format!("WHEN {when} THEN {}", *then as u8));
        format!("CASE {} ELSE 0 END", join(cases, " "))
    }

    fn assignments(self, audit: &Audit) -> String {
        match self {
            Self::Close => close(&format!("closed by {}: {}", audit.by.who, audit.by.why)),
            Self::Resend | Self::Replay => again(),
            // One attempt, since only the instances know how many they are set to make.
            Self::RerunCallback => format!(
                "callbacks_left = 1, crash_count = 0, stage = {}, execute_at = {NOW}, updated_at = {NOW}",
                Kind::Ready
            ),
        }
    }
}

/// An ordered message that gave up its key joins the line again, by its lane. Any owner will do to
/// take it out of a brief claim that has not ended yet.
pub(in crate::store) fn again() -> String {
    format!(
        "status = 0, stage = IF(group_id = 0, {new}, {ready}), retry_count = 0, crash_count = 0,
        callbacks_left = 0, token = 0, owner = 1, expires_at = NULL, execute_at = {NOW}, updated_at = {NOW}",
        new = Kind::New,
        ready = Kind::Ready,
    )
}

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
    locking: &str,
) -> Result<Vec<MySqlRow>> {
    let columns = format!("size, {}", selection.error_column(false));
    let rest =
        format!("AND {} AND {} = 0 {locking}", selection.condition, action.obstacle(selection));
    let mut found = Vec::new();
    for row in rows::read(conn, &columns, ids, &rest).await? {
        if selection.accepts(&text(&row, 3)?) {
            found.push(row);
        }
    }
    Ok(found)
}

/// Locks as many of the rows as one transaction may change.
async fn take(
    conn: &mut MySqlConnection,
    action: Action,
    selection: &Selection,
    ids: &[RowId],
) -> Result<Vec<RowId>> {
    let locked = changeable(conn, action, selection, ids.to_vec(), "FOR UPDATE SKIP LOCKED");
    let mut taken = first_batch(&locked.await?)?;
    // A row in a brief claim is running, though its status says pending.
    if action == Action::Close {
        let claimed = brief::claimed_among(conn, None, &taken).await?;
        let claimed: Vec<RowId> = taken.iter().copied().filter(|id| claimed.contains(id)).collect();
        let running = rows::lock(conn, claimed, brief::UNWRITTEN).await?;
        taken.retain(|id| !running.contains(id));
    }
    Ok(taken)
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
                let taken = take(conn, action, selection, ids).await?;
                let others: Vec<RowId> =
                    ids.iter().copied().filter(|id| !taken.contains(id)).collect();
                let left = rows::ids(&changeable(conn, action, selection, others, "").await?)?;

                let targets = match &selection.groups {
                    Some(groups) => self.rows_of_group(conn, taken, groups).await?,
                    None => taken,
                };
                let changed = targets.len();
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
            match GroupId(get(&row, 2)?) {
                GroupId::NONE => {
                    unassigned.entry(text(&row, 3)?).or_default().push(RowId::read(&row)?)
                }
                _ => targets.push(RowId::read(&row)?),
            }
        }
        for (topic, ids) in unassigned {
            let named = groups::named(conn, &topic).await?;
            let Some(ours) = named.iter().find(|group| wanted.contains(&group.id)) else {
                continue;
            };
            let found = rows::read(conn, &rows::details(BATCH_BYTES), ids.clone(), "").await?;
            let listed = found.iter().map(Listed::read).collect::<Result<_>>()?;
            let rows = rows::load(conn, listed, rows::Purpose::Copy).await?;
            let closed = rows::lock(conn, ids, "status = 4").await?;

            let groups: Vec<GroupId> = named.iter().map(|group| group.id).collect();
            let mut placements = placements(&rows, &groups);
            let mut still_closed = Vec::new();
            for placement in &mut placements {
                if placement.row.content.ordering_key.is_some() {
                    placement.stage = Kind::Unsorted;
                }
                let row = RowId {
                    id: placement.row.id.id,
                    copy: if placement.is_copy { placement.group.0 } else { 0 },
                };
                if placement.group == ours.id {
                    targets.push(row);
                } else if placement.is_copy && closed.contains(&placement.row.id) {
                    still_closed.push(row);
                }
            }
            self.place(conn, &topic, &placements, groups, Progress::default()).await?;
            rows::update(conn, &close("closed before it was given to this group"), still_closed)
                .await?;
        }
        Ok(targets)
    }
}
