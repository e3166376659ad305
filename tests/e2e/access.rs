//! Keys, roles and tenants.

use leasehold_client::Client;
use leasehold_client::v1::*;
use prost_reflect::DescriptorPool;
use tonic::Code;

use crate::cleanup::{LONG_COOLDOWN, failed_teardown};
use crate::harness::{Deployment, Outcome, reason, request, until};

#[tokio::test]
async fn every_rpc_needs_a_key_and_health_does_not() {
    let deployment = Deployment::start().await;
    let channel = deployment.core_address(0).channel();
    let mut grpc = tonic::client::Grpc::new(channel.clone());
    for service in DescriptorPool::decode(FILE_DESCRIPTOR_SET).unwrap().services() {
        for (method, key) in
            service.methods().flat_map(|it| [(it.clone(), None), (it, Some("Bearer lh_wrong"))])
        {
            let mut request = tonic::Request::new(());
            key.map(|key| request.metadata_mut().insert("authorization", key.parse().unwrap()));
            let path = format!("/{}/{}", service.full_name(), method.name());
            grpc.ready().await.unwrap();
            let answer = grpc
                .unary::<(), (), _>(
                    request,
                    path.parse().unwrap(),
                    tonic_prost::ProstCodec::default(),
                )
                .await;
            assert_eq!(answer.unwrap_err().code(), Code::Unauthenticated, "{path}");
        }
    }
    let mut health = tonic_health::pb::health_client::HealthClient::new(channel);
    let mut is_serving = async || {
        let answer = health.check(tonic_health::pb::HealthCheckRequest::default()).await.unwrap();
        answer.get_ref().status() == tonic_health::pb::health_check_response::ServingStatus::Serving
    };
    assert!(is_serving().await);
    deployment.postgres.stop().await.unwrap();
    until("it is not serving", async || !is_serving().await).await;
    deployment.postgres.restart().await.unwrap();
    until("it is serving", is_serving).await;
}

#[tokio::test]
async fn another_tenants_things_are_not_found_and_a_role_reaches_no_further_than_it_should() {
    let deployment = Deployment::with(LONG_COOLDOWN).await;
    let sim = deployment.simulated("sim").await;
    let (lease, owed) = (
        deployment.acquire("sim --holder h").await,
        failed_teardown(&deployment, &sim, "sim").await,
    );
    let template = deployment.ok(&format!("template capture {}", lease.id)).await;
    deployment.set_secret("word", "x").await;
    let as_key = async |key: &str, line: &str| {
        let mut command = deployment.command(line);
        command.env("LEASEHOLD_TOKEN", key);
        Outcome::of(command, b"x").await
    };

    let stranger = deployment.ok("key create --tenant other --role admin").await;
    let by_id = [
        (
            "lease get|lease renew|lease release|lease wait|execs|shell|template capture|cleanup retry --lease",
            &lease.id,
        ),
        ("sandbox get|sandbox destroy|cleanup get|cleanup retry", &owed.sandbox_id),
        ("template use|template delete", &template),
        ("env get|env probe|env impact|env delete|lease acquire", &"sim".into()),
        ("secret delete", &"word".into()),
    ];
    for (commands, id) in by_id {
        for command in commands.split('|') {
            as_key(&stranger, &format!("{command} {id}")).await.fails_with(&["NOT_FOUND"]);
        }
    }
    for line in "lease list|sandbox list|cleanup list|template list|env list|secret list|cleanup retry --provider sim|lease release --holder h|events --env sim".split('|') {
        assert_eq!(as_key(&stranger, &format!("{line} --json")).await.ok(), "{}", "{line}");
    }
    for line in [
        "lease list --tenant default",
        "key list",
        "tenant list",
        "sandbox reconcile",
        "provider remove sim",
    ] {
        as_key(&stranger, line).await.fails_with(&["PERMISSION_DENIED"]);
    }
    assert!(!as_key(&stranger, "provider list").await.ok().contains("unix://"));

    let caller = deployment.ok("key create --role caller").await;
    as_key(&caller, "run --env sim -- true").await.ok();
    for line in ["env delete sim", "secret set word", "cleanup list", "events"] {
        as_key(&caller, line).await.fails_with(&["role ADMIN", "PERMISSION_DENIED"]);
    }
    assert_eq!(deployment.lease(&lease.id).await.state(), LeaseState::Active);
}

#[tokio::test]
async fn a_revoked_key_stops_working_on_every_replica() {
    let mut deployment = Deployment::start().await;
    deployment.add_core().await;
    let created = deployment.json("key create --role caller").await;
    let client =
        Client::new(deployment.core_address(1), created["token"].as_str().unwrap()).unwrap();
    let refusal = async || reason(client.leases().acquire_lease(request("none")).await);
    assert_eq!(refusal().await, ErrorReason::NotFound);
    deployment.ok(&format!("key revoke {}", created["key"]["id"])).await;
    until("the other replica refuses it", async || refusal().await == ErrorReason::Unauthenticated)
        .await;
}
