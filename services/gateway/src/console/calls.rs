//! The calls that the console makes, between JSON and protobuf. It needs no code for any one of them.

use std::sync::LazyLock;

use bytes::Bytes;
use futures::StreamExt;
use http::uri::PathAndQuery;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use leasehold_client::v1::{ErrorReason, FILE_DESCRIPTOR_SET};
use leasehold_client::{Client, Connection};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};
use serde_json::json;
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Request, Status};

use self::Kind::*;
use super::failure::{Failure, Result};
use super::respond;
use crate::body::Response;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// A read whose answer depends only on the key's role and tenant.
    Shared,
    /// Made anew for each request.
    Own,
    /// Each of its messages is a line, and so is its failure.
    Stream,
}

/// A page can make no others. Above all it can run no command, and write no file.
const CALLS: &[(&str, Kind)] = &[
    ("EnvironmentService/CreateEnvironment", Own),
    ("EnvironmentService/DeleteEnvironment", Own),
    ("EnvironmentService/GetDeleteImpact", Shared),
    ("EnvironmentService/GetEnvironment", Shared),
    ("EnvironmentService/ListEnvironments", Shared),
    ("EnvironmentService/ProbeEnvironment", Shared),
    ("EnvironmentService/UpdateEnvironment", Own),
    ("EventService/ListEvents", Shared),
    ("ExecService/AttachExec", Stream),
    ("ExecService/ListExecs", Shared),
    ("FileService/ListFiles", Stream),
    ("FileService/ReadFile", Own),
    ("KeyService/CreateKey", Own),
    ("KeyService/ListKeys", Shared),
    ("KeyService/RevokeKey", Own),
    ("LeaseService/ForkLease", Own),
    ("LeaseService/GetLease", Shared),
    ("LeaseService/ListLeases", Shared),
    ("LeaseService/ReleaseLease", Own),
    ("LeaseService/RenewLease", Own),
    ("PortService/CreatePreview", Own),
    ("PortService/ListPorts", Shared),
    ("PortService/ListPreviews", Shared),
    ("PortService/RevokePreviews", Own),
    ("ProviderService/ListProviders", Shared),
    ("SandboxService/AbandonCleanup", Own),
    ("SandboxService/DestroySandbox", Own),
    ("SandboxService/GetCleanup", Shared),
    ("SandboxService/GetSandbox", Shared),
    ("SandboxService/ListCleanups", Shared),
    ("SandboxService/ListOrphans", Shared),
    ("SandboxService/ListSandboxes", Shared),
    ("SandboxService/RetryCleanup", Own),
    ("SandboxService/RunInventory", Own),
    ("SecretService/DeleteSecret", Own),
    ("SecretService/ListSecrets", Shared),
    ("SecretService/SetSecret", Own),
    ("SecretService/UpdateSecret", Own),
    ("SessionService/GetSession", Own),
    ("StatusService/GetStatus", Shared),
    ("TemplateService/CaptureTemplate", Own),
    ("TemplateService/DeleteTemplate", Own),
    ("TemplateService/ListTemplates", Shared),
    ("UsageService/DeleteBudget", Own),
    ("UsageService/GetUsage", Shared),
    ("UsageService/ListBudgets", Shared),
    ("UsageService/SetBudget", Own),
];

static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(FILE_DESCRIPTOR_SET).expect("the descriptors are compiled in")
});

pub(super) struct Call {
    name: &'static str,
    pub(super) kind: Kind,
    pub(super) request: DynamicMessage,
    response: MessageDescriptor,
}

impl Call {
    /// `name` is `Service/Method`.
    pub(super) fn parse(name: &str, json: &[u8]) -> Result<Self> {
        let find = || {
            let &(name, kind) = CALLS.iter().find(|(it, _)| *it == name)?;
            let (service, method) = name.split_once('/')?;
            let service = DESCRIPTORS.get_service_by_name(&format!("leasehold.v1.{service}"))?;
            Some((name, kind, service.methods().find(|it| it.name() == method)?))
        };
        let (name, kind, method) = find()
            .ok_or_else(|| Failure::new(ErrorReason::NotFound, "the console has no such call"))?;
        let request = DynamicMessage::deserialize(
            method.input(),
            &mut serde_json::Deserializer::from_slice(json),
        );
        Ok(Self {
            name,
            kind,
            request: request.map_err(Failure::invalid)?,
            response: method.output(),
        })
    }

    /// Equal only for calls that ask the same.
    pub(super) fn identity(&self) -> (&'static str, Vec<u8>) {
        (self.name, self.request.encode_to_vec())
    }

    pub(super) async fn json(&self, client: &Client) -> Result<Bytes> {
        let (mut grpc, request, path, codec) = self.prepare(client).await?;
        to_json(grpc.unary(request, path, codec).await?.get_ref()).map(Into::into)
    }

    pub(super) async fn stream(&self, client: &Client) -> Result<Response> {
        let (mut grpc, request, path, codec) = self.prepare(client).await?;
        let lines = grpc.server_streaming(request, path, codec).await?.into_inner().map(|next| {
            let line = next.map_err(Failure::from).and_then(|it| to_json(&it));
            let mut line =
                line.unwrap_or_else(|it| json!({"error": it.to_json()}).to_string().into());
            line.push(b'\n');
            Ok(Frame::data(line.into()))
        });
        Ok(respond("application/x-ndjson", "").map(|_| StreamBody::new(lines).boxed_unsync()))
    }

    async fn prepare(
        &self,
        client: &Client,
    ) -> Result<(Grpc<Connection>, Request<DynamicMessage>, PathAndQuery, Dynamic)> {
        let mut grpc = Grpc::new(client.connection());
        grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        let path = format!("/leasehold.v1.{}", self.name).parse().map_err(Failure::invalid)?;
        Ok((grpc, Request::new(self.request.clone()), path, Dynamic(self.response.clone())))
    }
}

/// With every plain field, under its name in the proto, so that scripts need no defaults.
fn to_json(message: &DynamicMessage) -> Result<Vec<u8>> {
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .skip_default_fields(false)
        .stringify_64_bit_integers(false);
    let mut json = serde_json::Serializer::new(Vec::new());
    message.serialize_with_options(&mut json, &options).map_err(Failure::invalid)?;
    Ok(json.into_inner())
}

/// A codec for responses of this type.
#[derive(Clone)]
struct Dynamic(MessageDescriptor);

impl Codec for Dynamic {
    type Encode = DynamicMessage;
    type Decode = DynamicMessage;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(&mut self, message: DynamicMessage, out: &mut EncodeBuf<'_>) -> tonic::Result<()> {
        message.encode(out).map_err(|error| Status::internal(error.to_string()))
    }
}

impl Decoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> tonic::Result<Option<DynamicMessage>> {
        DynamicMessage::decode(self.0.clone(), bytes)
            .map(Some)
            .map_err(|error| Status::internal(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_calls_exist_and_are_those_that_the_scripts_make() {
        let scripts = String::from_iter(super::super::assets::FILES.iter().map(|(_, text)| *text));
        for (name, _) in CALLS {
            assert!(Call::parse(name, b"{}").is_ok(), "there is no {name}");
            assert!(scripts.contains(&format!("{name:?}")), "no script calls {name}");
        }
        for name in scripts.split('"').filter(|it| it.contains("Service/")) {
            assert!(CALLS.iter().any(|(it, _)| *it == name), "add {name} to CALLS");
        }
    }
}
