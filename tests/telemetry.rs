//! Metrics and traces through real exporters. A program of its own, since both are global.

#[allow(dead_code, unused_imports, reason = "this program needs only some of it")]
#[path = "queue/support/mod.rs"]
mod support;

use metrics_exporter_prometheus::PrometheusBuilder;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider};
use support::*;
use tracing::Instrument;
use tracing_subscriber::prelude::*;

#[tokio::test]
async fn prometheus_gets_counters_gauges_and_histograms() {
    let prometheus = PrometheusBuilder::new().install_recorder().unwrap();
    let (db, topic) = (Db::new().await, Topic::new("measured"));
    let queue = db.queue_with(|config| config.callback_attempts = 1).await;
    let handler = |message: Message<u64>| async move {
        if message.payload == 0 { Err("no".into()) } else { Ok(()) }
    };
    queue.declare(&OTHER, ["absent"]).await.unwrap();
    let subscription = queue.subscribe(&topic).on_dead_letter(|_| async { Err("no pager".into()) });
    subscription.max_retries(2).handle(handler).await.unwrap();
    db.run(
        "INSERT INTO mq_schedule (name, topic, payload, rule, zone, catch_up, next_at)
        VALUES ('abandoned', 'other', '0', '@daily', 'UTC', 1, '2100-01-01')",
    )
    .await;
    tokio::spawn(queue.admin().export_metrics(ms(100)));

    let mut tx = queue.begin().await.unwrap();
    queue.send(&mut tx, &topic, &9).await.unwrap();
    tx.rollback().await.unwrap();
    let mut tx = queue.begin().await.unwrap();
    let ordered = [0, 1, 2].map(|n| Outgoing::new(&n).ordering_key("k"));
    queue.send_all(&mut tx, &topic, ordered).await.unwrap();
    queue.send_batch(&mut tx, &topic, &[3, 4, 5, 6]).await.unwrap();
    tx.commit().await.unwrap();

    let group = r#"{topic="measured",group="default"}"#;
    let expected = [
        r#"sent_total{topic="measured"} 7"#.to_owned(),
        format!("done_total{group} 4"),
        format!("failed_total{group} 3"),
        format!("dead_total{group} 1"),
        format!("lag_seconds_count{group} 7"),
        format!("handler_seconds_count{group} 7"),
        format!("blocked{group} 2"),
        format!("dead_letters{group} 1"),
        format!("given_up_callbacks{group} 1"),
        "unattended_groups 1".to_owned(),
        "unattended_schedules 1".to_owned(),
        "up 1".to_owned(),
    ];
    wait_for(Vec::<&String>::new(), async || {
        let text = prometheus.render();
        expected.iter().filter(|line| !text.contains(&format!("reliable_mq_{line}\n"))).collect()
    })
    .await;
}

#[tokio::test]
async fn a_handlers_span_continues_the_senders_trace() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    tracing_subscriber::registry().with(layer).init();

    let db = Db::new().await;
    let (consumer, sender) = (db.queue().await, db.queue().await);
    let handler = |_| async { Ok(()) }.instrument(tracing::info_span!("inside"));
    consumer.declare(&JOBS, ["single", "batch"]).await.unwrap();
    consumer.subscribe(&JOBS).group("single").handle(handler).await.unwrap();
    consumer
        .subscribe(&JOBS)
        .group("batch")
        .handle_batch(2, HOUR, |_| async { Ok(()) })
        .await
        .unwrap();
    send_range(&sender, 0..2).instrument(tracing::info_span!("checkout")).await;
    db.wait_status(DONE, 4).await;
    consumer.shutdown().await;

    let spans = exporter.get_finished_spans().unwrap();
    let named = |name: &'static str| spans.iter().filter(move |span| span.name == name);
    let checkout = &named("checkout").next().unwrap().span_context;
    let children = named("message").filter(|span| span.parent_span_id == checkout.span_id());
    assert_eq!(children.count(), 2);
    assert_eq!(
        named("inside").filter(|span| span.span_context.trace_id() == checkout.trace_id()).count(),
        2
    );
    let links = &named("batch").next().unwrap().links;
    assert!(
        links.len() == 2
            && links.iter().all(|link| link.span_context.span_id() == checkout.span_id())
    );
}
