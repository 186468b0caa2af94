//! What differs behind vtgate, the proxy of Vitess.
//!
//! Each shard is a whole queue. Our own sessions always name their shard, even in an unsharded keyspace:
//! vtgate then passes statements on unplanned, and does not answer for the time by its own clock.

use sqlx::MySqlConnection;

use crate::Error;
use crate::store::error::NO_SUCH_TABLE;
use crate::store::sql::{execute, fetch, fetch_and_last, text};

/// Of gRPC, between vtgate and a tablet.
const MESSAGE_BYTES: usize = 16 << 20;

/// What the pool's URL names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// The one shard of an unsharded keyspace.
    Unsharded(Shard),
    Shard(Shard),
    /// A sharded keyspace, which can only be sent to.
    AllShards(Vec<Shard>),
}

/// As in `shop:-80`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shard(pub(crate) String);

impl Shard {
    pub(crate) fn use_sql(&self) -> String {
        format!("USE {}", quoted(&self.0))
    }

    /// Vitess ignores `wait_timeout`, so `transaction_timeout` frees the locks of a frozen host.
    pub(crate) fn session_sql(&self, sql_mode: &str, timeout_seconds: u64) -> String {
        format!(
            "{}; SET autocommit = 1, ddl_strategy = 'direct', transaction_timeout = {},
                transaction_isolation = 'READ-COMMITTED', innodb_lock_wait_timeout = 1,
                sql_mode = '{sql_mode}', sql_safe_updates = 0, sql_big_selects = 1",
            self.use_sql(),
            timeout_seconds.max(5) * 1000,
        )
    }
}

impl Target {
    /// Also returns the vindex of `mq_message`, if the keyspace is sharded.
    pub(super) async fn inspect(
        conn: &mut MySqlConnection,
    ) -> Result<(Self, Option<String>), Error> {
        let named = column(conn, "SELECT DATABASE()", 0).await?.concat();
        if named.is_empty() {
            return Err(Error::Unsupported(
                "the connection names no keyspace: add one to its URL".into(),
            ));
        }
        // A session that names a shard would send these questions on to its MySQL.
        execute(conn, format!("USE {}", quoted(keyspace_of(&named)))).await?;
        let found = Self::find(conn, &named).await?;
        execute(conn, format!("USE {}", quoted(&named))).await?;
        Ok(found)
    }

    async fn find(
        conn: &mut MySqlConnection,
        named: &str,
    ) -> Result<(Self, Option<String>), Error> {
        let serving = column(conn, "SHOW VITESS_SHARDS", 0).await?;
        let mut sharded = Vec::new();
        for row in fetch(conn, "SHOW VSCHEMA KEYSPACES").await? {
            sharded.extend((text(&row, 1)? == "true").then_some(text(&row, 0)?));
        }
        let target = Self::judge(named, &serving, &sharded).map_err(Error::Unsupported)?;
        if matches!(target, Self::Unsharded(_)) {
            return Ok((target, None));
        }
        let Some(vindex) = vindex(conn).await? else {
            return Err(Error::Unsupported(format!(
                "the VSchema of {named:?} does not shard mq_message by shard_key: add the tables of \
                vitess/vschema.json to it"
            )));
        };
        Ok((target, Some(vindex)))
    }

