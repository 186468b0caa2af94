//! Choosing the messages of a claim, in a group that has tenants.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::allowance::{Allowance, Terms};
use super::share::{Want, shares};
use super::turn::{Fates, Turn, write_back};
use super::{BY_NAME, named};
use crate::Priority;
use crate::chunks::fitting;
use crate::store::claim::take::{LONGEST_LOOK, Taken, close_expired, lock_due};
use crate::store::lane::STOP_AT_END;
use crate::store::message::Listed;
use crate::store::sql::{NOW, NOW_MICROS, fetch, fetch_and_last, get, join, literal};
use crate::store::{
    Claimant, EXPIRED_REASON, Lane, Position, Result, RowId, Window, failures, rows,
};
use crate::time::Micros;

/// Each tenant of a claim costs about as much as two messages.
const MOST_TENANTS: usize = 200;
/// A longer `UNION` needs more open tables than the server caches, and costs four times as much.
const UNION_PARTS: usize = 50;
/// The server tests each row that a read finds against each of its tenants.
const TENANTS_PER_READ: usize = 25;
/// How many times to look further along, while other instances have the first tenants locked.
const LOOKS: usize = 4;
/// How far a pass goes back, for tenants whose transaction committed late.
const SLACK: Duration = Duration::from_millis(50);

/// Locks some messages of each of the next tenants. `begin` is what to run first, and `guard` says
/// whether the group may claim. If it may not, this returns `None`.
pub(crate) async fn take(
    conn: &mut MySqlConnection,
    (begin, guard): (&str, &str),
    (lane, priority): (&Lane, Priority),
    window: Window,
    by: &Claimant,
) -> Result<Option<(Taken, Terms)>> {
    let Some((found, now)) = lock_tenants(conn, begin, guard, lane, window, by).await? else {
        return Ok(None);
    };
    let mut turns =
        share_out(&found, Allowance::read_all(conn, &found, by, now).await?, window, now)?;
    let sharing = turns.iter_mut().filter(|turn| turn.share.messages > 0);
    let mut sharing: Vec<&mut Turn> = sharing.collect();
    let firsts =
        first_rows(conn, lane, sharing.iter().map(|it| (&**it, it.share.messages + 1)).collect())
            .await?;
    sharing.iter_mut().zip(firsts).for_each(|(turn, rows)| turn.seen = rows);

    let (mut taken, fates) = lock_shares(conn, lane, &turns, window, by, now).await?;
    close_backlogs(conn, lane, &turns, &fates).await?;
    let mut terms = Terms::new(turns.iter().map(|turn| &turn.allowance), fates.won.len(), by);
    let from = turns.first().map(|turn| Position::at(turn.next_at.minus(SLACK)));
    for turn in &mut turns {
        turn.end(&fates, priority, terms.start_within.unwrap_or_default(), now);
    }
    terms.record = write_back(lane.group, &turns);
    let more = turns.len() == tenants(window) || turns.iter().any(|it| it.is_due(priority, now));
    taken.progress.more = from.filter(|_| more);
    taken.count(now);
    Ok(Some((taken, terms)))
}

fn tenants(window: Window) -> usize {
    window.rows.min(MOST_TENANTS)
}

