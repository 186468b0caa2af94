//! A saga whose process is killed at each point in turn, and an instance that has lost its run.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::StreamExt;
use sqlx::MySqlPool;

use crate::*;

const VARIABLE: &str = "RELIABLE_MQ_TEST_SAGA";
const TEST: &str = "crashes::a_saga_survives_a_kill_at_every_boundary_and_inside_every_step";

/// The saga's world. It passes numbered points, and its process is killed at one of them.
#[derive(Clone)]
struct World {
    pool: MySqlPool,
    passed: Arc<AtomicUsize>,
    kill_at: Option<usize>,
}

impl World {
    fn point(&self) {
        if Some(self.passed.fetch_add(1, SeqCst)) == self.kill_at {
            let _ = rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            );
            std::process::abort();
        }
    }

    async fn effect(
        &self,
        conn: &mut sqlx::MySqlConnection,
        run: u64,
        name: &str,
    ) -> Result<(), Failure> {
        self.point();
        sqlx::query("INSERT INTO effects (grp, n) VALUES (?, ?)")
            .bind(name)
            .bind(run)
            .execute(conn)
            .await?;
        self.point();
        Ok(())
    }

    async fn call(self, run: u64, name: &str) -> Result<(), Failure> {
        self.effect(&mut *self.pool.acquire().await?, run, name).await
    }

    async fn write(self, mut tx: StepTx, run: u64, name: &str) -> Result<(), Failure> {
        self.effect(&mut tx, run, name).await?;
        tx.as_tx().after_commit(move || async move { self.point() });
        Ok(())
    }

    /// It fails at its last step if its input is 1.
    async fn saga(self, run: Run<u64>) -> Result<u64, Failure> {
        let (id, [a, b, c, d, e, f]) = (run.id, std::array::from_fn(|_| self.clone()));
        self.point();
        run.transaction("reserve", move |tx| a.write(tx, id, "reserve")).await?;
        run.compensate_transaction("release", move |tx| b.write(tx, id, "release"));
        self.point();
        run.step("charge", move || c.call(id, "charge")).await?;
        run.compensate("refund", move || d.call(id, "refund"));
        self.point();
        let paid = run.wait_for(&GO, DAY).await?.unwrap_or(0);
        self.point();
        run.transaction("book", move |tx| e.write(tx, id, "book")).await?;
        run.step("ship", move || async move {
            f.call(id, "ship").await?;
            if run.input == 1 { Err(Failure::permanent("no address")) } else { Ok(()) }
        })
        .await?;
        self.point();
        Ok(paid)
    }
}

/// Each kill has a workflow of its own, so that no process meets another's run.
fn workflow(input: u64, point: usize) -> Workflow<u64, u64> {
    Workflow::new(format!("saga-{input}-{point}").leak())
}

/// Returns how many points the saga passed, unless it is killed.
async fn run_saga(pool: MySqlPool, input: u64, kill_at: usize) -> usize {
    let queue =
        Queue::with_config(pool.clone(), config(|it| it.stuck_timeout = worker::STUCK_TIMEOUT))
            .await
            .unwrap();
    let (world, saga) =
        (World { pool, passed: Arc::default(), kill_at: Some(kill_at) }, workflow(input, kill_at));
    let passed = world.passed.clone();
    queue.workflow(&saga).handle(move |run| world.saga(run)).await.unwrap();
    // Delivered before the start, so that the saga passes its points in one go.
    let mut tx = queue.begin().await.unwrap();
    queue.signal(&mut tx, &saga, "k", &GO, &42).await.unwrap();
    tx.commit().await.unwrap();
    testing::run_until_idle(&queue, HOUR).await.unwrap();
    let _ = in_time(queue.run(&saga, "k", &input)).await;
    queue.shutdown().await;
    passed.load(SeqCst)
}

