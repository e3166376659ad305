//! The one place that lets a call in. An RPC that has no rule here is refused.
//!
//! This decides by role. Which tenant's things a caller reaches is decided by [`Caller`].

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use tokio::time::Instant;
use tonic::Status;

use super::cutoff::cut_off;
use crate::Core;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::states::Role;

/// How long a call that waits for teardowns does so, if its caller set no deadline.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);

/// The least role that may call `leasehold.v1.<service>/<method>`.
fn required_role(path: &str) -> Option<Role> {
    let (service, method) = path.strip_prefix("/leasehold.v1.")?.split_once('/')?;
    Some(match (service, method) {
        (
            "LeaseService",
            "AcquireLease"
            | "WaitLease"
            | "GetLease"
            | "ListLeases"
            | "RenewLease"
            | "ReleaseLease"
            | "ReleaseHolderLeases"
            | "GetAccess",
        )
        | (
            "ExecService",
            "Exec" | "Run" | "StartExec" | "GetExec" | "ListExecs" | "SignalExec" | "AttachExec",
        )
        | ("FileService", "SyncIn" | "SyncOut" | "Scan" | "ReadFile" | "WriteFile")
        | ("EnvironmentService", "GetEnvironment" | "ListEnvironments")
        | ("SandboxService", "GetSandbox" | "ListSandboxes")
        | ("TemplateService", "GetTemplate" | "ListTemplates") => Role::Caller,

        (
            "EnvironmentService",
            "CreateEnvironment" | "UpdateEnvironment" | "ProbeEnvironment" | "GetDeleteImpact"
            | "DeleteEnvironment",
        )
        | ("SandboxService", "DestroySandbox" | "ListCleanups" | "GetCleanup" | "RetryCleanup")
        | ("TemplateService", "CaptureTemplate" | "DeleteTemplate")
        | ("SecretService", "SetSecret" | "UpdateSecret" | "ListSecrets" | "DeleteSecret")
        | ("EventService", "ListEvents" | "FollowEvents")
        | ("ProviderService", "ListProviders")
        | ("StatusService", "GetStatus") => Role::Admin,

        ("ProviderService", "CreateProvider" | "UpdateProvider" | "DeleteProvider")
        | (
            "SandboxService",
            "AbandonCleanup" | "AbandonAccount" | "RunInventory" | "ListOrphans" | "DeclareCopy",
        )
        | ("SecretService", "ReencryptSecrets")
        | ("KeyService", "CreateKey" | "ListKeys" | "RevokeKey")
        | ("TenantService", "ListTenants" | "SetTenantQuota") => Role::Operator,

        _ => return None,
    })
}

/// What a handler knows of a call beyond its message.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) caller: Caller,
    /// When a call that waits must stop, so that its answer still beats the caller's deadline.
    pub(super) patience: Instant,
}

impl Call {
    pub(super) fn split<T>(request: tonic::Request<T>) -> Result<(Self, T)> {
        let (_, mut extensions, message) = request.into_parts();
        let call = extensions
            .remove()
            .ok_or_else(|| Error::internal("a call bypassed the access layer"))?;
        Ok((call, message))
    }

    /// Parses a `tenant` field of a call that looks up a name.
    pub(super) fn tenant(&self, field: &str) -> Result<String> {
        self.caller.tenant(super::parse::optional_name("tenant", field)?)
    }

    /// Parses a `tenant` field of a call on many things.
    pub(super) fn tenant_filter(&self, field: &str) -> Result<Option<String>> {
        self.caller.tenant_filter(super::parse::optional_name("tenant", field)?)
    }
}

/// The layer. It also cuts off a call whose key is revoked while it is open.
pub(super) async fn guard(State(core): State<Arc<Core>>, request: Request, next: Next) -> Response {
    let (mut parts, body) = request.into_parts();
    let (call, token) = match admit(&core, &parts).await {
        Ok(admitted) => admitted,
        Err(refusal) => return refusal.into_http(),
    };
    parts.extensions.insert(call);
    let revocation = async move { core.revocation(&token).await };
    cut_off(next.run(Request::from_parts(parts, body)), revocation).await
}

async fn admit(core: &Core, request: &http::request::Parts) -> Result<(Call, String), Status> {
    let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
    let patience = match header("grpc-timeout").and_then(parse_timeout) {
        Some(timeout) => timeout - (timeout / 5).min(Duration::from_secs(1)),
        None => DEFAULT_PATIENCE,
    };
    let patience = Instant::now() + patience;

    let required = required_role(request.uri.path()).ok_or_else(|| {
        Status::unimplemented("this server has no such call; reflection lists those that it has")
    })?;
    let token = header("authorization").and_then(|value| value.split_once(' '));
    let Some((_, token)) = token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
        let message = "the call has no key; send the header `authorization: Bearer <key>`";
        return Err(Error::new(Reason::Unauthenticated, message).into());
    };
    let caller = core.authenticate(token.trim()).await?;
    if !caller.is_operator() {
        tracing::Span::current().record("tenant", caller.own_tenant());
    }
    if caller.role < required {
        let message = format!(
            "this call needs a key with the role {required}, and this one's is {}",
            caller.role
        );
        return Err(Error::new(Reason::PermissionDenied, message).into());
    }
    Ok((Call { caller, patience }, token.trim().to_owned()))
}

/// Reads gRPC's form of a timeout: up to eight digits, and a unit.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(60 * 60),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(crate::settings::whole_millis(unit.checked_mul(digits.parse().ok()?)?))
}

#[cfg(test)]
mod tests {
    use prost_reflect::DescriptorPool;

    use super::*;

    #[test]
    fn every_rpc_has_a_rule() {
        let pool = DescriptorPool::decode(leasehold_proto::v1::FILE_DESCRIPTOR_SET).unwrap();
        let paths: Vec<_> = (pool.services())
            .flat_map(|it| {
                it.methods()
                    .map(|method| format!("/{}/{}", it.full_name(), method.name()))
                    .collect::<Vec<_>>()
            })
            .collect();
        assert!(paths.len() > 30);
        for path in paths {
            assert!(required_role(&path).is_some(), "{path} has no rule, so nobody can call it");
        }
    }

    #[test]
    fn timeouts_are_read_in_every_unit() {
        assert_eq!(parse_timeout("2M"), Some(Duration::from_secs(120)));
        assert_eq!(parse_timeout("119999872u"), Some(Duration::from_millis(119_999)));
        for text in ["", "S", "5", "-1S", "1é"] {
            assert_eq!(parse_timeout(text), None, "{text}");
        }
    }
}