    /// `serving` has every shard that takes writes, as `keyspace/shard`.
    fn judge(named: &str, serving: &[String], sharded: &[String]) -> Result<Self, String> {
        let name = named.strip_suffix("@primary").unwrap_or(named);
        let keyspace = keyspace_of(name);
        let ours = serving.iter().filter_map(|it| it.strip_prefix(keyspace)?.strip_prefix('/'));
        let mut shards = Vec::from_iter(ours.map(|shard| Shard(format!("{keyspace}:{shard}"))));
        shards.sort();
        let is_sharded = sharded.iter().any(|it| it == keyspace);
        let chosen = shards.iter().find(|shard| shard.0 == name.replace('/', ":"));
        match (chosen, &shards[..]) {
            (_, []) => Err(format!("{named:?} is no keyspace of this vtgate: name one in the URL")),
            (Some(shard), _) if is_sharded => Ok(Self::Shard(shard.clone())),
            (_, [only]) if !is_sharded && (chosen.is_some() || name == keyspace) => {
                Ok(Self::Unsharded(only.clone()))
            }
            (_, [_, _, ..]) if !is_sharded => Err(format!(
                "{keyspace:?} has several shards, but its VSchema is not sharded: apply one, with the \
                tables of vitess/vschema.json"
            )),
            _ if name == keyspace => Ok(Self::AllShards(shards)),
            _ => Err(format!(
                "{named:?} is not the primary of a serving shard: name {keyspace:?} or one of {}",
                names(&shards)
            )),
        }
    }

    pub(crate) fn shards(&self) -> &[Shard] {
        match self {
            Self::Unsharded(shard) | Self::Shard(shard) => std::slice::from_ref(shard),
            Self::AllShards(shards) => shards,
        }
    }

    pub(crate) fn spans_shards(&self) -> bool {
        matches!(self, Self::AllShards(_))
    }

    /// Its name, if it is a shard whose range of keys is not the lowest.
    #[cfg(feature = "cron")]
    pub(crate) fn later_shard(&self) -> Option<&str> {
        let Self::Shard(Shard(name)) = self else { return None };
        (!name.contains(":-") && !name.ends_with(":0")).then_some(name)
    }

    /// Why nothing but a send works here.
    pub(super) fn only_sends(&self) -> String {
        format!(
            "a queue on a whole sharded keyspace can only send: for anything else, open one on each of {}",
            names(self.shards())
        )
    }

    /// A tablet writes parameters into the text of a statement, where each byte can take two.
    pub(super) fn packet_bytes(max_allowed_packet: usize) -> usize {
        (max_allowed_packet / 2).min(MESSAGE_BYTES / 2)
    }

    /// Makes `conn` a session of ours on the shard, and checks that it has become one.
    pub(crate) async fn enter(
        &self,
        conn: &mut MySqlConnection,
        session: String,
    ) -> Result<(), Error> {
        execute(conn, session).await?;
        let sql = "SELECT CONCAT(@@transaction_isolation, ' ', @@auto_increment_increment)";
        let settings = column(conn, sql, 0).await?.concat();
        let refusal = if !settings.starts_with("READ-COMMITTED ") {
            "vtgate ignores the isolation level that keeps consumers from blocking senders: run it \
            with --enable-system-settings"
        } else if self.spans_shards() && !settings.ends_with(" 1") {
            "a batch could not learn its ids on this keyspace: set auto_increment_increment = 1 on \
            every shard"
        } else if !matches!(self, Self::Unsharded(_)) && is_half_resharded(conn).await? {
            "this shard has messages from a reshard, but not the queue's other tables: load those, as \
            the manual's page on Vitess describes"
        } else {
            return Ok(());
        };
        Err(Error::Unsupported(refusal.into()))
    }
}

/// Refuses a session in which vtgate would commit on one shard after another, and could stop halfway.
pub(crate) async fn check_single_shard(conn: &mut MySqlConnection) -> Result<(), Error> {
    let (_, mode) = fetch_and_last::<Vec<u8>>(conn, "SELECT @@transaction_mode").await?;
    if mode == b"SINGLE" {
        return Ok(());
    }
    Err(Error::Unsupported(
        "a transaction here can span shards, so a message could commit without its business rows: \
        run `SET transaction_mode = 'single'` in the pool's `after_connect`, or vtgate with \
        --transaction-mode SINGLE"
            .into(),
    ))
}

