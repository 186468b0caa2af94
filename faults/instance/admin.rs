//! An operator who resends and closes messages under load.

use std::sync::Arc;
use std::time::Duration;

use reliable_mq::admin::{By, Filter, Status};

use super::App;
use crate::history::Event;
use crate::traffic::{Group, Kind};

pub(super) async fn run(app: Arc<App>) {
    loop {
        for kind in
            Kind::ALL.into_iter().filter(|kind| !matches!(kind, Kind::Tick | Kind::Versioned))
        {
            for &group in kind.groups() {
                let _ = tend(&app, kind, group).await;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn tend(app: &App, kind: Kind, group: Group) -> anyhow::Result<()> {
    let (admin, by) = (app.queue.admin(), By::new("faults", "under load"));
    let filter = Filter::new().topic(kind.handled_from().name()).group(group.name());
    if !app.draining.is_cancelled() {
        let status = if app.one_in(2) { Status::Dead } else { Status::Pending };
        for entry in admin.list(&filter.clone().status(status), None, 2).await?.entries {
            let uid = entry.preview.parse()?;
            app.recorder.record(Event::Closing { group, uid });
            let closed = admin.close(Filter::from(entry.id).group(group.name()), &by).await;
            if closed.is_err_and(|error| !matches!(error, reliable_mq::Error::CommitUnknown(_))) {
                app.recorder.record(Event::NotClosed { group, uid });
            }
        }
    }
    // A dead letter holds its ordering key, so those must all go. Others may stay for the checker.
    if kind.is_ordered() || (!app.draining.is_cancelled() && app.one_in(3)) {
        let messages = admin.resend(filter, &by).await?.changed;
        app.recorder.record(Event::Resent { messages });
    }
    Ok(())
}
