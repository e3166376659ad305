//! The bearer token that the core must send to a worker.

use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::Error;

/// Lets a call through if it carries the token, or if the worker has no token.
#[derive(Clone)]
pub(crate) struct RequireToken(pub(crate) Option<Arc<SecretString>>);

impl Interceptor for RequireToken {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let Some(token) = &self.0 else { return Ok(request) };
        let sent = (request.metadata().get("authorization"))
            .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        if sent.is_some_and(|sent| sent.ct_eq(token.expose_secret().as_bytes()).into()) {
            return Ok(request);
        }
        let remedy = "register the provider with the token that its worker was started with";
        Err(Error::credentials(format!("the worker's token is missing or wrong; {remedy}")).into())
    }
}
