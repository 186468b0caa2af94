//! `amqps://`. The orders example stands in, since the trusted roots come from a process's environment.

use std::path::Path;
use std::process::Command;

use crate::example::{message, order};
use crate::support::private::PrivateBroker;
use crate::support::service::{Service, url_of};
use crate::support::*;

/// Writes a self-signed certificate for loopback, and its key. Returns the certificate's path.
fn certify(dir: &Path, certificate: &str, key: &str) -> String {
    let request = "req -x509 -config /dev/null -newkey rsa:2048 -nodes -days 1 -subj /CN=broker \
        -addext subjectAltName=IP:127.0.0.1";
    let mut openssl = Command::new("openssl");
    openssl.args(request.split_whitespace()).args(["-out", certificate, "-keyout", key]);
    let output = openssl.current_dir(dir).output().expect("this test needs openssl");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    dir.join(certificate).display().to_string()
}

#[tokio::test]
async fn messages_flow_only_if_the_brokers_certificate_is_trusted() {
    let mut broker = PrivateBroker::unstarted();
    let trusted = certify(&broker.dir, "cert.pem", "key.pem");
    let stranger = certify(&broker.dir, "other.pem", "other-key.pem");
    broker.start().await;
    let url = std::fs::read_to_string(broker.dir.join("tls-url")).unwrap();
    let (orders, points) = (Db::empty().await, Db::empty().await);
    let start = async |roots: &str| {
        let environment = [
            ("DATABASE_URL", &*url_of(&orders)),
            ("POINTS_DATABASE_URL", &url_of(&points)),
            ("AMQP_URL", url.trim()),
            ("SSL_CERT_FILE", roots),
        ];
        Service::start("", &environment).await
    };

    let service = start(&trusted).await;
    message(&service, order(&service, "1").await, "CONSUME_SUCCESS").await;
    orders.wait_count("status <> 2", 0).await;
    drop(service);

    let service = start(&stranger).await;
    let waiting = order(&service, "1").await;
    wait_for(true, async || {
        let view = message(&service, waiting, "WAIT_SEND").await;
        view["failReason"]
            .as_str()
            .is_some_and(|reason| reason.contains("invalid peer certificate"))
    })
    .await;
}
