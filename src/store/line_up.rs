//! Giving each new ordered message its key, or a place in line for it.

use std::collections::HashSet;

use sqlx::MySqlConnection;

use super::lane::STOP_AT_END;
use super::order::{Key, begin_and_lock, held, set_holders};
use super::route::placements;
use super::rows::{self, Listed};
use super::sql::{execute, fetch};
use super::{Kind, Lane, Position, Result, Routed, Store, Window, groups};

impl Store {
    pub(crate) async fn line_up(&self, lane: &Lane, window: Window) -> Result<Routed> {
        self.work.run(|conn| Box::pin(self.line_up_on(conn, lane, window))).await
    }

    async fn line_up_on(
        &self,
        conn: &mut MySqlConnection,
        lane: &Lane,
        window: Window,
    ) -> Result<Routed> {
        let routed = begin_and_lock(conn, &lane.topic).await?;
        if routed.busy {
            return Ok(routed);
        }
        let mut progress = routed.progress;
        // Only a guess at how much will be copied. The groups that count are read afterwards.
        let guess = groups::of_topic(conn, &lane.topic).await?.len();
        let (copying, window) = (guess > 1, window.shared_by(guess));
        // One snapshot from the head: if it shows a message, it shows all that committed before it.
        let sql = format!(
            "SELECT {STOP_AT_END} id, copy, {columns} {entries} ORDER BY lane_at, id LIMIT {limit}",
            columns = rows::details(if copying { window.bytes / window.rows } else { 0 }),
            entries = lane.entries(Position::HEAD),
            limit = window.rows,
        );
        let seen = fetch(conn, sql).await?;
        let groups = groups::of_topic(conn, &lane.topic).await?;
        let locked =
            rows::lock(conn, rows::ids(&seen)?, &format!("lane = {}", lane.number())).await?;

        // A message that someone else has locked holds up the later ones of its key.
        let mut held_up = HashSet::new();
        let mut listed = Vec::new();
        for row in &seen {
            let next = Listed::read(row)?;
            let key = &next.row.content.ordering_key;
            if locked.contains(&next.row.id) && !held_up.contains(key) {
                listed.push(next);
            } else {
                held_up.insert(key.clone());
            }
        }
        let full = window.trim(&mut listed, |listed| listed.size) || seen.len() == window.rows;
        progress.rows = listed.len();
        progress.bytes = listed.iter().map(|listed| listed.size).sum();
        progress.more = (full && !listed.is_empty()).then_some(Position::HEAD);
        let rows = match groups.len() > 1 {
            true => rows::load(conn, listed, rows::Purpose::Copy).await?,
            false => listed.into_iter().map(|listed| listed.row).collect(),
        };

        let mut placements = placements(&rows, &groups);
        let keys: Vec<Key> = placements
            .iter()
            .map(|placement| Key {
                group: placement.group,
                bytes: placement.row.content.ordering_key.clone().unwrap_or_default(),
            })
            .collect();
        let mut taken = held(conn, &keys).await?;
        let mut holders = Vec::new();
        for (placement, key) in placements.iter_mut().zip(&keys) {
            if taken.insert(key.clone()) {
                holders.push((key, placement.row.id.id));
            } else {
                placement.stage = Kind::Waiting;
            }
        }
        set_holders(conn, &holders).await?;
        let routed = self.place(conn, &lane.topic, &placements, groups, progress).await?;
        execute(conn, "COMMIT").await?;
        Ok(routed)
    }
}
