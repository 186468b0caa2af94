//! Every group gets every message, at its own pace. Run it with `scripts/demo groups`.

use reliable_mq::{Queue, Topic};

const ORDER_CREATED: Topic<u64> = Topic::new("order.created");

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = sqlx::MySqlPool::connect(&std::env::var("DATABASE_URL")?).await?;
    reliable_mq::migrate(&pool).await?;
    let queue = Queue::new(pool).await?;
    queue.declare(&ORDER_CREATED, ["email", "points"]).await?;

    let mut tx = queue.begin().await?;
    queue.send_batch(&mut tx, &ORDER_CREATED, &[41, 42]).await?;
    tx.commit().await?;

    // The second group starts only when the first has finished, and still misses nothing.
    let (handled, mut handlings) = tokio::sync::mpsc::unbounded_channel();
    for group in ["email", "points"] {
        let handled = handled.clone();
        queue
            .subscribe(&ORDER_CREATED)
            .group(group)
            .handle(|message| async move {
                println!("{}: order {} (message {})", message.group, message.payload, message.id);
                Ok(handled.send(())?)
            })
            .await?;
        handlings.recv().await;
        handlings.recv().await;
    }
    queue.shutdown().await;
    Ok(())
}
