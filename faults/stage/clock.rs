//! The wall clock of another process, which libfaketime shifts by an offset that it reads from a file.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::Command;

#[derive(Clone, Debug)]
pub(crate) struct Clock {
    file: PathBuf,
    library: String,
}

impl Clock {
    /// It shows the true time at first.
    pub(crate) fn new(file: PathBuf) -> io::Result<Self> {
        let ask =
            Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).output();
        let answer = ask.map_err(|error| io::Error::other(format!("install faketime: {error}")))?;
        let clock = Self { file, library: String::from_utf8_lossy(&answer.stdout).trim().into() };
        clock.set(0).map(|()| clock)
    }

    /// The environment that gives a process this clock. Its monotonic clock stays true, as in a real step.
    pub(crate) fn environment(&self) -> [(&'static str, OsString); 6] {
        [
            ("LD_PRELOAD", self.library.clone().into()),
            ("FAKETIME_TIMESTAMP_FILE", self.file.clone().into()),
            ("FAKETIME_CACHE_DURATION", "1".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
            // With that fix on, timed waits end at once, and InnoDB's threads spin.
            ("FAKETIME_FORCE_MONOTONIC_FIX", "0".into()),
            ("NO_FAKE_STAT", "1".into()),
        ]
    }

    /// Sets the offset from the true time. The process sees it within two seconds.
    pub(crate) fn set(&self, seconds: i64) -> io::Result<()> {
        // Renamed into place, since the process may read it at any moment.
        let draft = self.file.with_extension("new");
        std::fs::write(&draft, format!("{seconds:+}\n"))?;
        std::fs::rename(draft, &self.file)
    }
}
