//! A schedule, a rate limit, priorities, expiry and a cancelled timer. Run it with
//! `scripts/demo scheduling`.

use std::time::{Duration, Instant};

use reliable_mq::{Priority, Queue, Topic};

const TEXT: Topic<String> = Topic::new("text.send");

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = sqlx::MySqlPool::connect(&std::env::var("DATABASE_URL")?).await?;
    reliable_mq::migrate(&pool).await?;
    let (queue, second) = (Queue::new(pool).await?, Duration::from_secs(1));

    let mut tx = queue.begin().await?;
    queue.send(&mut tx, &TEXT, &"our newsletter".into()).priority(Priority::Low).await?;
    queue
        .send_batch(&mut tx, &TEXT, &["order 1 shipped", "order 2 shipped"].map(String::from))
        .await?;
    queue.send(&mut tx, &TEXT, &"the driver is outside".into()).expires_in(second / 2).await?;
    queue.send(&mut tx, &TEXT, &"your login code".into()).priority(Priority::High).await?;
    queue
        .send(&mut tx, &TEXT, &"please pay".into())
        .delay(second * 1800)
        .dedup_key("unpaid:3")
        .await?;
    tx.commit().await?;

    let mut tx = queue.begin().await?;
    println!(
        "order 3 is paid, so its reminder is cancelled: {:?}",
        queue.cancel(&mut tx, &TEXT, "unpaid:3").await?
    );
    tx.commit().await?;

    println!("two texts a second, by priority; the driver's expires before its turn");
    let (began, (texted, mut texts)) = (Instant::now(), tokio::sync::mpsc::unbounded_channel());
    queue
        .subscribe(&TEXT)
        .rate_limit(2, second)
        .global_concurrency(1)
        .handle(move |message| async move {
            println!("{:>5} ms: {}", began.elapsed().as_millis(), message.payload);
            Ok(texted.send(message.payload)?)
        })
        .await?;
    while texts.recv().await.is_some_and(|text| text != "our newsletter") {}

    queue
        .schedule("digest", &TEXT, &"a digest, each second".into())
        .cron("* * * * * *", "Europe/Berlin")
        .await?;
    for _ in 0..2 {
        texts.recv().await;
    }
    queue.unschedule("digest").await?;
    queue.shutdown().await;
    Ok(())
}
