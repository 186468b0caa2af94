//! Ways to reach the server, and accounts that may do little.

use sqlx::MySqlPool;
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};

use crate::private::Server;
use crate::support::*;
use crate::traffic::{create_effects, traffic};

/// Makes an account that has the database's name, and may do anything in it.
async fn account(db: &Db, host: &str, requirement: &str) -> MySqlConnectOptions {
    let (name, password) = (&db.name, uuid::Uuid::new_v4().to_string());
    db.run(format!("CREATE USER {name}@'{host}' IDENTIFIED BY '{password}' {requirement}")).await;
    db.run(format!("GRANT ALL ON {name}.* TO {name}@'{host}'")).await;
    db.options().username(name).password(&password)
}

fn verified(server: &Server, options: MySqlConnectOptions) -> MySqlConnectOptions {
    options.ssl_mode(MySqlSslMode::VerifyIdentity).ssl_ca(server.file("ca.pem"))
}

async fn assert_denied(options: MySqlConnectOptions) {
    let error = migrate(&MySqlPool::connect_lazy_with(options)).await.unwrap_err();
    assert!(error.to_string().contains("Access denied"), "{error}");
}

#[tokio::test]
async fn tls_with_a_client_certificate() {
    let server = Server::take().await;
    let db = server.empty_db().await;
    let plain = account(&db, "127.0.0.1", "REQUIRE X509").await;
    let encrypted = verified(&server, plain.clone());
    assert_denied(plain).await;
    assert_denied(encrypted.clone()).await;
    let certified =
        encrypted.ssl_client_cert(server.file("cert.pem")).ssl_client_key(server.file("cert.key"));
    traffic(&db, &MySqlPool::connect_lazy_with(certified)).await;
}

#[tokio::test]
async fn a_unix_socket() {
    let server = Server::take().await;
    let db = server.empty_db().await;
    // The server looks up no names, so `localhost` is the socket alone.
    let by_tcp = account(&db, "localhost", "").await;
    // MySQL varies its error for an unknown account.
    let refused = MySqlPool::connect_with(by_tcp.clone()).await;
    assert!(matches!(refused, Err(sqlx::Error::Database(_))), "{refused:?}");
    // Without TLS sqlx asks for an RSA key, which MySQL takes on a socket for a wrong password.
    let tls =
        if server.is_mariadb().await { MySqlSslMode::Disabled } else { MySqlSslMode::Required };
    let by_socket = by_tcp.socket(server.file("socket")).ssl_mode(tls);
    traffic(&db, &MySqlPool::connect_lazy_with(by_socket)).await;
}

/// A restart empties MySQL's cache of logins, so the password has to travel by TLS or under RSA.
#[tokio::test]
async fn a_password_after_a_restart_with_and_without_tls() {
    let mut server = Server::take().await;
    let mut running = Vec::new();
    for tls in [false, true] {
        let db = server.empty_db().await;
        let pool = MySqlPool::connect_lazy_with(match tls {
            true => verified(&server, account(&db, "127.0.0.1", "REQUIRE SSL").await),
            false => account(&db, "127.0.0.1", "").await,
        });
        if !server.is_mariadb().await {
            let plugin = format!("SELECT plugin FROM mysql.user WHERE user = '{}'", db.name);
            assert_eq!(server.run(plugin).await, ["caching_sha2_password"]);
        }
        migrate(&pool).await.unwrap();
        let queue = db.queue_on(pool.clone(), |_| ()).await;
        let seen = record(queue.subscribe(&JOBS)).await;
        send(&queue, 0).await;
        db.wait_status(DONE, 1).await;
        running.push((db, pool, queue, seen));
    }

    server.restart().await;
    for (db, pool, queue, seen) in running {
        // Sent by another account, so that the first to log in is a connection of the queue's own.
        db.plant(1, "topic, payload", "'jobs', 1").await;
        db.wait_status(DONE, 2).await;
        assert_eq!(seen.all(), [0, 1]);
        in_time(queue.shutdown()).await;
        traffic(&db, &pool).await;
    }
}

#[tokio::test]
async fn the_least_privileges() {
    let server = Server::take().await;
    let db = server.empty_db().await;
    let pool = MySqlPool::connect_lazy_with(account(&db, "127.0.0.1", "").await);
    let (name, account) = (&db.name, format!("{}@'127.0.0.1'", db.name));
    let only = async |privileges: &str| {
        db.run(format!("REVOKE ALL PRIVILEGES, GRANT OPTION FROM {account}")).await;
        db.run(format!("GRANT {privileges} ON {name}.* TO {account}")).await;
    };
    only("SELECT, INSERT").await;
    let error = migrate(&pool).await.unwrap_err();
    assert!(error.to_string().contains("CREATE command denied"), "{error}");
    only("SELECT, INSERT, CREATE").await;
    migrate(&pool).await.unwrap();
    only("SELECT").await;
    migrate(&pool).await.unwrap();

    create_effects(&db).await;
    db.run(format!("REVOKE SELECT ON {name}.* FROM {account}")).await;
    for table in server.run(format!("SHOW TABLES FROM {name}")).await {
        db.run(format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {account}")).await;
    }
    traffic(&db, &pool).await;
}
