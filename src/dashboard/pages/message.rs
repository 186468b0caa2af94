//! One message.

use askama::Template;
use axum::extract::Path;
use axum::http::header;
use axum::response::IntoResponse;
use axum::{Extension, Json};

use super::{Answer, Visitor, render};
use crate::admin::{Filter, GroupState, MessageInfo, Status};
use crate::dashboard::App;
use crate::dashboard::action::Action;
use crate::dashboard::api::{self, IdPath};
use crate::dashboard::payload::{self, Formatted};
use crate::dashboard::show::*;
use crate::dashboard::visit::Visit;

#[derive(Template)]
#[template(path = "message.html")]
struct MessagePage {
    v: Visit,
    message: MessageInfo,
    payload: Formatted,
}

impl MessagePage {
    /// The link and label of each button for one group.
    fn buttons(&self, state: &GroupState) -> Vec<(String, &'static str)> {
        let filter = Filter { group: state.group.clone(), ..self.message.id.into() };
        let offered =
            Action::offered(state.status, state.retry_count > 0, state.callback_given_up).iter();
        let offered = offered.filter(|_| !self.v.read_only && !state.group_removed);
        offered.map(|action| (self.v.change(action, &filter), action.label())).collect()
    }

    fn topic(&self) -> Filter {
        Filter::new().topic(&self.message.topic)
    }
}

pub(super) async fn page(app: App, Extension(v): Visitor, id: Path<IdPath>) -> Answer {
    let Json(message) = api::message(app, id).await?;
    render(MessagePage { v, payload: payload::format(&message.payload), message })
}

/// The stored bytes, as a file that no browser would display.
pub(super) async fn download(app: App, id: Path<IdPath>) -> Answer {
    let Json(message) = api::message(app, id).await?;
    let file = format!("attachment; filename=\"message-{}.bin\"", message.id);
    Ok(([(header::CONTENT_DISPOSITION, file)], message.payload).into_response())
}
