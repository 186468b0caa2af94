//! A loopback proxy in front of the real server, which watches statements and injects faults.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use sqlx::MySqlPool;
use sqlx::mysql::{MySqlPoolOptions, MySqlSslMode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{Db, Gate};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// Answers with this error in the server's place.
    Error(u16),
    /// Hangs up before the server gets the statement.
    Drop,
    /// Hangs up once the server has run the statement.
    LoseReply,
    /// Has the server run the statements, and then raise this error.
    ErrorAfter(u16),
    /// Never answers, and keeps the socket open.
    Swallow,
    /// Keeps the statement back until [`Proxy::release`].
    Hold,
    /// Has the server run this first, in the same session.
    Before(&'static str),
}

/// Which `SET autocommit` the proxy takes note of. Whenever the server's setting is not the one that
/// it has noted, it injects a `SET` before the next statement, as ProxySQL does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sees {
    StartOfPacket,
    Nothing,
}

type Rule = Box<dyn FnMut(&str) -> Option<Fault> + Send>;

#[derive(Default)]
struct State {
    rule: Option<Rule>,
    statements: Vec<String>,
    errors: Vec<u16>,
    refusing: bool,
    shows_values: bool,
    sees: Option<Sees>,
    cut: Gate,
    released: Gate,
    /// Connections from an earlier term lead to a former primary.
    term: u32,
}

#[derive(Clone)]
pub(crate) struct Proxy {
    pub(crate) pool: MySqlPool,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub(crate) async fn to(db: &Db) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let options = db.options().host("127.0.0.1").port(port).ssl_mode(MySqlSslMode::Disabled);
        let pool = MySqlPoolOptions::new().max_connections(24).connect_lazy_with(options);
        let state = Arc::<Mutex<State>>::default();
        let proxy = Self { pool, state: state.clone() };
        let server = (db.options().get_host().to_owned(), db.options().get_port());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                if !state.lock().refusing {
                    let cut = state.lock().cut.clone();
                    let relay = relay(client, server.clone(), state.clone());
                    tokio::spawn(cut.run_until_cancelled_owned(relay));
                }
            }
        });
        proxy
    }

    pub(crate) fn rule(&self, rule: impl FnMut(&str) -> Option<Fault> + Send + 'static) {
        self.state.lock().rule = Some(Box::new(rule));
    }

    pub(crate) fn track_autocommit(&self, sees: Sees) {
        self.state.lock().sees = Some(sees);
    }

    /// Appends the bound values to each prepared statement, as raw text, so that a rule sees them.
    pub(crate) fn show_values(&self) {
        self.state.lock().shows_values = true;
    }

    /// Injects `fault` into the next statement that holds `text`. The gate opens when it has.
    pub(crate) fn once(&self, text: &'static str, fault: Fault) -> Gate {
        let gate = Gate::new();
        let hit = gate.clone();
        self.rule(move |sql| {
            (sql.contains(text) && !hit.is_cancelled()).then(|| (hit.cancel(), fault).1)
        });
        gate
    }

    /// Injects `fault` once into each kind of statement, whatever its values.
    pub(crate) fn fail_each_kind_once(&self, fault: Fault) -> Arc<Mutex<HashSet<String>>> {
        let kinds = Arc::<Mutex<HashSet<String>>>::default();
        let seen = kinds.clone();
        self.rule(move |sql| {
            let words = sql.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            let mut words: Vec<&str> =
                words.filter(|word| !word.contains(char::is_numeric)).collect();
            words.retain(|word| !["", "X", "IN", "OR", "AND", "BETWEEN"].contains(word));
            words.sort_unstable();
            words.dedup();
            seen.lock().insert(words.join(" ")).then_some(fault)
        });
        kinds
    }

    pub(crate) fn release(&self) {
        self.state.lock().released.cancel();
    }

    /// Cuts every connection, and takes no new one until `up`.
    pub(crate) fn down(&self) {
        let mut state = self.state.lock();
        state.refusing = true;
        std::mem::take(&mut state.cut).cancel();
    }

    pub(crate) fn up(&self) {
        let mut state = self.state.lock();
        (state.refusing, state.rule) = (false, None);
    }

    /// Makes the open connections read-only for good. New ones can write.
    pub(crate) fn fail_over(&self) {
        self.state.lock().term += 1;
    }

    pub(crate) fn take_statements(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().statements)
    }

    /// The numbers of the errors that the real server gave, without those of [`Self::cut_short`].
    pub(crate) fn errors(&self) -> Vec<u16> {
        let all = self.state.lock().errors.clone();
        // By this refusal, vtgate tells the queue that a transaction is open.
        let is_answer = |number| number == 1192 && super::keyspaces::vtgate().is_some();
        all.into_iter().filter(|it| !TIME_LIMIT_ERRORS.contains(it) && !is_answer(*it)).collect()
    }

    /// How many scans passed the time limit that they set themselves. A busy machine is cause enough.
    pub(crate) fn cut_short(&self) -> usize {
        self.state.lock().errors.iter().filter(|it| TIME_LIMIT_ERRORS.contains(it)).count()
    }
}

