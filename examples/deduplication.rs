//! A key is sent once, however often it is offered. Run it with `scripts/demo deduplication`.

use reliable_mq::{Outgoing, Queue, Topic};

const PAYMENT_RECEIVED: Topic<u64> = Topic::new("payment.received");

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = sqlx::MySqlPool::connect(&std::env::var("DATABASE_URL")?).await?;
    reliable_mq::migrate(&pool).await?;
    let queue = Queue::new(pool).await?;

    for attempt in ["the webhook arrives", "the provider repeats it"] {
        let mut tx = queue.begin().await?;
        let sent = queue.send(&mut tx, &PAYMENT_RECEIVED, &42).dedup_key("PAID:42").await?;
        tx.commit().await?;
        println!("{attempt}: {sent:?}");
    }

    let orders = [42, 43];
    let messages = orders.map(|order| Outgoing::new(&order).dedup_key(format!("PAID:{order}")));
    let mut tx = queue.begin().await?;
    let results = queue.send_all(&mut tx, &PAYMENT_RECEIVED, messages).await?;
    tx.commit().await?;
    for (order, sent) in orders.iter().zip(results) {
        println!("the nightly statement lists order {order}: {sent:?}");
    }
    queue.shutdown().await;
    Ok(())
}
