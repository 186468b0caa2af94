//! Orders flow through a real MySQL. Run it with `scripts/demo`.

use reliable_mq::{Queue, Topic};
use serde::{Deserialize, Serialize};
use sqlx::MySqlPool;

#[derive(Serialize, Deserialize)]
struct Order {
    id: u64,
    cents: u64,
}

const ORDER_CREATED: Topic<Order> = Topic::new("order.created");

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL, or run scripts/demo")?;
    let pool = MySqlPool::connect(&url).await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS quickstart_orders (id SERIAL, cents BIGINT NOT NULL)")
        .execute(&pool)
        .await?;

    reliable_mq::migrate(&pool).await?;
    let queue = Queue::new(pool).await?;

    let (shipped, mut shipments) = tokio::sync::mpsc::unbounded_channel();
    queue
        .subscribe(&ORDER_CREATED)
        .handle(|message| async move {
            let Order { id, cents } = message.payload;
            println!("  handler: shipping order {id}, worth {cents} cents");
            Ok(shipped.send(id)?)
        })
        .await?;

    for (cents, paid) in [(1999, true), (450, true), (99_900, false), (12_000, true)] {
        // The order and its message are in one transaction: both exist, or neither does.
        let mut tx = queue.begin().await?;
        let insert = sqlx::query("INSERT INTO quickstart_orders (cents) VALUES (?)").bind(cents);
        let id = insert.execute(&mut *tx).await?.last_insert_id();
        queue.send(&mut tx, &ORDER_CREATED, &Order { id, cents }).await?;

        if paid {
            println!("order {id}: committing");
            tx.commit().await?;
            while shipments.recv().await.is_some_and(|shipped| shipped != id) {}
        } else {
            println!("order {id}: the card was declined, so it rolls back and nothing is sent");
            tx.rollback().await?;
        }
    }

    queue.shutdown().await;
    println!("three orders were committed, and three were shipped");
    Ok(())
}