/// A statement that passed its time limit, on MySQL and on MariaDB.
pub(crate) const TIME_LIMIT_ERRORS: [u16; 2] = [3024, 1969];

async fn packet(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut packet = vec![0; 4];
    from.read_exact(&mut packet).await?;
    packet.resize(4 + u32::from_le_bytes([packet[0], packet[1], packet[2], 0]) as usize, 0);
    from.read_exact(&mut packet[4..]).await?;
    Ok(packet)
}

fn frame(sequence: u8, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes()[..3], &[sequence], body].concat()
}

/// Runs one statement that returns no rows.
async fn inject(upstream: &mut TcpStream, sql: &str) -> io::Result<()> {
    upstream.write_all(&frame(0, format!("\x03{sql}").as_bytes())).await?;
    packet(upstream).await.map(drop)
}

async fn relay(
    mut client: TcpStream,
    server: (String, u16),
    state: Arc<Mutex<State>>,
) -> io::Result<()> {
    let mut upstream = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    upstream.set_nodelay(true)?;
    let term = state.lock().term;
    let (mut prepared, mut preparing) = (std::collections::HashMap::new(), None);
    let (mut buffer, mut peek, mut awaiting) = (vec![0; 1 << 16], [0], false);
    let mut autocommit = 1;
    loop {
        tokio::select! {
            read = upstream.read(&mut buffer) => {
                let reply = &buffer[..read?];
                if reply.is_empty() {
                    return Ok(());
                }
                if std::mem::take(&mut awaiting) && reply.len() >= 9 {
                    if let Some(sql) = preparing.take() {
                        prepared.insert(reply[5..9].to_vec(), sql);
                    }
                    note_errors(reply, &state);
                }
                client.write_all(reply).await?;
                continue;
            }
            peeked = client.peek(&mut peek) => drop(peeked?),
        }
        let request = packet(&mut client).await?;
        let text = || String::from_utf8_lossy(&request[5..]).into_owned();
        awaiting = true;
        let sql = match request[3..] {
            [0, 0x03, ..] => Some(text()),
            [0, 0x17, ..] => prepared.get(&request[5..9]).map(|sql: &String| {
                if state.lock().shows_values { format!("{sql} {}", text()) } else { sql.clone() }
            }),
            [0, 0x16, ..] => preparing.replace(text()).and(None),
            _ => None,
        };
        if let Some(sql) = sql {
            let writes =
                ["INSERT", "UPDATE", "DELETE", "READ WRITE"].iter().any(|word| sql.contains(word));
            let demoted = (writes && term != state.lock().term).then_some(Fault::Error(1290));
            let fault = demoted.or_else(|| state.lock().rule.as_mut().and_then(|rule| rule(&sql)));
            let sees = state.lock().sees;
            if let Some(sees) = sees {
                // It changes nothing where the two agree already.
                inject(&mut upstream, &format!("SET autocommit = {autocommit}")).await?;
                let leading =
                    sql.strip_prefix("SET autocommit = ").filter(|_| sees != Sees::Nothing);
                autocommit = leading.map_or(autocommit, |value| value.starts_with('1').into());
            }
            state.lock().statements.push(sql);
            match fault {
                None => {}
                Some(Fault::Before(sql)) => inject(&mut upstream, sql).await?,
                Some(Fault::Hold) => {
                    let released = state.lock().released.clone();
                    released.cancelled().await
                }
                Some(Fault::Drop) => return Ok(()),
                Some(Fault::Swallow) => std::future::pending().await,
                Some(Fault::LoseReply) => {
                    upstream.write_all(&request).await?;
                    // The server hangs up on this only after it has run all of the statement.
                    upstream.write_all(&frame(0, &[0x01])).await?;
                    return upstream.read_to_end(&mut buffer).await.map(drop);
                }
                Some(Fault::ErrorAfter(number)) => {
                    let raise = format!("; SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = {number}");
                    upstream
                        .write_all(&frame(0, &[&request[4..], raise.as_bytes()].concat()))
                        .await?;
                    continue;
                }
                Some(Fault::Error(number)) => {
                    let error = [&[0xff][..], &number.to_le_bytes(), b"#HY000injected"].concat();
                    client.write_all(&frame(1, &error)).await?;
                    continue;
                }
            }
        }
        upstream.write_all(&request).await?;
    }
}

/// An error is the last packet of a reply, and begins with 0xff, its number and `#`.
fn note_errors(reply: &[u8], state: &Mutex<State>) {
    let mut rest = reply;
    while let [a, b, c, _, body @ ..] = rest {
        if let [0xff, low, high, b'#', ..] = body {
            state.lock().errors.push(u16::from_le_bytes([*low, *high]));
        }
        rest = body.get(u32::from_le_bytes([*a, *b, *c, 0]) as usize..).unwrap_or_default();
    }
}
