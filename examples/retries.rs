//! Retries, a permanent failure and dead letters. Run it with `scripts/demo retries`.

use std::time::Duration;

use reliable_mq::{Failure, Queue, Topic};

const CHARGE: Topic<String> = Topic::new("card.charge");

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = sqlx::MySqlPool::connect(&std::env::var("DATABASE_URL")?).await?;
    reliable_mq::migrate(&pool).await?;
    let queue = Queue::new(pool).await?;

    let (ended, mut endings) = tokio::sync::mpsc::unbounded_channel();
    let died = ended.clone();
    queue
        .subscribe(&CHARGE)
        .retry([100, 300, 600].map(Duration::from_millis))
        .on_dead_letter(|dead| async move {
            let card = String::from_utf8_lossy(&dead.payload);
            println!("{card} is dead after {} retries: {}", dead.retry_count, dead.reason);
            Ok(died.send(())?)
        })
        .handle(|message| async move {
            println!("{:?}: try {}", message.payload, message.retry_count + 1);
            match message.payload.as_str() {
                "stolen" => Err(Failure::permanent("the card is blocked")),
                "flaky" if message.retry_count == 2 => {
                    println!("{:?} is charged", message.payload);
                    Ok(ended.send(())?)
                }
                _ => Err("the bank did not answer".into()),
            }
        })
        .await?;

    let cards = ["flaky", "stolen", "unreachable"].map(String::from);
    let mut tx = queue.begin().await?;
    queue.send_batch(&mut tx, &CHARGE, &cards).await?;
    tx.commit().await?;

    for _ in cards {
        endings.recv().await;
    }
    queue.shutdown().await;
    Ok(())
}
