//! A handler runs twice, and its write happens once. Run it with `scripts/demo exactly_once`.

use std::time::Duration;

use reliable_mq::{Fixed, Queue, Topic};

const ORDER_PAID: Topic<u64> = Topic::new("order.paid");
const POINTS_GRANTED: Topic<u64> = Topic::new("points.granted");

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = sqlx::MySqlPool::connect(&std::env::var("DATABASE_URL")?).await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS example_points (id SERIAL, order_id BIGINT NOT NULL)")
        .execute(&pool)
        .await?;
    reliable_mq::migrate(&pool).await?;
    let queue = Queue::new(pool.clone()).await?;

    let sender = queue.clone();
    queue
        .subscribe(&ORDER_PAID)
        .retry(Fixed::new(Duration::from_millis(100)))
        .handle(|message| async move {
            let mut tx = message.begin().await?;
            sqlx::query("INSERT INTO example_points (order_id) VALUES (?)")
                .bind(message.payload)
                .execute(&mut *tx)
                .await?;
            sender.send(&mut tx, &POINTS_GRANTED, &message.payload).await?;
            if message.retry_count == 0 {
                println!("first run: wrote the points, then failed before the commit");
                return Err("something broke".into());
            }
            println!("second run: committing the points, the next message and the settle together");
            Ok(tx.commit().await?)
        })
        .await?;

    let (granted, mut grants) = tokio::sync::mpsc::unbounded_channel();
    queue.subscribe(&POINTS_GRANTED).handle(|_| async move { Ok(granted.send(())?) }).await?;

    let mut tx = queue.begin().await?;
    queue.send(&mut tx, &ORDER_PAID, &42).await?;
    tx.commit().await?;

    grants.recv().await;
    let count = sqlx::query_scalar("SELECT COUNT(*) FROM example_points WHERE order_id = 42");
    let rows: i64 = count.fetch_one(&pool).await?;
    println!("rows of points for the order: {rows}");
    queue.shutdown().await;
    Ok(())
}
