//! Many messages for each call, with an outcome for each. Run it with `scripts/demo batches`.

use std::time::Duration;

use reliable_mq::{Failure, Queue, Topic};

const PAGE_VIEWED: Topic<u32> = Topic::new("page.viewed");

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = sqlx::MySqlPool::connect(&std::env::var("DATABASE_URL")?).await?;
    reliable_mq::migrate(&pool).await?;
    let queue = Queue::new(pool).await?;

    let (counted, mut counts) = tokio::sync::mpsc::unbounded_channel();
    queue
        .subscribe(&PAGE_VIEWED)
        .handle_batch_each(100, Duration::from_millis(300), |messages| async move {
            println!("one call for {} messages", messages.len());
            let _ = counted.send(messages.len());
            let outcome = |page| match page {
                0 => Err(Failure::permanent("there is no page 0")),
                _ => Ok(()),
            };
            messages.iter().map(|message| outcome(message.payload)).collect()
        })
        .await?;

    let pages: Vec<u32> = (0..250).collect();
    let mut tx = queue.begin().await?;
    queue.send_batch(&mut tx, &PAGE_VIEWED, &pages).await?;
    tx.commit().await?;

    let mut left = pages.len();
    while left > 0 {
        left = left.saturating_sub(counts.recv().await.unwrap_or(left));
    }
    queue.shutdown().await;
    Ok(())
}
