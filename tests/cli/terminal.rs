//! What only happens on a terminal.

use std::fs::File;
use std::io::{Read, Write};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::support::*;

const WIDTH: u16 = 80;

/// Runs a command on a new terminal, on which `typed` is typed. Returns its exit code and the screen.
async fn on_terminal(f: &Fixture, arguments: &str, typed: &str) -> (Option<i32>, String) {
    let near = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    pty::grantpt(&near).and_then(|()| pty::unlockpt(&near)).unwrap();
    let (name, flags) =
        (pty::ptsname(&near, []).unwrap(), OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC);
    let far = rustix::fs::open(name, flags, Mode::empty()).unwrap();
    tcsetwinsize(&far, Winsize { ws_row: 24, ws_col: WIDTH, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();

    let mut command = f.command(arguments);
    command.env("NO_COLOR", "1").env("TERM", "xterm");
    let child = command
        .stdin(far.try_clone().unwrap())
        .stdout(far.try_clone().unwrap())
        .stderr(far)
        .spawn();
    drop(command);
    let mut near = File::from(near);
    near.write_all(typed.as_bytes()).unwrap();
    let screen = tokio::task::spawn_blocking(move || {
        let mut screen = Vec::new();
        // Linux ends it with an error, once the program has gone.
        let _ = near.read_to_end(&mut screen);
        String::from_utf8(screen).unwrap()
    });
    (finish(child.unwrap()).await.code, in_time(screen).await.unwrap())
}

#[tokio::test]
async fn a_bulk_change_asks_first_and_names_the_database() {
    let f = Fixture::new().await;
    f.handle(["no", "no"].map(message)).await;
    for answer in ["\n", "n\n", "yesterday\n", "\u{4}"] {
        let (code, screen) = on_terminal(&f, "close --all -r x", answer).await;
        has(&screen, &["close 2 messages", &f.db.name, "[y/N]"]);
        assert_eq!((code, f.statuses().await), (Some(4), vec![3, 3]));
    }
    let (code, screen) = on_terminal(&f, "close --all -r x", "y\n").await;
    has(&screen, &["Closed 2 messages"]);
    assert_eq!((code, f.statuses().await), (Some(0), vec![4, 4]));
}

#[tokio::test]
async fn output_fits_a_terminal_and_cannot_steer_it() {
    let f = Fixture::new().await;
    f.handle([message(format!("\u{1b}[2J{}", "long ".repeat(100)))]).await;
    for command in ["stats", "list", "errors", "doctor"] {
        let (_, screen) = on_terminal(&f, command, "").await;
        has(&screen, &["jobs"]);
        let fits = screen.lines().all(|line| line.chars().count() <= WIDTH.into());
        assert!(fits && !screen.contains('\u{1b}'), "{command}:\n{screen}");
    }
    let (_, screen) = on_terminal(&f, "show 1 --payload", "").await;
    assert!(screen.starts_with("\\u001b[2Jlong"), "{screen}");

    let (code, screen) = on_terminal(&f, "send jobs", "1\n\u{4}").await;
    assert_eq!(code, Some(0), "{screen}");
    assert_eq!(f.statuses().await, [3, 0]);
    assert!(screen.contains("Ctrl-D"), "{screen}");
    // Like a named pipe, it has no size, and yet nobody types it.
    let (_, screen) = on_terminal(&f, "send jobs /dev/null", "").await;
    assert!(screen.contains("Sent nothing") && !screen.contains("Ctrl-D"), "{screen}");
}
