//! What the library logs. One subscriber serves all tests, so each looks for names of its own.

use std::sync::LazyLock;

use super::Log;

static LINES: LazyLock<Log<String>> = LazyLock::new(|| {
    let (lines, log) = Log::pair();
    tracing_subscriber::fmt().with_ansi(false).with_writer(move || Lines(log.clone())).init();
    lines
});

struct Lines(Log<String>);

impl std::io::Write for Lines {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.0.push(String::from_utf8_lossy(line).into()).unwrap();
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The lines that hold `name`, from now on.
pub(crate) fn logged(name: &'static str) -> impl Fn() -> Vec<String> {
    LazyLock::force(&LINES);
    move || LINES.all().into_iter().filter(|line| line.contains(name)).collect()
}