/// Returns the rows of the next tenants, in their order, and the time.
async fn lock_tenants(
    conn: &mut MySqlConnection,
    begin: &str,
    guard: &str,
    lane: &Lane,
    window: Window,
    by: &Claimant,
) -> Result<Option<(Vec<MySqlRow>, Micros)>> {
    let mut first = begin.to_owned();
    if !by.freed.is_empty() {
        first += &format!(
            "UPDATE {BY_NAME} SET next_at = IF(at_limit, {NOW_MICROS}, next_at), at_limit = 0 WHERE {};",
            named(lane.group, &by.freed)
        );
    }
    let (due, count) =
        (format!("{} AND next_at <= {NOW_MICROS}", lane.condition()), tenants(window));
    let mut look = 0;
    loop {
        let sql = format!(
            "{} SELECT tenant FROM mq_tenant FORCE INDEX (by_turn) WHERE {due} AND next_at >= {}
            ORDER BY next_at LIMIT {count} OFFSET {}; SELECT IF({guard}, {NOW_MICROS}, NULL)",
            std::mem::take(&mut first),
            window.from.at.0,
            look * count,
        );
        let (seen, Some(now)) = fetch_and_last(conn, sql).await? else { return Ok(None) };
        let names = seen.iter().map(|row| get(row, "tenant")).collect::<Result<Vec<&[u8]>>>()?;
        if names.is_empty() {
            return Ok(Some((Vec::new(), Micros(now))));
        }
        // The time is read again, because another claim may have had these rows since.
        let sql = format!(
            "SELECT weight, credit, {}, {} FROM {BY_NAME}
            WHERE {} AND {due} FOR UPDATE SKIP LOCKED; SELECT {NOW_MICROS}",
            Turn::COLUMNS,
            Allowance::columns(),
            named(lane.group, names),
        );
        let (mut locked, now) = fetch_and_last(conn, sql).await?;
        look += 1;
        if !locked.is_empty() || seen.len() < count || look == LOOKS {
            locked.sort_by_cached_key(|row| get::<i64>(row, "next_at").ok());
            return Ok(Some((locked, Micros(now))));
        }
    }
}

fn share_out(
    found: &[MySqlRow],
    allowances: Vec<Allowance>,
    window: Window,
    now: Micros,
) -> Result<Vec<Turn>> {
    let want = |(row, allowance): (&MySqlRow, &Allowance)| {
        let (weight, credit): (u32, u32) = (get(row, "weight")?, get(row, "credit")?);
        let (weight, credit) = (weight.max(1) as usize, credit as usize);
        Ok(Want { weight, credit, allowed: allowance.allowed(now) })
    };
    let wants = found.iter().zip(&allowances).map(want).collect::<Result<Vec<_>>>()?;
    let all = found.iter().zip(shares(window.rows, &wants)).zip(allowances);
    all.map(|((row, share), allowance)| Turn::read(row, share, allowance)).collect()
}

/// For each turn, up to so many of its tenant's rows from where it begins.
async fn first_rows(
    conn: &mut MySqlConnection,
    lane: &Lane,
    turns: Vec<(&Turn, usize)>,
) -> Result<Vec<Vec<RowId>>> {
    if turns.is_empty() {
        return Ok(Vec::new());
    }
    let (topic, in_lane) = (literal(&*lane.topic), lane.condition());
    let total = |turns: &[(&Turn, usize)]| turns.iter().map(|(_, limit)| limit).sum::<usize>();
    let select = |turns: &[(&Turn, usize)]| {
        let from = |(turn, _): &(&Turn, usize)| {
            format!("(sort_key = {} AND id >= {})", turn.allowance.hash, turn.from_id)
        };
        format!(
            "(SELECT {STOP_AT_END} sort_key, id, copy FROM mq_message m FORCE INDEX (by_lane)
            WHERE topic = {topic} AND {in_lane} AND ({}) ORDER BY sort_key, id LIMIT {})",
            join(turns.iter().map(from), " OR "),
            total(turns),
        )
    };
    // One read serves many tenants that have few messages. Where it is cut short, the rest get one each.
    let mut found =
        read_entries(conn, turns.chunks(TENANTS_PER_READ).map(select).collect()).await?;
    let mut again = Vec::new();
    for turns in turns.chunks(TENANTS_PER_READ).filter(|turns| turns.len() > 1) {
        let counts =
            turns.iter().map(|(turn, _)| (turn.allowance.hash, entries_of(&found, turn).len()));
        if counts.clone().map(|(_, count)| count).sum::<usize>() == total(turns) {
            let cut = counts.filter(|(_, count)| *count > 0).map(|(hash, _)| hash).max();
            again.extend(turns.iter().filter(|(turn, _)| Some(turn.allowance.hash) >= cut));
        }
    }
    if !again.is_empty() {
        let hashes: HashSet<i64> = again.iter().map(|(turn, _)| turn.allowance.hash).collect();
        found.retain(|(hash, _)| !hashes.contains(hash));
        found.extend(
            read_entries(conn, again.into_iter().map(|turn| select(&[turn])).collect()).await?,
        );
        found.sort_unstable_by_key(|(hash, row)| (*hash, row.id));
    }
    let of_turn = |(turn, limit): &(&Turn, usize)| {
        entries_of(&found, turn).iter().take(*limit).map(|(_, row)| *row).collect()
    };
    Ok(turns.iter().map(of_turn).collect())
}