/// A savepoint does not show this in a session that has a reserved connection, as one that names a shard
/// does: vtgate then accepts it without a transaction. But it refuses to turn to a replica inside one.
pub(crate) async fn in_transaction(conn: &mut MySqlConnection) -> crate::store::Result<bool> {
    const ACTIVE_TRANSACTION: u16 = 1192;
    match fetch_and_last::<String>(conn, "SELECT DATABASE(); USE `@replica`").await {
        Err(error) if error.number() == Some(ACTIVE_TRANSACTION) => Ok(true),
        named => execute(conn, format!("USE {}", quoted(&named?.1))).await.map(|_| false),
    }
}

/// A tablet answers a read with the result of an identical one that is under way, which may be older or
/// at another isolation level. vtgate writes this harmless setting into each statement, so none are identical.
pub(crate) fn own_results_sql() -> String {
    format!("; SET max_seeks_for_key = {}", crate::store::random_id() | 1 << 61)
}

/// For an error that a new connection of the pool has met.
pub(crate) fn explain_sql_mode(error: sqlx::Error) -> Error {
    let cure = "Vitess refuses an SQL mode that sqlx asks for: set `pipes_as_concat(false)` in the \
        pool's connect options";
    match error.to_string().contains("PIPES_AS_CONCAT") {
        true => Error::Unsupported(cure.into()),
        false => error.into(),
    }
}

/// vtgate has rolled back a transaction that reached for a second shard.
pub(crate) fn left_its_shard(error: &crate::store::Error) -> bool {
    error.number() == Some(1317) && error.to_string().contains("multi-db transaction attempted")
}

/// The name of the vindex that places a message by its shard key, if that is its only one.
async fn vindex(conn: &mut MySqlConnection) -> Result<Option<String>, Error> {
    if !column(conn, "SHOW VSCHEMA TABLES", 0).await?.iter().any(|table| table == "mq_message") {
        return Ok(None);
    }
    match &fetch(conn, "SHOW VSCHEMA VINDEXES ON mq_message").await?[..] {
        [only] if text(only, 0)? == "shard_key" => Ok(Some(text(only, 1)?)),
        _ => Ok(None),
    }
}

fn keyspace_of(target: &str) -> &str {
    target.split([':', '/', '[', '@']).next().unwrap_or_default()
}

pub(crate) fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// A reshard moves only `mq_message`. Groups that were made anew would not have the ids in its rows.
async fn is_half_resharded(conn: &mut MySqlConnection) -> Result<bool, Error> {
    let sql = "SELECT 1 FROM mq_message WHERE NOT EXISTS (SELECT 1 FROM mq_schema) LIMIT 1";
    match fetch(conn, sql).await {
        Err(error) if error.number() == Some(NO_SUCH_TABLE) => Ok(false),
        rows => Ok(!rows?.is_empty()),
    }
}

async fn column(conn: &mut MySqlConnection, sql: &str, index: usize) -> Result<Vec<String>, Error> {
    fetch(conn, sql).await?.iter().map(|row| Ok(text(row, index)?)).collect()
}

fn names(shards: &[Shard]) -> String {
    format!("{:?}", Vec::from_iter(shards.iter().map(|shard| &shard.0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_keyspace_or_the_primary_of_a_serving_shard_is_accepted() {
        let serving = ["shop/80-", "shop/-80", "shops/0", "bare/-80", "bare/80-"].map(String::from);
        let judge = |named| Target::judge(named, &serving, &["shop".into()]);
        let shard = |name: &str| Shard(name.into());

        let both = vec![shard("shop:-80"), shard("shop:80-")];
        assert_eq!(judge("shop"), Ok(Target::AllShards(both)));
        for named in ["shop:80-", "shop/80-", "shop:80-@primary"] {
            assert_eq!(judge(named), Ok(Target::Shard(shard("shop:80-"))));
        }
        for named in ["shops", "shops:0", "shops@primary"] {
            assert_eq!(judge(named), Ok(Target::Unsharded(shard("shops:0"))));
        }
        for named in ["", "sho", "bare", "shop:-40", "shop[-80]", "shop@replica", "shops@replica"] {
            assert!(judge(named).is_err(), "{named}");
        }
    }
}
