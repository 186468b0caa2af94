//! The dashboard on a real server: its guards and API over HTTP, and its pages in Chromium.

mod api;
mod browser;
mod flows;
mod guards;
mod pages;
mod site;
#[allow(dead_code, unused_imports, reason = "this program needs only some of it")]
#[path = "../queue/support/mod.rs"]
mod support;