fn entries_of<'a>(sorted: &'a [(i64, RowId)], turn: &Turn) -> &'a [(i64, RowId)] {
    let from = &sorted[sorted.partition_point(|(hash, _)| *hash < turn.allowance.hash)..];
    &from[..from.partition_point(|(hash, _)| *hash == turn.allowance.hash)]
}

/// The tenant's hash and the id of each row that these select, in the order of the index.
async fn read_entries(
    conn: &mut MySqlConnection,
    selects: Vec<String>,
) -> Result<Vec<(i64, RowId)>> {
    let sql = join(selects.chunks(UNION_PARTS).map(|parts| parts.join(" UNION ALL ")), ";");
    let entry = |row| Ok((get(row, "sort_key")?, RowId::read(row)?));
    let mut entries = fetch(conn, sql).await?.iter().map(entry).collect::<Result<Vec<_>>>()?;
    entries.sort_unstable_by_key(|(hash, row): &(i64, RowId)| (*hash, row.id));
    Ok(entries)
}

/// Locks what the turns ask for, and lists the first message of each, then the second of each, and so on.
async fn lock_shares(
    conn: &mut MySqlConnection,
    lane: &Lane,
    turns: &[Turn],
    window: Window,
    by: &Claimant,
    now: Micros,
) -> Result<(Taken, Fates)> {
    let mut places = HashMap::new();
    for (index, turn) in turns.iter().enumerate() {
        places.extend(turn.asked().iter().enumerate().map(|(rank, row)| (*row, (rank, index))));
    }
    let (asked, inline_bytes) =
        (places.keys().copied().collect(), window.bytes / places.len().max(1));
    let (mut taken, running) = lock_due(conn, lane, asked, inline_bytes, by.instance).await?;
    let ids = |listed: &[Listed]| HashSet::from_iter(listed.iter().map(|listed| listed.row.id));
    let listed = &mut taken.listed;
    listed.sort_by_cached_key(|listed| places.get(&listed.row.id).copied());
    let cut = ids(&listed.split_off(fitting(listed.iter().map(|it| it.size), window.bytes)));
    let expired = HashSet::from_iter(close_expired(conn, listed, now).await?);
    let fates = Fates { won: ids(listed), expired, running, cut };
    Ok((taken, fates))
}

/// A tenant whose share had expired may have a long backlog that has, and a share can be as small as one.
async fn close_backlogs(
    conn: &mut MySqlConnection,
    lane: &Lane,
    turns: &[Turn],
    fates: &Fates,
) -> Result<()> {
    let ends_expired =
        |turn: &&Turn| turn.asked().last().is_some_and(|row| fates.expired.contains(row));
    let turns: Vec<&Turn> = turns.iter().filter(ends_expired).collect();
    let limits = turns.iter().map(|turn| (*turn, LONGEST_LOOK / turns.len())).collect();
    let mut seen = first_rows(conn, lane, limits).await?.concat();
    seen.retain(|row| !fates.won.contains(row));
    let expired =
        rows::lock(conn, seen, &format!("{} AND expires_at <= {NOW}", lane.condition())).await?;
    rows::update(conn, &failures::close(EXPIRED_REASON), expired).await
}
