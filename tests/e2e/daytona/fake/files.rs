//! The file routes. They carry no modes, and the bulk ones answer 200 for work that was not done.

use std::fs;
use std::io::Write;

use axum::extract::{FromRequest, Multipart, Request};
use axum::response::IntoResponse;
use serde_json::json;

use super::http::{Answer, Call, Refusal, Reply, ok, refuse};
use super::machine::Machine;
use super::world::Shared;

const BOUNDARY: &str = "DAYTONA-FILE-BOUNDARY";

pub(super) async fn route(
    world: &Shared,
    machine: &Machine,
    call: &Call,
    path: &[&str],
    request: Request,
) -> Answer {
    let named = call.parameter("path").unwrap_or_default();
    let read = |path: &str| match machine.outside(path).map(fs::read) {
        Some(Ok(bytes)) => Ok(bytes),
        Some(Err(_)) => refuse(404, "FILE_NOT_FOUND"),
        _ => refuse(403, "FILE_ACCESS_DENIED"),
    };
    let (mut body, kind) = match (call.method.as_str(), path) {
        ("POST", ["bulk-upload"]) => {
            let is_ignored = world.lock().uploads_are_ignored;
            return upload(machine, request, is_ignored).await;
        }
        ("POST", ["folder"]) => {
            let made = machine.outside(named).is_some_and(|dir| fs::create_dir_all(dir).is_ok());
            return Ok(Reply::Empty(if made { 201 } else { 400 }));
        }
        ("DELETE", []) => {
            let removed = machine.outside(named).is_some_and(|it| fs::remove_dir_all(it).is_ok());
            return Ok(Reply::Empty(if removed { 204 } else { 404 }));
        }
        ("GET", ["download"]) => match read(named) {
            Ok(bytes) => (bytes, "application/octet-stream".into()),
            Err(Refusal(status, _)) => return Ok(Reply::Empty(status)),
        },
        ("POST", ["bulk-download"]) => {
            let paths =
                call.body["paths"].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
            let mut body: Vec<_> = paths.flat_map(|path| part(path, read(path))).collect();
            write!(body, "--{BOUNDARY}--\r\n").unwrap();
            (body, format!("multipart/form-data; boundary={BOUNDARY}"))
        }
        _ => return Err(call.no_route()),
    };
    body.truncate(world.lock().downloads_end_after.unwrap_or(usize::MAX));
    Ok(Reply::Raw(([("content-type", kind)], body).into_response()))
}

fn part(path: &str, content: Result<Vec<u8>, Refusal>) -> Vec<u8> {
    let (name, kind, bytes) = match content {
        Ok(bytes) => ("file", "application/octet-stream", bytes),
        Err(Refusal(status, code)) => {
            let error = json!({"statusCode": status, "code": code, "message": format!("cannot read {path}")});
            ("error", "application/json", error.to_string().into())
        }
    };
    let encoded: String = path.bytes().map(|byte| format!("%{byte:02X}")).collect();
    let head = format!(
        "--{BOUNDARY}\r\nContent-Disposition: form-data; name=\"{name}\"; filename=\"{path}\"; \
         filename*=utf-8''{encoded}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n\r\n",
        bytes.len()
    );
    [head.as_bytes(), &bytes, b"\r\n"].concat()
}

/// A file's part counts only after that of its path, and any other part is passed over.
async fn upload(machine: &Machine, request: Request, is_ignored: bool) -> Answer {
    let failed = |why: &str| Ok(Reply::Json(400, json!({"errors": [why], "files": []})));
    let mut parts = Multipart::from_request(request, &()).await.unwrap();
    let (mut named, mut files) = (None, Vec::new());
    while let Ok(Some(part)) = parts.next_field().await {
        let name = part.name().unwrap_or_default().to_owned();
        let Ok(bytes) = part.bytes().await else { return failed("unexpected EOF") };
        match name.strip_prefix("files[").and_then(|rest| rest.split_once("].")) {
            _ if is_ignored => {}
            Some((_, "path")) => named = Some(String::from_utf8_lossy(&bytes).trim().to_owned()),
            Some((_, "file")) => {
                let Some(path) = named.take() else { return failed("missing .path metadata") };
                let Some(file) = machine.outside(&path) else { return failed("permission denied") };
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                fs::write(file, &bytes).unwrap();
                files.push(json!({"path": path, "bytes": bytes.len()}));
            }
            _ => {}
        }
    }
    ok(json!({"files": files}))
}
