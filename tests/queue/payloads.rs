//! What is accepted arrives as it was sent, and what could not is refused.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::support::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Price(f64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Pair(u8, f32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Line {
    weight: f32,
}

/// A float in each place that serde has for one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Optional(Option<f64>),
    List(Vec<f32>),
    Tuple((u128, f64)),
    Newtype(Price),
    TupleStruct(Pair),
    TupleVariant(i128, f64),
    Map(BTreeMap<u8, f64>),
    Struct(Line),
    StructVariant {
        total: Vec<f64>,
    },
    Flattened {
        #[serde(flatten)]
        line: Line,
    },
}

const SHAPES: Topic<Shape> = Topic::new("shapes");
const VALUES: Topic<Value> = Topic::new("values");

fn shapes(double: f64, single: f32) -> Vec<Shape> {
    vec![
        Shape::Optional(Some(double)),
        Shape::List(vec![1.0, single]),
        Shape::Tuple((u128::MAX, double)),
        Shape::Newtype(Price(double)),
        Shape::TupleStruct(Pair(1, single)),
        Shape::TupleVariant(i128::MIN, double),
        Shape::Map([(1, double)].into()),
        Shape::Struct(Line { weight: single }),
        Shape::StructVariant { total: vec![double] },
        Shape::Flattened { line: Line { weight: single } },
    ]
}

fn nested(levels: usize) -> Value {
    let wrap = |inner, level| if level % 2 == 0 { json!([inner]) } else { json!({ "a": inner }) };
    (0..levels).fold(json!(1), wrap)
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
    let text = result.unwrap_err().to_string();
    assert!(text.contains(cause), "{text}");
}

#[tokio::test]
async fn a_float_that_json_cannot_hold_is_refused_wherever_it_is() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let mut tx = queue.begin().await.unwrap();
    for (number, cause) in [(f64::NAN, "NaN"), (f64::INFINITY, "inf"), (-f64::INFINITY, "-inf")] {
        refused(queue.send(&mut tx, &Topic::new("bare"), &number).await, cause);
        for shape in shapes(number, number as f32) {
            refused(queue.send(&mut tx, &SHAPES, &shape).await, cause);
            #[cfg(feature = "cron")]
            refused(queue.schedule("s", &SHAPES, &shape).every(HOUR).await, cause);
            #[cfg(feature = "testing")]
            refused(testing::dead_letter(&SHAPES, &shape, "why"), cause);
            let batch = [Shape::Optional(None), shape];
            refused(queue.send_batch(&mut tx, &SHAPES, &batch).await, "index 1");
        }
    }
    let total = Shape::StructVariant { total: vec![f64::NAN] };
    refused(queue.send(&mut tx, &SHAPES, &total).await, "NaN in the field `total`");

    let finite = [shapes(f64::MAX, f32::MAX), shapes(-5e-324, 0.1)].concat();
    queue.send_batch(&mut tx, &SHAPES, &finite).await.unwrap();
    tx.commit().await.unwrap();
    let plain: Vec<_> = finite.iter().map(|shape| serde_json::to_string(shape).unwrap()).collect();
    assert_eq!(db.texts("SELECT payload FROM mq_message ORDER BY id", 0).await, plain);
    let (seen, log) = Log::pair();
    let handler = |message: Message<Shape>| async move { log.push(message.payload) };
    queue.subscribe(&SHAPES).handle(handler).await.unwrap();
    assert_eq!(seen.take(finite.len()).await, finite);
}

#[tokio::test]
async fn a_payload_may_nest_exactly_as_deep_as_a_handler_can_decode() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (deepest, too_deep) = (json!([nested(126), nested(126)]), nested(128));
    assert!(serde_json::from_str::<Value>(&too_deep.to_string()).is_err());

    let mut tx = queue.begin().await.unwrap();
    refused(queue.send(&mut tx, &VALUES, &too_deep).await, "more than 127");
    queue.send(&mut tx, &VALUES, &deepest).await.unwrap();
    tx.commit().await.unwrap();
    let (seen, log) = Log::pair();
    let handler = |message: Message<Value>| async move { log.push(message.payload) };
    queue.subscribe(&VALUES).handle(handler).await.unwrap();
    assert_eq!(seen.take(1).await, [deepest]);
}

#[tokio::test]
async fn headers_from_other_languages_reach_every_reader_as_text() {
    let db = Db::new().await;
    let cases = [
        (r#"{"tenant": 42, "by": "a\"b"}"#, json!({ "tenant": "42", "by": "a\"b" })),
        (r#"{"a": true, "b": 1.10, "c": null}"#, json!({ "a": "true", "b": "1.10" })),
        (r#"{"id": 123456789012345678901234}"#, json!({ "id": "123456789012345678901234" })),
        (r#"{"tags": ["a", {"b": 1}]}"#, json!({ "tags": r#"["a", {"b": 1}]"# })),
        ("[]", json!({})),
        (" [ ] ", json!({})),
        ("null", json!({})),
        ("", json!({})),
    ];
    for (stored, _) in &cases {
        let insert = "INSERT INTO mq_message (topic, payload, headers) VALUES ('jobs', '0', ?)";
        sqlx::query(insert).bind(stored).execute(&db.pool).await.unwrap();
    }
    let expected: Vec<(u64, Headers)> =
        (1..).zip(cases.map(|(_, read)| serde_json::from_value(read).unwrap())).collect();

    let queue = db.queue().await;
    let ((handled, handle), (called, call)) = (Log::pair(), Log::pair());
    let on_dead = |dead: DeadLetter| async move { call.push((dead.id, dead.headers)) };
    let handler = |message: Message<u64>| async move {
        handle.push((message.id, message.headers))?;
        Err(Failure::permanent("for the callback"))
    };
    queue.subscribe(&JOBS).max_retries(0).on_dead_letter(on_dead).handle(handler).await.unwrap();
    called.reach(expected.len()).await;
    assert_eq!(handled.sorted(), expected);
    assert_eq!(called.sorted(), expected);
    for (id, headers) in &expected {
        assert_eq!(queue.admin().message(*id).await.unwrap().unwrap().headers, *headers);
    }
    #[cfg(feature = "testing")]
    {
        let sent = testing::sent(&queue, &JOBS).await.unwrap();
        assert!(sent.into_iter().map(|sent| (sent.id, sent.headers)).eq(expected));
    }
}
