//! `SessionService`.

use leasehold_proto::v1::session_service_server::SessionService;
use leasehold_proto::v1::*;
use tonic::Request;

use super::call::Call;
use super::{Api, Reply, or_empty, reply};
use crate::caller::Caller;
use crate::error::{Error, Reason};
use crate::timestamps::encode;

#[tonic::async_trait]
impl SessionService for Api {
    async fn create_sign_in(
        &self,
        request: Request<CreateSignInRequest>,
    ) -> Reply<CreateSignInResponse> {
        let (call, _) = Call::split(request)?;
        let console = self.settings.console_url.as_ref().ok_or_else(|| {
            let message =
                "this deployment has no console; start the core and the gateway with --console-url";
            Error::new(Reason::WrongState, message)
        })?;
        let (token, expires_at) = self.keys.create_sign_in(&call.caller).await?;
        reply(CreateSignInResponse {
            url: console.with_token(&token),
            expire_time: Some(encode(expires_at)),
        })
    }

    async fn sign_in(&self, request: Request<SignInRequest>) -> Reply<SignInResponse> {
        let (token, expires_at) = self.keys.sign_in(&Call::split(request)?.0.caller).await?;
        reply(SignInResponse { token, expire_time: Some(encode(expires_at)) })
    }

    async fn get_session(&self, request: Request<GetSessionRequest>) -> Reply<GetSessionResponse> {
        let Caller { key, role, tenant, session, .. } = Call::split(request)?.0.caller;
        reply(GetSessionResponse {
            key_id: key.to_string(),
            tenant: or_empty(tenant),
            role: role.into(),
            expire_time: session.map(|it| encode(it.expires_at)),
        })
    }

    async fn end_session(&self, request: Request<EndSessionRequest>) -> Reply<EndSessionResponse> {
        self.keys.end_session(&Call::split(request)?.0.caller).await?;
        reply(EndSessionResponse {})
    }
}
