//! Admitting the messages of a topic's [`State::NewKeyed`](crate::store::State::NewKeyed) lane.

use sqlx::MySqlConnection;

use super::Routed;
use super::line_up::Turn;
use crate::store::message::{self, Listed};
use crate::store::{GroupId, Result, Store};

impl Store {
    /// Commits a batch. Admitting has moved most rows to the topic's other lanes. One that is a duplicate in
    /// some groups goes straight to the other groups.
    pub(super) async fn commit_admitted(
        &self,
        conn: &mut MySqlConnection,
        topic: &str,
        Turn { listed, groups, admission, progress }: Turn,
    ) -> Result<Routed> {
        let (for_some, for_all): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|it| admission.only_for.contains_key(&it.row.id));
        let rows = message::load_for_copies(conn, for_some, true).await?;
        let placements = admission.placements(&rows, &groups);
        let mut routed = self.commit_placements(conn, topic, placements, groups, progress).await?;
        for Listed { row, .. } in for_all {
            if row.content.tenant.is_some() {
                routed.queued.insert((GroupId::NONE, row.priority));
            }
            routed.note_ready(GroupId::NONE, row.priority, row.execute_at);
        }
        Ok(routed)
    }
}
