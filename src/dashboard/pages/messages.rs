//! The list of messages, and the search.

use askama::Template;
use axum::Extension;
use axum::extract::{Query, State};
use serde::Deserialize;

use super::{Answer, Visitor, render};
use crate::Error;
use crate::admin::{Entry, Filter, MessageInfo, Status};
use crate::dashboard::App;
use crate::dashboard::action::Action;
use crate::dashboard::headers::see_other;
use crate::dashboard::query::{self, Pairs, Selection};
use crate::dashboard::show::*;
use crate::dashboard::visit::Visit;

/// The fields of a filter that the page has a control for. Any other is shown as a chip.
const CONTROLS: [&str; 6] = ["status", "topic", "group", "ordering_key", "since", "until"];

#[derive(Template)]
#[template(path = "messages.html")]
struct List {
    v: Visit,
    filter: Filter,
    entries: Vec<Entry>,
    next: Option<String>,
    is_first: bool,
}

impl List {
    /// The link and label of each tab, and whether it is the one shown.
    fn tabs(&self) -> Vec<(String, String, bool)> {
        let tab = |status: Option<Status>| {
            let label = status.map_or("all", Status::as_str).capitalised();
            (
                self.v.list(Filter { status, ..self.filter.clone() }),
                label,
                status == self.filter.status,
            )
        };
        [None].into_iter().chain(Status::ALL.map(Some)).map(tab).collect()
    }

    fn chips(&self) -> Pairs {
        let mut fields = query::fields(&self.filter);
        fields.retain(|(name, _)| !CONTROLS.contains(&name.as_str()));
        fields
    }

    fn without(&self, field: &str) -> String {
        let mut fields = query::fields(&self.filter);
        fields.retain(|(name, _)| name != field);
        query::address(self.v.url("/messages"), &fields)
    }

    fn actions(&self) -> &'static [Action] {
        let names_group = self.filter.topic.is_some() && self.filter.group.is_some();
        match self.filter.status {
            _ if self.v.read_only || self.entries.is_empty() => &[],
            Some(status) if status != Status::Done || names_group => Action::offered(status, true),
            _ => &[],
        }
    }

    fn is_filtered(&self) -> bool {
        self.filter != Filter::new()
    }
}

pub(super) async fn list(State(app): App, Extension(v): Visitor, selection: Selection) -> Answer {
    let Selection { filter, after, limit } = selection;
    let page = app.admin.list(&filter, after, limit).await?;
    let next = v.next_page(&filter, page.next);
    render(List { v, filter, entries: page.entries, next, is_first: after.is_none() })
}

#[derive(Deserialize)]
pub(super) struct SearchQuery {
    #[serde(default)]
    q: String,
}

#[derive(Template)]
#[template(path = "search.html")]
struct Search {
    v: Visit,
    q: String,
    /// Each with what it matched by.
    found: Vec<(&'static str, MessageInfo)>,
    ordered: Vec<Entry>,
    /// Where the search by ordering key goes on.
    more: Option<String>,
}

/// Looks for an id, a deduplication key and an ordering key at once.
pub(super) async fn search(
    State(app): App,
    Extension(v): Visitor,
    Query(query): Query<SearchQuery>,
) -> Answer {
    let q = query.q.trim();
    if q.is_empty() {
        return Ok(see_other(&v.url("/messages")));
    }
    let mut found = Vec::new();
    if let Ok(id) = q.trim_start_matches('#').parse() {
        found.extend(app.admin.message(id).await?.map(|message| ("Id", message)));
    }
    // Spaces around a key are mostly a slip in pasting, but they can be part of it.
    for key in [q].into_iter().chain((q != query.q).then_some(&*query.q)) {
        let keyed = possible(app.admin.find_by_key(key).await)?.unwrap_or_default();
        found.extend(keyed.into_iter().map(|message| ("Deduplication key", message)));
    }
    let filter = Filter::new().ordering_key(q);
    let page = possible(app.admin.list(&filter, None, query::PAGE).await)?;
    let (ordered, next) = page.map(|page| (page.entries, page.next)).unwrap_or_default();
    match &found[..] {
        [(_, only)] if ordered.iter().all(|entry| entry.id == only.id) => {
            Ok(see_other(&v.message(only.id)))
        }
        _ => {
            let more = next.map(|next| v.link_with("/messages", &filter, "after", next));
            render(Search { v, q: q.into(), found, ordered, more })
        }
    }
}

/// Text that cannot be a key simply matches nothing.
fn possible<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::InvalidInput(_)) => Ok(None),
        result => result.map(Some),
    }
}
