//! Closing messages that plain SQL has put in a lane that nobody reads, by setting `group_id` or
//! `state`. No constraint could refuse them all, since a CHECK cannot read `mq_group`.

use sqlx::MySqlConnection;

use crate::records::Status;
use crate::store::sql::{execute, fetch, get, join, list, literal};
use crate::store::{GroupId, OrderingKey, Result, State, Store, Transition, failures, rows};

const BATCH_ROWS: usize = 1000;

impl Store {
    /// Those of the topics that have such a message, given the ids of each one's groups.
    pub(crate) async fn with_misplaced<'a>(
        &self,
        topics: &[(&'a str, Vec<GroupId>)],
    ) -> Result<Vec<&'a str>> {
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        let selects = topics
            .iter()
            .enumerate()
            .map(|(n, (topic, groups))| format!("(SELECT {n} {} LIMIT 1)", entries(topic, groups)));
        let sql = join(selects, " UNION ALL ");
        let found = self.work.fetch(sql).await?;
        let places = found.iter().map(|row| get::<u64>(row, 0)).collect::<Result<Vec<_>>>()?;
        Ok(places.into_iter().filter_map(|n| Some(topics.get(n as usize)?.0)).collect())
    }

    /// Closes one batch of them, in no group, so that a resend gives them to every group.
    pub(crate) async fn close_misplaced(&self, topic: &str) -> Result<usize> {
        self.work.run(|conn| Box::pin(close(conn, topic))).await
    }
}

async fn close(conn: &mut MySqlConnection, topic: &str) -> Result<usize> {
    let entries = entries(topic, &groups(conn, topic).await?);
    let listed =
        fetch(conn, format!("BEGIN; SELECT id, copy {entries} LIMIT {BATCH_ROWS}")).await?;
    // Read again after the rows, which may belong to a group that was made meanwhile.
    let misplaced = condition(&groups(conn, topic).await?);
    let locked = rows::lock(conn, rows::ids(&listed)?, &misplaced).await?;
    let reason = "CONCAT('closed because no consumer would find it with group_id ', group_id,
        ' and state ', state, ': leave both out of the INSERT')";
    let set = format!(
        "failures = {}, {}, group_id = 0",
        failures::with("failures", reason),
        Transition::end(Status::Closed, OrderingKey::Gone).sql(),
    );
    let count = locked.len();
    rows::update(conn, &set, locked).await?;
    execute(conn, "COMMIT").await.map(|_| count)
}

/// With the removed ones, whose messages are closed by their removal.
async fn groups(conn: &mut MySqlConnection, topic: &str) -> Result<Vec<GroupId>> {
    let sql = format!("SELECT id FROM mq_group WHERE topic = {}", literal(topic));
    fetch(conn, sql).await?.iter().map(|row| Ok(GroupId(get(row, 0)?))).collect()
}

/// A copy for a further group was made by the queue, and could not be resent in no group.
fn entries(topic: &str, groups: &[GroupId]) -> String {
    let (topic, misplaced) = (literal(topic), condition(groups));
    format!(
        "FROM mq_message FORCE INDEX (by_lane) WHERE topic = {topic} AND {misplaced} AND copy >= 0"
    )
}

/// Ranges of the index that lie between the lanes, so that no ordinary message is read.
fn condition(groups: &[GroupId]) -> String {
    let unfinished =
        |state: &State| matches!(state.statuses(), [Status::Pending | Status::Running]);
    let ranges = [(true, false), (false, true), (true, true)].map(|(without, with)| {
        let alike = |it: &State| (it.is_possible(false), it.is_possible(true)) == (without, with);
        let states = list(State::ALL.into_iter().filter(unfinished).filter(alike));
        let ids = groups.iter().filter(|_| with).map(|group| group.0).chain(without.then_some(0));
        match list(ids) {
            ids if ids.is_empty() => format!("state IN ({states})"),
            ids => format!("(state IN ({states}) AND group_id NOT IN ({ids}))"),
        }
    });
    format!("({})", ranges.join(" OR "))
}
