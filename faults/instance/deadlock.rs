//! The careless caller: one who meets a real deadlock, ignores the error, and goes on.

use std::time::Duration;

use sqlx::MySqlConnection;

use super::App;

/// Leaves the transaction of `conn` rolled back by the server, without sqlx knowing.
pub(super) async fn swallow(app: &App, conn: &mut MySqlConnection) {
    // The rival is left with a gap lock, so a wait here is not the queue's doing.
    let _ = provoke(app, conn).await;
}

async fn provoke(app: &App, conn: &mut MySqlConnection) -> sqlx::Result<()> {
    let (ours, theirs) = (app.number(), app.number());
    let mut rival = app.pool.begin().await?;
    // InnoDB picks the transaction that has written less.
    for _ in 0..8 {
        take(&mut rival, app.number()).await?;
    }
    take(&mut rival, theirs).await?;
    take(conn, ours).await?;
    let close_the_cycle = async {
        tokio::time::sleep(Duration::from_millis(5)).await;
        take(conn, theirs).await
    };
    let _ = tokio::join!(take(&mut rival, ours), close_the_cycle);
    rival.rollback().await
}

async fn take(conn: &mut MySqlConnection, number: u64) -> sqlx::Result<()> {
    sqlx::query("INSERT INTO bait VALUES (?)").bind(number).execute(conn).await.map(drop)
}
