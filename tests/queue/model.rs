//! Random sends, failures and restarts, judged against a simple model.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use futures_util::{StreamExt, stream};
use reliable_mq::admin::{By, Filter, LimitChange};
use tokio::sync::Semaphore;

use crate::support::*;

const GROUPS: [&str; 2] = ["a", "b"];
/// Subscribes to a pattern, before the others are declared.
const MATCHING: &str = "matching";
/// Joins midway and starts from the beginning, with batches that have runs of a key.
const LATE: &str = "late";
const MAX_RETRIES: u64 = 2;

/// A payload is a serial number, times ten, plus how often its handler fails.
fn failures(payload: u64) -> u64 {
    payload % 10
}

/// The tenants of a history, if it has any. In group `a` each has a concurrency of 1.
#[derive(Clone, Default)]
struct Tenants(Option<Arc<[Semaphore; 4]>>);

impl Tenants {
    /// The fourth stands for the messages with no tenant.
    fn of(&self, payload: u64) -> Option<String> {
        self.0.as_ref().and(["x", "y", "z"].get(payload as usize / 10 % 4)).map(|it| it.to_string())
    }

    fn filter(&self, payload: u64) -> Filter {
        let jobs = Filter::new().topic("jobs");
        self.of(payload).map_or(jobs.clone().no_tenant(), |name| jobs.tenant(name))
    }

    /// An operator's changes alter when messages run, and never what becomes of them.
    async fn meddle(&self, queue: &Queue, rng: &mut fastrand::Rng) {
        let (admin, by) = (queue.admin(), By::new("model", "at random"));
        let (tenant, weight) = (self.filter(rng.u64(0..40)), rng.u32(1..4));
        match rng.u8(0..8) {
            0 => admin.pause_tenant(&tenant, &by).await.unwrap(),
            1 | 2 => admin.resume_tenant(&tenant, &by).await.unwrap(),
            3 => admin.set_limits(&tenant, LimitChange::new().weight(weight), &by).await.unwrap(),
            _ => {}
        }
    }
}

async fn start(db: &Db, group: &str, tenants: &Tenants) -> Queue {
    let queue = db.queue_with(|config| config.shutdown_grace = ms(3)).await;
    let (limited, tenants) = (group == "a" && tenants.0.is_some(), tenants.clone());
    let handler = move |message: Message<u64>| async move {
        let slots = tenants.0.as_ref().filter(|_| limited);
        let slot = slots.map(|it| it[message.payload as usize / 10 % 4].try_acquire()).transpose();
        // The model expects no such dead letter.
        let slot = slot.map_err(|_| Failure::permanent("its tenant is over its concurrency"))?;
        if message.tenant != tenants.of(message.payload) {
            return Err(Failure::permanent("it has the wrong tenant"));
        }
        let mut tx = message.begin().await?;
        let insert = sqlx::query("INSERT INTO effects (grp, n) VALUES (?, ?)");
        insert.bind(&message.group).bind(message.payload).execute(&mut *tx).await?;
        if u64::from(message.retry_count) < failures(message.payload) {
            return Err("as planned".into());
        }
        drop(slot);
        Ok(tx.commit().await?)
    };
    let subscription =
        if group == MATCHING { queue.subscribe_matching("jobs.#") } else { queue.subscribe(&JOBS) };
    let subscription = subscription.group(group).concurrency(3).max_retries(MAX_RETRIES as u32);
    let subscription =
        if group == "b" { subscription.move_on_after_dead_letter() } else { subscription };
    let subscription = if limited { subscription.tenant_concurrency(1) } else { subscription };
    // After a failure, `begin` refuses the later messages of that key.
    let each = handler.clone();
    let in_turn = move |messages: Vec<Message<u64>>| {
        stream::iter(messages).then(move |message| each.clone()(message)).collect()
    };
    match group {
        LATE => {
            subscription
                .start_from(UNIX_EPOCH)
                .many_per_key()
                .handle_batch_each(8, ms(0), in_turn)
                .await
        }
        _ => subscription.handle(handler).await,
    }
    .unwrap();
    queue
}

/// Publishes payloads with their deduplication keys. Returns those that were stored, by id.
async fn publish_at_once(
    queue: &Queue,
    calls: Vec<(u64, Option<u8>)>,
    taken: &mut HashMap<u8, u64>,
    tenants: &Tenants,
) -> Vec<(u64, Option<u8>)> {
    let publish = async |&(payload, key): &(u64, Option<u8>)| {
        let call = queue.publish(&JOBS, &payload);
        let call = if let Some(key) = key { call.dedup_key(key.to_string()) } else { call };
        let call = if let Some(name) = tenants.of(payload) { call.tenant(name) } else { call };
        (call.await.unwrap(), payload, key)
    };
    let mut results = futures_util::future::join_all(calls.iter().map(publish)).await;
    results.sort_by_key(|(sent, ..)| (sent.duplicate, sent.id));
    for (sent, _, key) in &results {
        let first = key.and_then(|key| taken.insert(key, sent.id));
        assert_eq!(first, sent.duplicate.then_some(sent.id));
    }
    let stored = results.into_iter().filter(|(sent, ..)| !sent.duplicate);
    stored.map(|(_, payload, _)| (payload, None)).collect()
}

