//! Walks every RPC in the descriptor set, so that a new one is tested too.

use bytes::{Buf, BufMut};
use leasehold_client::v1::FILE_DESCRIPTOR_SET;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor};
use serde_json::{Map, Value, json};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Code, Status};

use crate::cleanup::{LONG_COOLDOWN, failed_cleanup};
use crate::harness::{Deployment, WAIT_TIMEOUT, dial};

const ROLES: [&str; 3] = ["caller", "admin", "operator"];

fn methods() -> Vec<MethodDescriptor> {
    let pool = DescriptorPool::decode(FILE_DESCRIPTOR_SET).unwrap();
    let methods: Vec<_> = pool.services().flat_map(|it| it.methods().collect::<Vec<_>>()).collect();
    assert!(methods.len() > 50);
    methods
}

/// The roles as the docs word them, which is another way than the server's table has them.
fn least_role(method: &MethodDescriptor) -> &'static str {
    let name = method.name();
    let only_reads = name.starts_with("List") || name.starts_with("Get");
    let is_about = |words: &[&str]| words.iter().any(|word| name.contains(word));
    match method.parent_service().name() {
        "LeaseService" | "ExecService" | "FileService" | "PortService" | "ShareService"
        | "SessionService" | "TemplateService" => "caller",
        "KeyService" | "TenantService" => "operator",
        "ProviderService" if !only_reads => "operator",
        _ if is_about(&["Abandon", "Inventory", "Orphan", "Reencrypt", "Copy"]) => "operator",
        _ if only_reads && is_about(&["Environment", "Sandbox"]) => "caller",
        _ if name == "DestroySandbox" => "caller",
        _ => "admin",
    }
}

/// Passes messages through as bytes.
struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Vec<u8>;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, item: Vec<u8>, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(bytes.copy_to_bytes(bytes.remaining()).into()))
    }
}

/// Sends one message to a method of any kind, and returns its first answer.
async fn call(
    deployment: &Deployment,
    key: Option<&str>,
    method: &MethodDescriptor,
    message: Value,
) -> Result<String, Status> {
    let message = DynamicMessage::deserialize(method.input(), message).unwrap().encode_to_vec();
    let mut request = tonic::Request::new(tokio_stream::once(message));
    if let Some(key) = key {
        request.metadata_mut().insert("authorization", format!("Bearer {key}").parse().unwrap());
    }
    let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
    let mut grpc = tonic::client::Grpc::new(dial(&deployment.core_address(0)));
    grpc.ready().await.unwrap();
    let mut answers = grpc.streaming(request, path.parse().unwrap(), Raw).await?.into_inner();
    let first = tokio::time::timeout(WAIT_TIMEOUT, answers.message()).await.unwrap()?;
    Ok(String::from_utf8_lossy(&first.unwrap()).into())
}

#[tokio::test]
async fn it_needs_a_known_key_and_its_role_and_no_more() {
    let deployment = Deployment::start().await;
    let mut keys = Vec::new();
    for role in ROLES {
        keys.push(deployment.ok(&format!("key create --role {role}")).await);
    }
    for method in methods() {
        let code = async |key| {
            // Without this, following the events would wait for one.
            let is_follow = method.name() == "FollowEvents";
            let message = if is_follow { json!({"afterCursor": "x"}) } else { json!({}) };
            call(&deployment, key, &method, message).await.map_or_else(|it| it.code(), |_| Code::Ok)
        };
        for key in [None, Some("lh_wrong")] {
            assert_eq!(code(key).await, Code::Unauthenticated, "{}", method.name());
        }
        let least = ROLES.iter().position(|role| *role == least_role(&method)).unwrap();
        for (rank, key) in keys.iter().enumerate() {
            let (code, what) =
                (code(Some(key)).await, format!("{} as {}", method.name(), ROLES[rank]));
            if rank < least {
                assert_eq!(code, Code::PermissionDenied, "{what}");
            } else if method.name() == "DeclareCopy" {
                assert_eq!(code, Code::FailedPrecondition, "{what}: this database is no copy");
            } else if method.name() == "CreateSignIn" {
                assert_eq!(code, Code::FailedPrecondition, "{what}: there is no console");
            } else if ["GetShare", "DeleteShare", "OpenShare"].contains(&method.name()) {
                assert_eq!(code, Code::NotFound, "{what}: any text may be a name");
            } else {
                assert!(matches!(code, Code::Ok | Code::InvalidArgument), "{what}: {code:?}");
            }
        }
    }
}

/// A request that is as well-formed as `values` can make it. Of a `oneof`, it has the first that fits.
fn fill(message: &MessageDescriptor, values: &Value) -> Value {
    let (mut filled, mut chosen) = (Map::new(), Vec::new());
    for field in message.fields() {
        let value = match (values.get(field.name()), field.kind().as_message()) {
            _ if field.containing_oneof().is_some_and(|it| chosen.contains(&it)) => continue,
            // Elsewhere a size is a number.
            (_, None) if field.name() == "size" => continue,
            (Some(value), _) => value.clone(),
            (None, Some(inner)) if ["start", "filter", "watch"].contains(&field.name()) => {
                fill(inner, values)
            }
            _ => continue,
        };
        chosen.extend(field.containing_oneof());
        filled.insert(field.name().into(), value);
    }
    filled.into()
}

