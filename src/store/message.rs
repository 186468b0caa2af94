//! Reading a message's row, as a claim and the router do.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::payloads::{self, PAYLOAD};
use super::sql::{get, micros, optional_micros, optional_text};
use super::{GroupId, Marks, Position, Result, RowId, rows};
use crate::Priority;
use crate::time::Micros;

/// What the sender gave.
#[derive(Clone, Debug, Default)]
pub(crate) struct Content {
    pub(crate) payload: Vec<u8>,
    /// A JSON object.
    pub(crate) headers: Option<String>,
    pub(crate) dedup_key: Option<Vec<u8>>,
    pub(crate) ordering_key: Option<Vec<u8>>,
    pub(crate) tenant: Option<Vec<u8>>,
    pub(crate) shard_key: Option<Vec<u8>>,
    pub(crate) marks: Marks,
}

impl Content {
    pub(super) fn is_labelled(&self) -> bool {
        self.keys().any(Option::is_some) || self.headers.is_some() || self.marks.0 != 0
    }

    fn keys(&self) -> impl Iterator<Item = &Option<Vec<u8>>> {
        [&self.dedup_key, &self.ordering_key, &self.tenant].into_iter()
    }

    /// The bytes that it takes in memory or in a statement, with an allowance for its row.
    pub(crate) fn bytes(&self) -> usize {
        let keys: usize = self.keys().chain([&self.shard_key]).flatten().map(Vec::len).sum();
        self.payload.len() + self.headers.as_ref().map_or(0, String::len) + keys + 256
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) retries: u32,
    pub(crate) crashes: u8,
    pub(crate) callbacks_left: u8,
}

impl Counts {
    pub(super) const COLUMNS: &str = "retry_count, crash_count, callbacks_left";

    pub(super) fn read(row: &MySqlRow) -> Result<Self> {
        Ok(Self {
            retries: get(row, "retry_count")?,
            crashes: get(row, "crash_count")?,
            callbacks_left: get(row, "callbacks_left")?,
        })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Row {
    pub(crate) id: RowId,
    pub(crate) group: GroupId,
    pub(crate) counts: Counts,
    pub(crate) created_at: Micros,
    pub(crate) execute_at: Micros,
    pub(super) sort_key: Micros,
    pub(crate) priority: Priority,
    pub(crate) expires_at: Option<Micros>,
    pub(crate) content: Content,
    /// The size of its payload, if that is stored apart.
    pub(crate) apart: Option<u32>,
    /// It is held by a brief claim.
    pub(crate) brief: bool,
    /// Its claim counts towards its tenant's concurrency.
    pub(crate) counted: bool,
    /// Its tenant's rate counts on its start within this time of its claim.
    pub(crate) start_within: Option<Duration>,
    /// Why it died. Read only for a dead-letter callback.
    pub(crate) reason: Option<String>,
}

/// A row as first read. Its payload and headers come along only if they are small.
pub(super) struct Listed {
    pub(super) row: Row,
    pub(super) size: usize,
    loaded: bool,
}

impl Listed {
    /// What [`read`](Self::read) needs beside `id` and `copy`.
    pub(super) fn columns(inline_bytes: usize) -> String {
        format!(
            "group_id, sort_key, size, dedup_key, ordering_key, tenant, shard_key, marks, priority, apart, {counts},
            {created} AS created, {due} AS due, {expires} AS expires,
            IF(size <= {inline_bytes} AND apart IS NULL, payload, NULL) AS small_payload,
            IF(size <= {inline_bytes}, headers, NULL) AS small_headers",
            counts = Counts::COLUMNS,
            created = micros("created_at"),
            due = micros("execute_at"),
expires = optional_micros("expires_at"),
        )
    }

    pub(super) fn position(&self) -> Position {
        Position { at: self.row.sort_key, id: self.row.id.id }
    }

    pub(super) fn read(found: &MySqlRow) -> Result<Self> {
        let (payload, id) = (get::<Option<Vec<u8>>>(found, "small_payload")?, RowId::read(found)?);
        Ok(Self {
            size: get::<u32>(found, "size")? as usize,
            loaded: payload.is_some(),
            row: Row {
                id,
                group: GroupId(get(found, "group_id")?),
                counts: Counts::read(found)?,
                created_at: Micros(get(found, "created")?),
                execute_at: Micros(get(found, "due")?),
                sort_key: Micros(get(found, "sort_key")?),
                priority: Priority::from_column(get(found, "priority")?),
                expires_at: get::<Option<i64>>(found, "expires")?.map(Micros),
                content: Content {
                    dedup_key: get(found, "dedup_key")?,
                    ordering_key: get(found, "ordering_key")?,
                    tenant: get(found, "tenant")?,
                    shard_key: get(found, "shard_key")?,
                    marks: Marks(get(found, "marks")?),
                    payload: payload.unwrap_or_default(),
                    headers: optional_text(found, "small_headers")?,
                },
                apart: get(found, "apart")?,
                ..Row::default()
            },
        })
    }
}

/// Completes the rows for their handlers.
pub(super) async fn load(conn: &mut MySqlConnection, listed: Vec<Listed>) -> Result<Vec<Row>> {
    complete(conn, listed, PAYLOAD).await
}

impl super::Store {
    /// Those of the rows that still exist.
    pub(crate) async fn without_payloads(&self, ids: Vec<RowId>) -> Result<HashMap<RowId, Row>> {
        let read = async move |conn: &mut MySqlConnection| {
            let found = rows::read(conn, &Listed::columns(0), ids, "").await?;
            complete(conn, found.iter().map(Listed::read).collect::<Result<_>>()?, "''").await
        };
        let rows = self.work.run(|conn| Box::pin(read(conn))).await?;
        Ok(rows.into_iter().map(|row| (row.id, row)).collect())
    }
}

/// Completes locked rows, if they are `copied`. Their copies share each large payload.
pub(super) async fn load_for_copies(
    conn: &mut MySqlConnection,
    mut listed: Vec<Listed>,
    copied: bool,
) -> Result<Vec<Row>> {
    if !copied {
        return Ok(listed.into_iter().map(|listed| listed.row).collect());
    }
    let mut large = Vec::new();
    for listed in listed.iter_mut().filter(|it| it.row.apart.is_none()) {
        if payloads::apart(listed.size).is_some() {
            listed.loaded = false;
            large.push(listed.row.id);
        }
    }
    payloads::move_apart(conn, large).await?;
    complete(conn, listed, "payload").await
}

async fn complete(
    conn: &mut MySqlConnection,
    listed: Vec<Listed>,
    payload: &str,
) -> Result<Vec<Row>> {
    let missing: Vec<RowId> = listed.iter().filter(|it| !it.loaded).map(|it| it.row.id).collect();
    let mut bodies = HashMap::new();
    for row in rows::read(conn, &format!("{payload} AS bytes, headers, apart"), missing, "").await?
    {
        let body = (get(&row, "bytes")?, optional_text(&row, "headers")?, get(&row, "apart")?);
        bodies.insert(RowId::read(&row)?, body);
    }
    let fill = |Listed { mut row, .. }| {
        if let Some(body) = bodies.remove(&row.id) {
            (row.content.payload, row.content.headers, row.apart) = body;
        }
        row
    };
    Ok(listed.into_iter().map(fill).collect())
}
