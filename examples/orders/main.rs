//! An order service and a points service, each with a database of its own, joined by RabbitMQ.
//! Run it with `scripts/demo orders`. docs/orders.md lists its settings and routes.

mod http;
mod messages;
mod orders;
mod points;
mod settings;
mod wiring;

use anyhow::{Context, Result, ensure};
use axum::Router;
use futures_util::FutureExt;
use reliable_mq::Queue;
use reliable_mq::dashboard::Dashboard;
use sqlx::MySqlPool;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use self::settings::Settings;

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    run(std::env::args().skip(1).collect()).await
}

pub(crate) async fn run(arguments: Vec<String>) -> Result<()> {
    let settings = Settings::read(&arguments)?;
    let listener = TcpListener::bind(settings.address).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", settings.address))?;
    let (guard, broker) = (http::Guard::new(settings.token), settings.broker.as_deref());
    let (mut app, mut queues) = (Router::new(), Vec::new());

    if let Some(url) = &settings.orders_database {
        let (pool, queue) = open(url).await.context("cannot open the orders database")?;
        // Both modes would grant each order's points, each in its own ledger.
        let other = if broker.is_some() { wiring::POINTS_GROUP } else { "rabbitmq" };
        let stats = queue.admin().stats().await?;
        let mixed = stats.iter().any(|stats| {
            stats.topic == wiring::ORDER_CREATED.name() && stats.group.as_deref() == Some(other)
        });
        ensure!(
            !mixed,
            "the orders database has group {other}, of the other mode: use another database"
        );
        let forwarder = match broker {
            Some(broker) => Some(wiring::send_orders(&queue, broker).await?),
            None => None,
        };
        let messages = messages::Messages { admin: queue.admin(), pool: pool.clone(), forwarder };
        app = app.merge(orders::start(&pool, &queue, messages.clone()).await?);
        app = app.merge(messages.routes(&guard));
        app = app.nest("/dashboard", Dashboard::new(queue.admin(), guard.access()).router());
        if broker.is_none() {
            app = app.merge(points::start(&pool, &queue, &guard, true).await?);
        }
        queues.push(queue);
    }
    if let (Some(url), Some(broker)) = (&settings.points_database, broker) {
        let (pool, queue) = open(url).await.context("cannot open the points database")?;
        app = app.merge(points::start(&pool, &queue, &guard, false).await?);
        app = app.nest("/points-dashboard", Dashboard::new(queue.admin(), guard.access()).router());
        wiring::receive_orders(&queue, broker).await?;
        queues.push(queue);
    }

    let mut terminate = signal(SignalKind::terminate())?;
    println!("listening on http://{}", listener.local_addr()?);
    let stop = async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    }
    .shared();
    // At the signal the queues stop claiming, while open requests finish and may still send.
    for queue in &queues {
        queue.shutdown_on(stop.clone());
    }
    axum::serve(listener, guard.protect(app)).with_graceful_shutdown(stop).await?;
    for queue in queues {
        queue.shutdown().await;
    }
    Ok(())
}

async fn open(url: &str) -> Result<(MySqlPool, Queue)> {
    let pool = MySqlPool::connect(url).await?;
    reliable_mq::migrate(&pool).await?;
    Ok((pool.clone(), Queue::new(pool).await?))
}