#[tokio::test]
async fn it_neither_shows_nor_changes_another_tenants_things() {
    let (deployment, sim) = Deployment::with_sim(LONG_COOLDOWN).await;
    deployment.ok("env create theirs --provider sim").await;
    deployment.set_secret("theirs", "x").await;
    let pending = failed_cleanup(&deployment, &sim, "theirs").await;
    let lease = deployment.acquire("theirs --holder theirs").await;
    let template = deployment.ok(&format!("template capture {}", lease.id)).await;
    let share = crate::shares::share(&deployment.client, &lease, true).await.0.name;
    deployment.ok("budget set 1 --per day --env theirs").await;
    let stranger = deployment.ok("key create --tenant other --role admin").await;
    let state = async || deployment.ok("events --tenant default --json").await;
    let before = state().await;

    let mut values = json!({
        "lease_id": lease.id, "sandbox_id": lease.sandbox_id, "template_id": template, "resource_id": pending.sandbox_id,
        "name": "theirs", "environment": "theirs", "holder": "theirs",
        "port": 80, "exec_id": "e", "watch_id": "w", "path": "p", "new_path": "q", "size": {"rows": 1, "columns": 1},
        "signal": "SIGNAL_TERM", "command": {"argv": ["true"]},
        "spec": {"provider": "sim"}, "value": "y", "reason": "r", "include_ended": true,
        "period": "BUDGET_PERIOD_DAY", "amount": 2, "group_by": "environment",
        "revoke_lease": true, "revoke_leases": true, "destroy_sandboxes": true, "destroy_templates": true,
    });
    let mut methods = methods();
    methods.retain(|it| {
        least_role(it) != "operator" && it.parent_service().name() != "SessionService"
    });
    // These make the stranger's own things under the same names, which the rest would then find.
    let makes_its_own = |it: &MethodDescriptor| {
        ["CreateEnvironment", "ValidateEnvironment", "SetSecret"].contains(&it.name())
    };
    methods.sort_by_key(makes_its_own);
    for method in &methods {
        let (name, mut request) = (method.name(), fill(&method.input(), &values));
        match name {
            "DestroySandbox" => request["environment"] = "".into(),
            "GetShare" | "DeleteShare" | "OpenShare" => request["name"] = json!(share),
            // From the start, so that the stranger's own key is the first to show, if nothing else is.
            "FollowEvents" => request = json!({"filter": {"start_time": "1970-01-01T00:00:00Z"}}),
            _ => {}
        }
        // These answer with nothing where others say NOT_FOUND. Add a new RPC of that kind here.
        let looks_for_many = name.starts_with("List")
            && !["ListExecs", "ListFiles", "ListPorts", "ListPreviews"].contains(&name)
            || ["FollowEvents", "GetStatus", "GetUsage", "ReleaseHolderLeases"].contains(&name);
        match call(&deployment, Some(&stranger), method, request).await {
            Ok(_) if makes_its_own(method) => {}
            Ok(answer) if looks_for_many => {
                for theirs in ["theirs", "default", &lease.id, &pending.sandbox_id, &template] {
                    assert!(!answer.contains(theirs), "{name} shows {theirs}");
                }
            }
            other => assert_eq!(other.map_err(|it| it.code()), Err(Code::NotFound), "{name}"),
        }
    }

    values["tenant"] = "default".into();
    for method in &methods {
        let mut request = fill(&method.input(), &values);
        if method.name() == "DestroySandbox" {
            request = json!({"tenant": "default", "environment": "theirs", "reuse_key": "k"});
        }
        if request.to_string().contains("\"tenant\"") {
            let answer = call(&deployment, Some(&stranger), method, request).await;
            assert_eq!(
                answer.map_err(|it| it.code()),
                Err(Code::PermissionDenied),
                "{}",
                method.name()
            );
        }
    }
    assert_eq!(state().await, before);
}

#[tokio::test]
async fn a_shares_tokens_make_only_the_calls_that_they_are_for() {
    let (deployment, _local) = Deployment::with_local("").await;
    let (lease, other) = (deployment.acquire("local").await, deployment.acquire("local").await);
    let (share, tokens) = crate::shares::share(&deployment.client, &lease, true).await;
    let values = json!({
        "lease_id": other.id, "name": crate::shares::share(&deployment.client, &other, true).await.0.name,
        "port": 80, "exec_id": "e", "watch_id": "w", "path": "p", "new_path": "q", "size": {"rows": 1, "columns": 1},
        "signal": "SIGNAL_TERM", "command": {"argv": ["true"]},
    });
    for method in methods() {
        let name = method.name();
        let is_inside = ["ExecService", "FileService"].contains(&method.parent_service().name())
            || ["ConnectPort", "ListPorts", "WaitPort"].contains(&name);
        let public = format!("lhs-{}", share.name);
        for (token, is_allowed) in [
            (&tokens.token, is_inside),
            (&tokens.port_token, name == "ConnectPort"),
            (&public, name == "ConnectPort"),
        ] {
            let expected = match name {
                "OpenShare" => Code::Unauthenticated,
                _ if is_allowed => Code::NotFound,
                _ => Code::PermissionDenied,
            };
            let answer =
                call(&deployment, Some(token), &method, fill(&method.input(), &values)).await;
            assert_eq!(answer.map_err(|it| it.code()), Err(expected), "{name}");
        }
    }
}
