//! `/files`: the content of files, streamed both ways.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use async_compression::Level;
use async_compression::tokio::bufread::{GzipDecoder, GzipEncoder};
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode, header as name};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use leasehold_client::v1::download_file_response::Part as Downloaded;
use leasehold_client::v1::upload_file_request::Part;
use leasehold_client::v1::*;
use leasehold_transport::SHARE_PREFIX;
use prost::Message;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncRead;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{ReaderStream, StreamReader};

use super::envd::{Sandbox, access_token};
use super::failure::{Failure, Kind, Result};
use super::json;
use super::{E2b, call, header};
use crate::body::Response;

const CHUNK_BYTES: usize = 256 << 10;
const MAX_FILES: usize = 10_000;

#[derive(Deserialize)]
struct Query {
    path: Option<String>,
    #[serde(default)]
    username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

/// The sandbox, and the file that the URL names.
struct Transfer {
    sandbox: Sandbox,
    path: Option<String>,
}

pub(super) async fn serve(e2b: &E2b, id: &str, head: Parts, body: Incoming) -> Result<Response> {
    let (query, is_upload): (Query, _) = (json::query(&head.uri)?, head.method == Method::POST);
    let transfer = match &query.signature {
        Some(signature) => {
            let sandbox =
                e2b.open(id, &query.signed_token(id, signature, is_upload)?, true).await?;
            Transfer { sandbox: Sandbox { user: query.username, ..sandbox }, path: query.path }
        }
        None => {
            let sandbox = e2b
                .open(id, access_token(&head.headers)?, true)
                .await?
                .for_user(query.username)
                .await?;
            Transfer { path: query.path.map(|it| sandbox.resolve(&it)), sandbox }
        }
    };
    if is_upload {
        return Ok(json::respond(StatusCode::OK, &transfer.upload(&head, body).await?.into()));
    }
    // Every HTTP client accepts gzip among others. Only an SDK that wants it names it alone.
    transfer.download(header(&head.headers, "accept-encoding") == Some("gzip")).await
}

impl Query {
    /// The core checks it, and lets it name no path but the very one that was signed.
    fn signed_token(&self, id: &str, signature: &str, write: bool) -> Result<String> {
        let path = self.path.clone().filter(|it| !it.is_empty());
        let path = path.ok_or_else(|| Failure::invalid("a signed URL needs a path"))?;
        if !path.starts_with('/') && (path.starts_with('~') || !self.username.is_empty()) {
            return Err(Failure::invalid("a signed URL with a user or a ~ needs an absolute path"));
        }
        let signature =
            signature.strip_prefix("v1_").and_then(|it| BASE64_STANDARD_NO_PAD.decode(it).ok());
        let signature = signature
            .ok_or_else(|| Failure::new(Kind::Unauthenticated, "the signature is malformed"))?;
        let (user, expire_time) = (self.username.clone(), self.signature_expiration);
        let file = SignedFile { path, user, write, expire_time, signature: signature.into() };
        Ok(format!("{SHARE_PREFIX}{id}.{}", BASE64_URL_SAFE_NO_PAD.encode(file.encode_to_vec())))
    }
}

fn no_path() -> Failure {
    Failure::invalid("the request names no path")
}

/// A file's name in a form. The SDKs write a quote or a control character as `%XX`, and leave a `%` as it is,
/// so such a name could be either.
fn unquote(name: &str) -> Result<String> {
    let code = |rest: &str| hex::decode(rest.get(..2)?).ok()?.pop();
    if name.split('%').skip(1).filter_map(code).any(|it| it == b'"' || it < b' ') {
        return Err(Failure::invalid(format!(
            "in a form, {name:?} could stand for a name with a quote or a control character; write it alone, with its path in the URL"
        )));
    }
    Ok(name.replace(r"\\", r"\"))
}

fn cut(error: impl std::fmt::Display) -> Failure {
    Failure::invalid(format!("the upload is cut or malformed: {error}"))
}

impl Transfer {
    async fn download(self, compress: bool) -> Result<Response> {
        let Sandbox { client, lease_id, user, .. } = self.sandbox;
        let request = DownloadFileRequest {
            lease_id,
            path: self.path.ok_or_else(no_path)?,
            user,
            ..Default::default()
        };
        let mut parts = call!(client, files.download_file(request))?;
        // So that a missing file is a status, and not a body that breaks off.
        parts.message().await?;
        let content = parts.map_err(io::Error::other).map_ok(|it| match it.part {
            Some(Downloaded::Content(bytes)) => bytes,
            _ => Bytes::new(),
        });
        let content = match compress {
            true => chunks(GzipEncoder::with_quality(StreamReader::new(content), Level::Fastest))
                .boxed(),
            false => content.boxed(),
        };
        let mut response =
            Response::new(StreamBody::new(content.map_ok(Frame::data).err_into()).boxed_unsync());
        let headers = response.headers_mut();
        headers.insert(name::CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
        headers
            .extend(compress.then_some((name::CONTENT_ENCODING, HeaderValue::from_static("gzip"))));
        Ok(response)
    }

    async fn upload(self, head: &Parts, body: Incoming) -> Result<Vec<Value>> {
        let body = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
        let body: Pin<Box<dyn AsyncRead + Send>> = match header(&head.headers, "content-encoding") {
            None | Some("identity") => Box::pin(body),
            Some("gzip") => {
                let mut decoder = GzipDecoder::new(body);
                decoder.multiple_members(true);
                Box::pin(decoder)
            }
            Some(_) => {
                return Err(Failure::invalid("an upload's Content-Encoding can only be gzip"));
            }
        };
        let Some(Ok(boundary)) = header(&head.headers, "content-type").map(multer::parse_boundary)
        else {
            return Ok(vec![
                self.write(self.path.clone().ok_or_else(no_path)?, chunks(body).map_err(cut))
                    .await?,
            ]);
        };
        let (mut form, mut written) = (Form::new(body, boundary), Vec::new());
        while let Some(field) = form.next_field().await? {
            if field.name() != Some("file") {
                continue;
            } else if written.len() == if self.path.is_some() { 1 } else { MAX_FILES } {
                return Err(Failure::invalid(
                    "an upload can have 10,000 files, or one if its URL has a path",
                ));
            }
            let path = match &self.path {
                Some(path) => path.clone(),
                None => self.sandbox.resolve(&unquote(field.file_name().ok_or_else(no_path)?)?),
            };
            written.push(self.write(path, field.map_err(cut)).await?);
        }
        Ok(written)
    }

    /// Nothing changes unless all of `content` arrives.
    async fn write(
        &self,
        path: String,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Value> {
        let Sandbox { client, lease_id, user, .. } = self.sandbox.clone();
        let absolute = self.sandbox.resolve(&path);
        let (sender, parts) = mpsc::channel(2);
        let send = async move {
            let (mut content, mut size) = (pin!(content), 0);
            _ = sender
                .send(Part::Start(WriteFileRequest { lease_id, path, user, ..Default::default() }))
                .await;
            while let Some(bytes) = content.try_next().await? {
                size += bytes.len() as u64;
                for chunk in bytes.chunks(CHUNK_BYTES) {
                    _ = sender.send(Part::Content(bytes.slice_ref(chunk))).await;
                }
            }
            _ = sender.send(Part::Size(size)).await;
            Ok(())
        };
        let requests =
            ReceiverStream::new(parts).map(|part| UploadFileRequest { part: Some(part) });
        tokio::try_join!(send, async {
            Result::<_>::Ok(client.files().upload_file(requests).await?)
        })?;
        Ok(json!({"name": absolute.rsplit('/').next(), "type": "file", "path": absolute}))
    }
}

fn chunks(reader: impl AsyncRead) -> impl Stream<Item = io::Result<Bytes>> {
    ReaderStream::with_capacity(reader, CHUNK_BYTES)
}

/// A multipart body, of which only a little is ever in memory.
struct Form {
    parts: multer::Multipart<'static>,
    /// How many more bytes may be read.
    allowance: Arc<AtomicUsize>,
}

impl Form {
    fn new(body: impl AsyncRead + Send + 'static, boundary: String) -> Self {
        let allowance = Arc::new(AtomicUsize::new(usize::MAX));
        let left = allowance.clone();
        let paced = async_stream::try_stream! {
            for await chunk in chunks(body) {
                let chunk = chunk?;
                let too_much = |_| io::Error::other("there is too much between its files");
                left.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(chunk.len())).map_err(too_much)?;
                yield chunk;
                // Otherwise the parser would read all that has arrived before it passes any on.
                tokio::task::yield_now().await;
            }
        };
        Self { parts: multer::Multipart::new::<_, _, io::Error, _>(paced, boundary), allowance }
    }

    /// The parser holds all that comes before a field's content, so that has a limit.
    async fn next_field(&mut self) -> Result<Option<multer::Field<'static>>> {
        self.allowance.store(4 * CHUNK_BYTES, Relaxed);
        let field = self.parts.next_field().await.map_err(cut);
        self.allowance.store(usize::MAX, Relaxed);
        field
    }
}
