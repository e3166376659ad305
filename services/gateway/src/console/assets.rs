//! The console's files, which are compiled in as they were written.

use http::StatusCode;

use super::{respond, with_status};
use crate::body::Response;

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../console/", $name)))),*] };
}

pub(super) const FILES: &[(&str, &str)] = files![
    "index.html",
    "style.css",
    "icon.svg",
    "api.js",
    "app.js",
    "charts.js",
    "dialogs.js",
    "dom.js",
    "fields.js",
    "format.js",
    "menu.js",
    "output.js",
    "page.js",
    "routes.js",
    "schema.js",
    "sign-in.js",
    "transcript.js",
    "widgets.js",
    "views/cleanup.js",
    "views/commands.js",
    "views/deletion.js",
    "views/environment.js",
    "views/environment-form.js",
    "views/environments.js",
    "views/events.js",
    "views/files.js",
    "views/keys.js",
    "views/lease.js",
    "views/leases.js",
    "views/overview.js",
    "views/ports.js",
    "views/secrets.js",
    "views/usage.js"
];

/// Any path but an asset's is a view's, which the scripts draw.
pub(super) fn get(path: &str) -> Response {
    let name = path.strip_prefix("assets/").unwrap_or("index.html");
    let Some((name, text)) = FILES.iter().find(|(it, _)| *it == name) else {
        return with_status(StatusCode::NOT_FOUND, Response::default());
    };
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    respond(content_type, *text)
}
