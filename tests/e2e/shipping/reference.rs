//! docs/api.md: its calls and errors come from the descriptors, and its roles from a real server.

use leasehold_client::v1::FILE_DESCRIPTOR_SET;
use leasehold_transport::Address;
use prost_reflect::{DescriptorPool, FileDescriptor, MethodDescriptor};
use tonic::Code;

use super::generated::{Page, table};
use crate::harness::{Deployment, dial};

/// The comment on a definition, on one line.
fn comment(file: &FileDescriptor, path: &[i32]) -> String {
    let locations = &file.file_descriptor_proto().source_code_info.as_ref().unwrap().location;
    let location = locations.iter().find(|it| it.path == path).unwrap();
    location.leading_comments().split_whitespace().collect::<Vec<_>>().join(" ")
}

fn first_sentence(text: &str) -> String {
    text.split(". ").next().unwrap().trim_end_matches('.').into()
}

/// Whether an empty request gets past the check of this key's role.
async fn admits(core: &Address, key: &str, method: &MethodDescriptor) -> bool {
    let mut grpc = tonic::client::Grpc::new(dial(core));
    grpc.ready().await.unwrap();
    let mut request = tonic::Request::new(tokio_stream::once(()));
    request.metadata_mut().insert("authorization", format!("Bearer {key}").parse().unwrap());
    let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
    let codec = tonic_prost::ProstCodec::<(), ()>::default();
    match grpc.streaming(request, path.parse().unwrap(), codec).await.map_err(|it| it.code()) {
        Err(Code::PermissionDenied) => false,
        Ok(_) | Err(Code::InvalidArgument | Code::NotFound | Code::FailedPrecondition) => true,
        Err(other) => panic!("{path} answered {other:?}, which says nothing of its role"),
    }
}

async fn calls(pool: &DescriptorPool) -> String {
    let deployment = Deployment::start().await;
    let mut keys = Vec::new();
    for role in ["caller", "admin"] {
        keys.push((role, deployment.ok(&format!("key create --tenant a --role {role}")).await));
    }
    keys.push(("operator", deployment.token.clone()));

    let mut services: Vec<_> = pool.services().collect();
    services.sort_by_key(|it| it.name().to_owned());
    let mut sections = Vec::new();
    for service in services {
        let (file, mut rows) = (service.parent_file(), Vec::new());
        for method in service.methods() {
            let mut least = None;
            for (role, key) in &keys {
                if least.is_none() && admits(&deployment.core_address(0), key, &method).await {
                    least = Some(role.to_string());
                }
            }
            let streams = match (method.is_client_streaming(), method.is_server_streaming()) {
                (false, false) => "",
                (true, false) => " (streams in)",
                (false, true) => " (streams out)",
                (true, true) => " (streams both ways)",
            };
            let summary = first_sentence(&comment(&file, method.path()));
            rows.push([format!("`{}`{streams}", method.name()), least.unwrap(), summary]);
        }
        let about = first_sentence(&comment(&file, service.path()));
        let table = table(["Call", "Least role", "What it does"], rows);
        sections.push(format!(
            "### [{}](../proto/{})\n\n{about}.\n\n{table}",
            service.name(),
            file.name()
        ));
    }
    sections.join("\n")
}

/// The last column is written in the page itself, and is carried over.
fn errors(pool: &DescriptorPool, committed: &str) -> Vec<[String; 4]> {
    let reasons = pool.get_enum_by_name("leasehold.v1.ErrorReason").unwrap();
    let blockers = pool.get_enum_by_name("leasehold.v1.BlockerKind").unwrap();
    let rows = reasons.values().skip(1).map(|value| {
        let name = value.name().trim_start_matches("ERROR_REASON_");
        // A reason that refuses a delete leaves its meaning to the blocker of its name.
        let blocker = blockers.get_value_by_name(&format!("BLOCKER_KIND_{name}"));
        let blocker = blocker.filter(|_| name != "IN_USE"); // It refuses other calls too.
        let blocker = blocker.map(|it| comment(&blockers.parent_file(), it.path()));
        let name = format!("`{name}`");
        let text = comment(&reasons.parent_file(), value.path());
        let (code, meaning) = text.split_once('.').unwrap();
        let meaning = blocker.map(|it| first_sentence(&it) + ".").unwrap_or_default() + meaning;
        let row = committed.lines().find(|line| line.starts_with(&format!("| {name} |")));
        let remedy = row.and_then(|row| row.rsplit('|').nth(1)).unwrap_or_default();
        [
            name,
            format!("`{code}`"),
            meaning.trim().trim_end_matches('.').into(),
            remedy.trim().into(),
        ]
    });
    rows.collect()
}

#[tokio::test]
async fn the_api_page_is_current() {
    let pool = DescriptorPool::decode(FILE_DESCRIPTOR_SET).unwrap();
    let mut page = Page::open("docs/api.md");
    let errors = errors(&pool, &page.committed);
    page.set("calls", &calls(&pool).await);
    page.set("errors", &table(["Reason", "Code", "Meaning", "What to do"], errors.clone()));
    page.assert_current();
    for [reason, .., remedy] in errors {
        assert!(!remedy.is_empty(), "say in docs/api.md what to do about {reason}");
    }
}