async fn run(seed: u64, tenants: Tenants) {
    let (db, mut rng) = (Db::new().await, fastrand::Rng::with_seed(seed));
    let sender = db.queue().await;
    let mut instances = vec![(MATCHING, start(&db, MATCHING, &tenants).await)];
    sender.declare(&JOBS, GROUPS).await.unwrap();
    for group in ["a", "a", "b"] {
        instances.push((group, start(&db, group, &tenants).await));
    }

    // The model: each stored payload with its ordering key, in order, and the keys that are taken.
    let (mut stored, mut taken, mut serial) = (Vec::new(), HashMap::new(), 0);
    for step in 0..60 {
        if step == 30 {
            instances.push((LATE, start(&db, LATE, &tenants).await));
        }
        let chosen = rng.usize(0..instances.len());
        let (group, queue) = &mut instances[chosen];
        if rng.u8(0..8) == 0 {
            queue.shutdown().await;
            *queue = start(&db, group, &tenants).await;
        }
        if tenants.0.is_some() {
            tenants.meddle(queue, &mut rng).await;
        }
        let (mut tx, mut pending, mut taking) =
            (queue.begin().await.unwrap(), Vec::new(), taken.clone());
        for _ in 0..rng.usize(1..6) {
            serial += 1;
            let payload = serial * 10 + [0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 2, 3][rng.usize(0..12)];
            let (dedup, order) = (rng.u8(0..120), rng.u8(0..20));
            let (dedup, order) = ((dedup < 40).then_some(dedup), (order < 12).then_some(order));
            if rng.u8(0..4) == 0 {
                // By plain SQL: a key that Rust has taken, or one of its own, which always has one ordering key.
                let key = dedup.filter(|key| taking.contains_key(key)).unwrap_or(rng.u8(100..130));
                let order = (key % 2 == 0).then_some(key % 12);
                let insert = "INSERT INTO mq_message (topic, payload, dedup_key, ordering_key, tenant) VALUES ('jobs', ?, ?, ?, ?)";
                let insert = sqlx::query(insert)
                    .bind(payload)
                    .bind(key)
                    .bind(order)
                    .bind(tenants.of(payload));
                let id = insert.execute(&mut *tx).await.unwrap().last_insert_id();
                if *taking.entry(key).or_insert(id) == id {
                    pending.push((payload, order));
                }
                continue;
            }
            let mut send = queue.send(&mut tx, &JOBS, &payload);
            send = match order {
                Some(key) => send.ordering_key(key.to_string()),
                None => send.delay(ms(rng.u64(0..2) * rng.u64(0..50))),
            };
            if let Some(key) = dedup {
                send = send.dedup_key(key.to_string());
            }
            if let Some(tenant) = tenants.of(payload) {
                send = send.tenant(tenant);
            }
            let sent = send.await.unwrap();
            match dedup.and_then(|key| taking.get(&key)) {
                Some(first) => assert_eq!((sent.id, sent.duplicate), (*first, true), "seed {seed}"),
                None => {
                    assert!(!sent.duplicate, "seed {seed}");
                    taking.extend(dedup.map(|key| (key, sent.id)));
                    pending.push((payload, order));
                }
            }
        }
        if rng.u8(0..5) > 0 {
            tx.commit().await.unwrap();
            stored.extend(pending);
            taken = taking;
        } else {
            tx.rollback().await.unwrap();
        }
        if rng.u8(0..3) == 0 {
            let calls = (0..rng.usize(1..8)).map(|_| {
                serial += 1;
                (serial * 10 + rng.u64(0..4) / 3, Some(rng.u8(0..80)).filter(|key| *key < 40))
            });
            stored.extend(publish_at_once(queue, calls.collect(), &mut taken, &tenants).await);
        }
    }

    for payload in (0..40).step_by(10).filter(|_| tenants.0.is_some()) {
        let by = By::new("model", "the end");
        sender.admin().resume_tenant(&tenants.filter(payload), &by).await.unwrap();
    }
    for group in GROUPS.into_iter().chain([MATCHING, LATE]) {
        let (mut held, mut expected) = (HashSet::new(), Vec::new());
        for (payload, key) in &stored {
            let status = match failures(*payload) > MAX_RETRIES {
                _ if held.contains(key) => PENDING,
                true => DEAD,
                false => DONE,
            };
            if status == DEAD && key.is_some() && group != "b" {
                held.insert(*key);
            }
            expected.push(u64::from(status));
        }
        let statuses = format!(
            "SELECT status FROM mq_message m JOIN mq_group g ON g.id = group_id WHERE name = '{group}' ORDER BY m.id"
        );
        wait_for((seed, expected.clone()), async || (seed, db.numbers(&statuses).await)).await;

        let done = stored.iter().zip(expected).filter(|(_, status)| *status == u64::from(DONE));
        let mut wanted: Vec<(u64, Option<u8>)> = done.map(|(message, _)| *message).collect();
        let keys: HashMap<u64, Option<u8>> = stored.iter().copied().collect();
        let effects =
            db.numbers(format!("SELECT n FROM effects WHERE grp = '{group}' ORDER BY seq")).await;
        let mut effects: Vec<_> =
            effects.into_iter().map(|payload| (payload, keys[&payload])).collect();
        // Only the order within a key matters, and this sort keeps it.
        for list in [&mut wanted, &mut effects] {
            list.sort_by_key(|(payload, key)| (*key, if key.is_none() { *payload } else { 0 }));
        }
        assert_eq!(effects, wanted, "seed {seed}, group {group}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn random_histories_match_the_model() {
    for seed in 1..=4 {
        run(seed, Tenants::default()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn random_histories_with_tenants_match_the_model() {
    for seed in 5..=sized(6, 30) {
        run(seed, Tenants(Some(Arc::new([1; 4].map(Semaphore::new))))).await;
    }
}

/// Each run logs its group, its key, and how many edits of that key it can see.
async fn start_reader(db: &Db, group: &str, log: Log<(String, String, i64)>) -> Queue {
    let (queue, pool) =
        (db.queue_with(|config| config.shutdown_grace = ms(3)).await, db.pool.clone());
    let handler = |message: Message<u64>| async move {
        let key = message.dedup_key.unwrap();
        let edits = sqlx::query_scalar("SELECT COUNT(*) FROM effects WHERE grp = ?").bind(&key);
        let edits = edits.fetch_one(&pool).await?;
        log.push((message.group, key, edits))
    };
    queue.subscribe(&JOBS).group(group).concurrency(3).handle(handler).await.unwrap();
    queue
}

/// The model: a run that starts after a send's commit sees that send's edit.
async fn edit(seed: u64) {
    let (db, mut rng) = (Db::new().await, fastrand::Rng::with_seed(seed));
    let (sender, (seen, log)) = (db.queue().await, Log::pair());
    sender.declare(&JOBS, GROUPS).await.unwrap();
    let mut instances = Vec::new();
    for group in ["a", "a", "b"] {
        instances.push((group, start_reader(&db, group, log.clone()).await));
    }
    let (mut open, mut edits) = (Vec::<(String, Tx)>::new(), HashMap::<String, i64>::new());
    for step in 0..260 {
        if rng.u8(0..40) == 0 {
            let (group, queue) = &mut instances[rng.usize(0..3)];
            queue.shutdown().await;
            *queue = start_reader(&db, group, log.clone()).await;
        }
        // Transactions end in any order.
        if open.len() > 3 || (step >= 250 && !open.is_empty()) {
            let (key, tx) = open.swap_remove(rng.usize(..open.len()));
            if rng.u8(0..5) > 0 {
                tx.commit().await.unwrap();
                *edits.entry(key).or_default() += 1;
            }
        } else if step < 250 {
            // Keys come and go, so that many have a last edit.
            let (number, mut by_sql) = (step / 16 * 2 + rng.u32(0..2), rng.bool());
            let (key, message) = (number.to_string(), Outgoing::new(&0));
            let message = match number % 4 {
                0 => message.debounce(&key, ms(rng.u64(0..30))),
                1 => message.debounce(&key, ms(20)).max_wait(ms(40)).ordering_key(&key),
                _ => {
                    // A sender in Rust would wait for the other.
                    by_sql |= open.iter().any(|(other, _)| *other == key);
                    message.dedup_key(&key).dedup_until(Until::Started).delay(ms(rng.u64(0..30)))
                }
            };
            let mut tx = sender.begin().await.unwrap();
            let insert = sqlx::query("INSERT INTO effects (grp, n) VALUES (?, 0)").bind(&key);
            insert.execute(&mut *tx).await.unwrap();
            if by_sql {
                let Statement { sql, params, .. } = sender.statement(&JOBS, message).unwrap();
                let insert = sqlx::query(sqlx::AssertSqlSafe(sql));
                let insert = params.into_iter().fold(insert, |insert, param| insert.bind(param));
                insert.execute(&mut *tx).await.unwrap();
            } else {
                sender.send_all(&mut tx, &JOBS, [message]).await.unwrap();
            }
            open.push((key, tx));
            sleep(ms(rng.u64(0..6))).await;
        }
    }
    db.wait_count("state < 20", 0).await;
    for group in GROUPS {
        let mut latest = HashMap::<String, i64>::new();
        for (_, key, count) in seen.all().into_iter().filter(|(of, ..)| of == group) {
            let latest = latest.entry(key).or_default();
            *latest = count.max(*latest);
        }
        assert_eq!(latest, edits, "seed {seed}, group {group}");
    }
    assert!(db.count("status = 4").await > 0, "seed {seed} saved no run");
}

#[tokio::test(flavor = "multi_thread")]
async fn no_debounced_or_unique_send_loses_its_edit() {
    for seed in 1..=2 {
        edit(seed).await;
    }
}