#[tokio::test]
async fn a_saga_survives_a_kill_at_every_boundary_and_inside_every_step() {
    if let Ok(json) = std::env::var(VARIABLE) {
        let (database, input, point): (String, u64, usize) = serde_json::from_str(&json).unwrap();
        run_saga(MySqlPool::connect_lazy_with(options_of(&database)), input, point).await;
        return;
    }
    let db = Db::new().await;
    let points = [
        run_saga(db.pool.clone(), 0, usize::MAX).await,
        run_saga(db.pool.clone(), 1, usize::MAX).await,
    ];
    assert_eq!(points, [15, 19]);
    // Up to its last step, the saga that fails is the same as the other.
    let kills = Vec::from_iter(
        (0..points[0]).map(|at| (0, at)).chain((points[0] - 2..points[1]).map(|at| (1, at))),
    );
    let kill = async |(input, point): (u64, usize)| {
        let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", TEST]).stdout(Stdio::null()).kill_on_drop(true);
        command.env(VARIABLE, serde_json::to_string(&(&db.name, input, point)).unwrap());
        assert_eq!(
            in_time(command.status()).await.unwrap().code(),
            None,
            "point {point} was not reached"
        );
    };
    futures_util::stream::iter(kills.clone()).for_each_concurrent(3, kill).await;

    let queue = db.queue_with(|it| it.stuck_timeout = worker::STUCK_TIMEOUT).await;
    for (input, point) in &kills {
        let world = World { pool: db.pool.clone(), passed: Arc::default(), kill_at: None };
        queue.workflow(&workflow(*input, *point)).handle(move |run| world.saga(run)).await.unwrap();
    }
    for (input, point) in kills {
        let saga = workflow(input, point);
        let outcome = in_time(queue.result(&saga, "k")).await.map_err(|error| error.to_string());
        let failed = Err("run failed: step \"ship\" failed: no address".into());
        assert_eq!(outcome, if input == 0 { Ok(42) } else { failed }, "point {point}");

        let id = queue.status(&saga, "k").await.unwrap().unwrap().id;
        let effects =
            db.texts(format!("SELECT grp FROM effects WHERE n = {id} ORDER BY seq"), 0).await;
        let mut expected = vec!["reserve", "charge", "book", "ship"];
        expected.extend(["refund", "release"].iter().filter(|_| input == 1));
        // Only a plain step repeats, and only if the kill came between its effect and its record.
        let repeated = match (input, point) {
            (0, 6 | 7) => Some(1),
            (_, 13) | (0, 14) => Some(3),
            (1, 15) => Some(4),
            _ => None,
        };
        repeated.into_iter().for_each(|at| expected.insert(at, expected[at]));
        assert_eq!(effects, expected, "killed at point {point} of saga {input}");
    }
}

#[tokio::test]
async fn an_instance_that_has_lost_its_run_records_nothing_and_starts_no_step() {
    let db = Db::new().await;
    let ((seen, log), thaw) = (Log::<String>::pair(), Gate::new());
    let register = async |queue: &Queue, name: u64, gate: Gate| {
        let log = log.clone();
        let function = move |run: Run<u64>| async move {
            let (log, gate) = (&log, &gate);
            let pause = || async { (log.push(format!("{name} in")), gate.cancelled().await).0 };
            let winner = match run.input {
                0 => run.step("a", || async { pause().await.map(|()| name) }).await?,
                _ => {
                    let work = |mut tx: StepTx| async move {
                        write_effect(&mut tx, name).await?;
                        pause().await.map(|()| name)
                    };
                    run.transaction("a", work).await?
                }
            };
            run.step("b", || async { log.push(format!("{name} after {winner}")).map(|()| winner) })
                .await
        };
        queue.workflow(&FLOW).concurrency(2).handle(function).await.unwrap();
    };
    // Its watchdog is too slow to notice, as that of a frozen process would be.
    let frozen = db.queue_with(|it| it.stuck_timeout = HOUR).await;
    register(&frozen, 1, thaw.clone()).await;
    tokio::join!(start(&frozen, "step", 0), start(&frozen, "transaction", 1));
    seen.reach(2).await;

    let (other, open) = (db.queue().await, Gate::new());
    open.cancel();
    register(&other, 2, open).await;
    db.run("UPDATE mq_message SET status = 0, state = 7, token = 1").await;
    assert_eq!((result(&other, "step").await, result(&other, "transaction").await), (2, 2));
    thaw.cancel();
    frozen.shutdown().await;
    assert_eq!(seen.sorted(), ["1 in", "1 in", "2 after 2", "2 after 2", "2 in", "2 in"]);
    assert_eq!(db.effects().await, [2]);
}
