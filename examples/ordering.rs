//! A retry holds up its own key and no other. Run it with `scripts/demo ordering`.

use std::time::Duration;

use reliable_mq::{Fixed, Queue, Topic};

const ACCOUNT_EVENT: Topic<String> = Topic::new("account.event");

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = sqlx::MySqlPool::connect(&std::env::var("DATABASE_URL")?).await?;
    reliable_mq::migrate(&pool).await?;
    let queue = Queue::new(pool).await?;

    let (applied, mut results) = tokio::sync::mpsc::unbounded_channel();
    queue
        .subscribe(&ACCOUNT_EVENT)
        .concurrency(8)
        .retry(Fixed::new(Duration::from_millis(500)))
        .handle(|message| async move {
            let (account, event) = (message.ordering_key.unwrap_or_default(), message.payload);
            if account == "account-7" && event == "deposit" && message.retry_count == 0 {
                println!("{account}: {event} fails, and its later events wait");
                return Err("the ledger is busy".into());
            }
            println!("{account}: {event}");
            Ok(applied.send(())?)
        })
        .await?;

    let mut tx = queue.begin().await?;
    for event in ["open", "deposit", "withdraw"] {
        for account in ["account-7", "account-8"] {
            queue.send(&mut tx, &ACCOUNT_EVENT, &event.into()).ordering_key(account).await?;
        }
    }
    tx.commit().await?;

    for _ in 0..6 {
        results.recv().await;
    }
    queue.shutdown().await;
    Ok(())
}
