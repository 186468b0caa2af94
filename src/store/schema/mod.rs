//! Creating the tables, and checking that they are ours.

mod steps;
mod upgrade;

use std::time::Duration;

use sqlx::{Connection, MySqlConnection, MySqlPool};

use super::connections::connect;
use super::error::NO_SUCH_TABLE;
use super::error::within;
use super::server::{SQL_MODE, Server, check_pool};
use super::sql::{execute, fetch, get, text};
use crate::Error;
use crate::store::Result;

pub use upgrade::{UpgradeProgress, upgrade_sql};

/// The text of `init.sql`, which [`migrate`] applies.
pub const INIT_SQL: &str = include_str!("../../../init.sql");
const VERSION: u64 = 2;
const DEADLINE: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 5;

const NO_DATABASE: u16 = 1046;
const NO_SUCH_COLUMN: u16 = 1054;

/// Creates the queue's tables in the pool's database, by applying `init.sql`, or upgrades those of an
/// earlier release.
///
/// Call it at every start. It is safe from many instances at once and after a crash, and it does
/// not touch sqlx's migration table. When the schema is current it needs only the SELECT privilege.
/// An upgrade copies every message and has no deadline: see [the manual](crate::guide::upgrading).
///
/// ```no_run
/// # async fn start(pool: sqlx::MySqlPool) -> Result<(), reliable_mq::Error> {
/// reliable_mq::migrate(&pool).await?;
/// let queue = reliable_mq::Queue::new(pool).await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// [`Error::Unsupported`] if the server would break a promise, or if the schema is damaged, foreign,
/// or of a later release that this one cannot work with. A later schema is never changed. Also if an
/// upgrade is needed while an instance of the earlier release is alive.
pub async fn migrate(pool: &MySqlPool) -> Result<(), Error> {
    migrate_with_progress(pool, |_| ()).await
}

/// [`migrate`], which calls `report` before each step of an upgrade and each chunk of messages.
///
/// # Errors
///
/// Those of [`migrate`].
pub async fn migrate_with_progress(
    pool: &MySqlPool,
    report: impl FnMut(UpgradeProgress),
) -> Result<(), Error> {
    match inspect(pool, true).await? {
        // `init.sql` records no version on the tables of an earlier release.
        (_, Some(Missing::Schema | Missing::Upgrade)) => {
            upgrade::run(pool, report).await?;
            check(pool).await.map(drop)
        }
        (_, missing) => require_whole(missing),
    }
}

pub(super) async fn check(pool: &MySqlPool) -> Result<Server, Error> {
    let (server, missing) = inspect(pool, false).await?;
    require_whole(missing).map(|()| server)
}

async fn inspect(pool: &MySqlPool, create: bool) -> Result<(Server, Option<Missing>), Error> {
    within(DEADLINE, async {
        let mut conn = connect(pool).await?;
        let result = inspect_on(pool, &mut conn, create).await;
        let _ = conn.close().await;
        Ok::<_, super::Error>(result)
    })
    .await?
}

async fn inspect_on(
    pool: &MySqlPool,
    conn: &mut MySqlConnection,
    create: bool,
) -> Result<(Server, Option<Missing>), Error> {
    let server = Server::inspect(conn).await?;
    check_pool(pool, conn, server.spans_shards() && !create).await?;
    let Some(target) = &server.vitess else {
        return Ok((server, find_or_create(conn, create).await?));
    };
    for shard in target.shards() {
        target.enter(conn, shard.session_sql(SQL_MODE, DEADLINE.as_secs())).await?;
        match find_or_create(conn, create).await? {
            Some(Missing::Upgrade) => return refuse(
                "the queue's tables are those of release 0.1, and their upgrade cannot run through \
                vtgate: run it on the MySQL of each shard's primary".into(),
            ),
            missing => require_whole(missing)?,
        }
    }
    Ok((server, None))
}

async fn find_or_create(
    conn: &mut MySqlConnection,
    create: bool,
) -> Result<Option<Missing>, Error> {
    match find_missing(conn).await? {
        // Creating one table of a finished schema would hide that its rows are lost.
        Some(Missing::Schema) if create => {
            create_tables(conn).await?;
            find_missing(conn).await
        }
        missing => Ok(missing),
    }
}

async fn create_tables(conn: &mut MySqlConnection) -> Result<()> {
    // At a stricter level, instances that record the version together deadlock on its gap lock.
    let session = "SET autocommit = 1; SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";
    let mut attempt = 1;
    loop {
        match execute(conn, format!("{session}; {INIT_SQL}")).await {
            // Instances that start together can meet in the server's data dictionary.
            Err(error) if error.is_conflict() && attempt < ATTEMPTS => attempt += 1,
            result => return result.map(drop),
        }
    }
}

