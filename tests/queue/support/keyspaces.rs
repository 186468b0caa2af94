//! Running the tests through vtgate, as `scripts/test-vitess` does.
//!
//! A keyspace takes seconds to start, so each test borrows one. Its queues and pools go through vtgate,
//! while `Db::run` and `Db::texts` plant and inspect rows on the MySQL behind it.

use std::collections::VecDeque;
use std::sync::LazyLock;

use futures_util::future::join_all;
use parking_lot::Mutex;
use reliable_mq::Queue;
use sqlx::mysql::MySqlConnectOptions;

static FREE: LazyLock<Mutex<VecDeque<String>>> = LazyLock::new(|| {
    let names = std::env::var("VITESS_KEYSPACES").unwrap();
    Mutex::new(names.split_whitespace().map(String::from).collect())
});

pub(super) fn vtgate() -> Option<MySqlConnectOptions> {
    let options: MySqlConnectOptions = std::env::var("VTGATE_URL").ok()?.parse().unwrap();
    Some(options.pipes_as_concat(false))
}

/// The one that has been free the longest, so that its last test's tasks have ended.
pub(super) async fn borrow() -> String {
    let free = async {
        loop {
            let free = FREE.lock().pop_front();
            match free {
                Some(name) => return name,
                None => super::sleep(super::ms(20)).await,
            }
        }
    };
    super::in_time(free).await
}

/// Once `queues` have stopped or their test has ended, so that none takes the next test's messages.
pub(super) fn give_back(name: String, queues: Vec<Queue>) {
    struct Loan(String);

    impl Drop for Loan {
        fn drop(&mut self) {
            FREE.lock().push_back(std::mem::take(&mut self.0));
        }
    }

    let loan = Loan(name);
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(async move {
            join_all(queues.iter().map(Queue::shutdown)).await;
            drop(loan);
        });
    }
}
