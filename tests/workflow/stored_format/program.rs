//! The program that left the fixture, and that finishes it.

use std::future::pending;

use super::*;

pub(super) const CHILD: Workflow<u64, u64> = Workflow::new("child");
pub(super) const PARTS: Topic<u64> = Topic::new("parts");
pub(super) const TASKS: Topic<String> = Topic::new("tasks");
pub(super) const UNCONSUMED: Topic<String> = Topic::new("unconsumed");
pub(super) const AUDITED: Topic<String> = Topic::new("audited.only");
pub(super) const TICKS: Topic<()> = Topic::new("ticks");

#[derive(Clone)]
pub(super) struct Program {
    /// Until then, handlers hang, fail or postpone as their key or payload says.
    pub(super) mended: bool,
    /// The work that has succeeded.
    pub(super) log: Log<String>,
}

impl Program {
    pub(super) async fn deploy(self, db: &Db) -> Queue {
        let queue = db.queue_with(|config| {
            (config.retry, config.retention) = (Fixed::new(WAIT).into(), WAIT * 3);
            (config.stuck_timeout, config.callback_attempts) = (worker::STUCK_TIMEOUT, 1);
        });
        let queue = queue.await;
        let [runs, parts, tasks, audit] = std::array::from_fn(|_| self.clone());
        queue.workflow(&FLOW).concurrency(16).handle(|run| runs.run(run)).await.unwrap();
        let child = |run: Run<u64>| async move { run.sleep("nap", WAIT).await.map(|()| run.input) };
        queue.workflow(&CHILD).handle(child).await.unwrap();
        let part = |it: Message<u64>| {
            let state = ["done", "dead", "running"][it.payload as usize];
            parts.work(state, format!("part {state}"))
        };
        queue.subscribe(&PARTS).concurrency(3).handle(part).await.unwrap();
        let task = |it: Message<String>| async move {
            let name = format!("{} {}", it.tenant.as_deref().unwrap_or("nobody"), it.payload);
            tasks.work(&it.payload, name).await
        };
        let subscription = queue.subscribe(&TASKS).concurrency(8).tenant_concurrency(1);
        let subscription = subscription.tenant_rate_limit(100, HOUR).rate_limit(1000, HOUR);
        let subscription = subscription.on_dead_letter(|_| async { Err("no pager".into()) });
        subscription.handle(task).await.unwrap();
        let audit = |it: Message<String>| audit.work("done", format!("audit {}", it.payload));
        queue.subscribe_matching("audited.*").group("audit").handle(audit).await.unwrap();
        queue.schedule("rarely", &TICKS, &()).tenant("acme").every(WAIT).await.unwrap();
        queue
    }

    async fn work(self, state: &str, name: String) -> Result<(), Failure> {
        match state {
            _ if self.mended => self.log.push(name),
            "running" | "compensating" => pending().await,
            "retrying" => Err("try again".into()),
            "dead" | "cannot compensate" => Err(Failure::permanent("hopeless")),
            "postponed" => Err(Failure::postpone(WAIT).whole_tenant()),
            _ => self.log.push(name),
        }
    }

    async fn run(self, run: Run<u64>) -> Result<u64, Failure> {
        let (key, id, mended) = (run.key.clone(), run.id, self.mended);
        let work = |step: &str| {
            let (program, key, name) = (self.clone(), key.clone(), format!("{key}: {step}"));
            move || async move { program.work(&key, name).await }
        };
        // Its result tells which program ran this step.
        let price = move || async move { Ok(if mended { 200 } else { 100 }) };
        let mut total: u64 = run.step("price", price).await?;
        run.transaction(
            "reserve",
            move |mut tx| async move { Ok(write_effect(&mut tx, id).await?) },
        )
        .await?;
        run.compensate("release", work("release"));
        run.progress(&"reserved")?;
        match &*key {
            "failed" | "compensating" | "cannot compensate" => return Err("sold out".into()),
            "stuck" if !mended => total += run.step("price", price).await?,
            "waiting" | "signalled" | "cancelled" => {
                total += run.wait_for(&GO, WAIT).await?.unwrap_or(0)
            }
            "sleeping" => {
                run.sleep("nap", WAIT).await?;
                total += run.wait_for(&GO, WAIT).await?.unwrap_or(0);
            }
            "fan-out" => total += u64::from(run.fan_out("parts", &PARTS, 0..3).await?.done),
            "parent" => total += run.child("child", &CHILD, &5).await?,
            _ => {}
        }
        run.step("ship", work("ship")).await?;
        Ok(total)
    }
}