fn require_whole(missing: Option<Missing>) -> Result<(), Error> {
    match missing {
        None => Ok(()),
        Some(Missing::Schema) => refuse(
            "the queue's tables are missing: call `reliable_mq::migrate`, run `reliable-mq migrate`, \
            or apply init.sql".into(),
        ),
        Some(Missing::Upgrade) => refuse(
            "the queue's tables are those of release 0.1, or their upgrade has not finished: call \
            `reliable_mq::migrate`, or run `reliable-mq migrate`".into(),
        ),
        Some(Missing::Table(table)) => refuse(format!(
            "table {table} is missing: grant this account SELECT, INSERT, UPDATE and DELETE on it, \
            restore it, or apply init.sql to make it anew"
        )),
    }
}

enum Missing {
    Schema,
    Upgrade,
    Table(&'static str),
}

async fn find_missing(conn: &mut MySqlConnection) -> Result<Option<Missing>, Error> {
    // The version is written last, so once it is seen, a listing made afterwards is complete.
    let version = match fetch(conn, "SELECT MAX(version) FROM mq_schema").await {
        Ok(rows) => rows.first().map_or(Ok(None), |row| get::<Option<u64>>(row, 0)),
        Err(error) => match error.number() {
            Some(NO_DATABASE) => {
                return refuse("the connection names no database: add one to its URL".into());
            }
            // Without the column, the table is someone else's.
            Some(NO_SUCH_TABLE | NO_SUCH_COLUMN) => Ok(None),
            _ => return Err(error.into()),
        },
    };
    let present = list_tables(conn).await?;
    let Some(version) = version? else { return Ok(Some(Missing::Schema)) };
    if version < VERSION {
        return Ok(Some(Missing::Upgrade));
    }
    if version != VERSION && !admits_this_release(conn, version).await? {
        return refuse(format!(
            "the schema has version {version}, but this release of reliable-mq knows version \
            {VERSION}: run the release that made it, or a later one"
        ));
    }
    Ok(tables().find(|table| !present.iter().any(|name| name == table)).map(Missing::Table))
}

/// A later schema can say which is the oldest version whose code still works on it, in a column that
/// it adds to `mq_schema`. Then old instances can restart during a rolling deploy, or after a rollback.
async fn admits_this_release(conn: &mut MySqlConnection, version: u64) -> Result<bool> {
    let sql = format!(
        "SELECT 1 FROM mq_schema WHERE version = {version} AND {VERSION} BETWEEN usable_from AND version"
    );
    match fetch(conn, sql).await {
        Err(error) if error.number() == Some(NO_SUCH_COLUMN) => Ok(false),
        rows => Ok(!rows?.is_empty()),
    }
}

async fn list_tables(conn: &mut MySqlConnection) -> Result<Vec<String>, Error> {
    let sql =
        "SELECT table_name, table_comment, COALESCE(engine, '') FROM information_schema.tables
        WHERE table_schema = DATABASE()";
    let mut present = Vec::new();
    for row in fetch(conn, sql).await? {
        let (name, comment, engine) = (text(&row, 0)?, text(&row, 1)?, text(&row, 2)?);
        if !tables().any(|table| table == name) {
            continue;
        }
        if comment != "reliable-mq" {
            return refuse(format!(
                "table {name} was not made by reliable-mq: rename it, or use another database"
            ));
        }
        if engine != "InnoDB" {
            return refuse(format!(
                "table {name} uses the {engine} engine: alter it to ENGINE = InnoDB"
            ));
        }
        present.push(name);
    }
    Ok(present)
}

/// Each table of `init.sql`, with the text that follows its name.
fn definitions() -> impl Iterator<Item = (&'static str, &'static str)> {
    let statements = INIT_SQL.split("\nCREATE TABLE IF NOT EXISTS ").skip(1);
    statements.filter_map(|statement| statement.split_once(";\n")?.0.split_once(' '))
}

pub(super) fn tables() -> impl Iterator<Item = &'static str> {
    definitions().map(|(table, _)| table)
}

/// The first column of each of [`tables`].
pub(super) fn first_columns() -> impl Iterator<Item = &'static str> {
    definitions().filter_map(|(_, definition)| definition.split_whitespace().nth(1))
}

fn refuse<T>(reason: String) -> Result<T, Error> {
    Err(Error::Unsupported(reason))
}
