//! Messages that wait, by duration and by instant. Run it with `scripts/demo delays`.

use std::time::{Duration, Instant, SystemTime};

use reliable_mq::{Queue, Topic};

const REMINDER: Topic<String> = Topic::new("reminder");

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = sqlx::MySqlPool::connect(&std::env::var("DATABASE_URL")?).await?;
    reliable_mq::migrate(&pool).await?;
    let queue = Queue::new(pool).await?;

    let (began, second) = (Instant::now(), Duration::from_secs(1));
    let (arrived, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
    queue
        .subscribe(&REMINDER)
        .handle(move |message| async move {
            println!("{:>5} ms: {}", began.elapsed().as_millis(), message.payload);
            Ok(arrived.send(())?)
        })
        .await?;

    let mut tx = queue.begin().await?;
    let in_two_seconds = SystemTime::now() + 2 * second;
    queue.send(&mut tx, &REMINDER, &"at an instant".into()).at(in_two_seconds).await?;
    queue.send(&mut tx, &REMINDER, &"after a second".into()).delay(second).await?;
    queue.send(&mut tx, &REMINDER, &"at once".into()).await?;
    tx.commit().await?;

    for _ in 0..3 {
        arrivals.recv().await;
    }
    queue.shutdown().await;
    Ok(())
}
