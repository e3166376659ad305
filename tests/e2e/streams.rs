//! Commands that outlast their lease's TTL, a proxy's patience, or their key.

use std::time::{Duration, SystemTime};

use leasehold_client::transport::Address;
use leasehold_client::v1::*;
use leasehold_client::{Client, Output, command};

use crate::exec::{leased, sleepers};
use crate::harness::{Deployment, Link, time, until};

#[tokio::test]
async fn the_cli_renews_a_lease_for_as_long_as_it_works_on_it() {
    let deployment = Deployment::start().await;
    let _local = deployment.local().await;
    std::fs::create_dir(deployment.path("project")).unwrap();
    let outlast = async |lines: &[&str]| {
        let lease = deployment.acquire("local --ttl 5s").await;
        for line in lines {
            deployment.ok(&line.replace("LEASE", &lease.id)).await;
        }
        assert!(SystemTime::now() > time(lease.expire_time));
        assert_eq!(deployment.until_ended(&lease).await.end_reason(), EndReason::Expired);
    };
    tokio::join!(
        outlast(&["exec LEASE -- sleep 7"]),
        outlast(&["exec LEASE --detach --id x -- sleep 7", "attach LEASE x"]),
        outlast(&["push LEASE project --then 'sleep 7'"]),
    );
}

#[tokio::test]
async fn a_quiet_command_outlives_an_idle_limit_and_a_silent_link_is_noticed() {
    let deployment = Deployment::with("--heartbeat-interval 1s").await;
    let _local = deployment.local().await;
    let lease = deployment.acquire("local").await.id;
    let link =
        Link::new(&deployment.path("link"), deployment.path("core-0"), Duration::from_secs(4));
    let client = Client::new(Address::Unix(deployment.path("link")), &deployment.token).unwrap();

    let (_input, mut quiet) = client
        .exec(&lease, command(["sh", "-c", "sleep 6; echo done; sleep 300"]), None)
        .await
        .unwrap();
    assert_eq!(quiet.next().await.unwrap(), Output::Stdout("done\n".into()));
    deployment.ok(&format!("exec {lease} --detach --id x -- sh -c 'until [ -e go ]; do sleep 0.1; done; echo later'")).await;
    let request =
        AttachExecRequest { lease_id: lease.clone(), exec_id: "x".into(), ..Default::default() };
    let mut attached = client.attach(request).await.unwrap();

    link.silence();
    deployment.ok(&format!("exec {lease} -- touch go")).await;
    assert!(quiet.next().await.unwrap_err().to_string().contains("gone silent"));
    assert_eq!(attached.next().await.unwrap(), Output::Stdout("later\n".into()));
}

#[tokio::test]
async fn a_revoked_keys_command_is_killed_even_if_nobody_reads_its_output() {
    let (deployment, _local, lease) = leased().await;
    let key = deployment.json("key create --tenant default --role caller").await;
    let client = Client::new(deployment.core_address(0), key["token"].as_str().unwrap()).unwrap();
    let _stalled =
        client.exec(&lease, command(["sh", "-c", "sleep 300 & yes"]), None).await.unwrap();
    until("it runs", async || sleepers(&deployment, &lease).await == 1).await;
    deployment.ok(&format!("key revoke {}", key["key"]["id"].as_str().unwrap())).await;
    until("it is killed", async || sleepers(&deployment, &lease).await == 0).await;
}
