//! Three instances share one topic, and one leaves midway. Run it with `scripts/demo instances`.
//!
//! Each `Queue` is an instance. In production each would be in a process of its own.

use std::time::Duration;

use reliable_mq::{Queue, Topic};

const RESIZE: Topic<u32> = Topic::new("image.resize");

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = sqlx::MySqlPool::connect(&std::env::var("DATABASE_URL")?).await?;
    reliable_mq::migrate(&pool).await?;

    let (resized, mut results) = tokio::sync::mpsc::unbounded_channel();
    let mut instances = Vec::new();
    for name in ["a", "b", "c"] {
        let (queue, resized) = (Queue::new(pool.clone()).await?, resized.clone());
        queue
            .subscribe(&RESIZE)
            .concurrency(2)
            .handle(move |message| async move {
                tokio::time::sleep(Duration::from_millis(200)).await;
                Ok(resized.send((name, message.payload))?)
            })
            .await?;
        instances.push(queue);
    }

    // A sender needs no subscription, and a plain sqlx transaction will do.
    let images: Vec<u32> = (1..=24).collect();
    let sender = Queue::new(pool.clone()).await?;
    let mut tx = pool.begin().await?;
    sender.send_batch(&mut tx, &RESIZE, &images).await?;
    tx.commit().await?;

    for count in 1..=images.len() {
        if let Some((name, image)) = results.recv().await {
            println!("instance {name} resized image {image}");
        }
        if count == 9 {
            println!("instance a shuts down: it finishes what it has begun, and takes no more");
            instances[0].shutdown().await;
        }
    }
    for queue in instances {
        queue.shutdown().await;
    }
    Ok(())
}
