//! One environment's whole life, through the core.

use leasehold_client::v1::Origin;

use super::fake::Effect;
use super::rig::Rig;
use crate::harness::{Deployment, until};
use crate::journeys::{self, Project};

#[tokio::test]
async fn from_setup_to_a_consented_delete_nothing_is_lost_and_nothing_is_left() {
    let (mut rig, deployment) = tokio::join!(Rig::start(), Deployment::start());
    deployment.register("daytona", &rig.worker.address).await;

    let setup = deployment.ok("template setup daytona --no-shell").await;
    let ssh = deployment.ok(&format!("lease access {setup}")).await;
    let token = rig.fake.world().sandboxes[0].ssh_token.clone().unwrap();
    assert!(ssh.starts_with("ssh -p 2222 ") && ssh.contains(&token), "{ssh}");
    deployment.ok(&format!("exec {setup} -- sh -c 'echo installed > ~/tool'")).await;
    let template = deployment.ok(&format!("template capture {setup}")).await;
    deployment.ok(&format!("template use {template}")).await;
    deployment.ok(&format!("lease release {setup} --wait")).await;

    let acquire = async || deployment.acquire("daytona --reuse-key project").await;
    let keep = async |lease: &str| {
        deployment.ok(&format!("lease release {lease} --keep=stopped --wait")).await
    };
    let tool =
        async |lease: &str| deployment.ok(&format!("exec {lease} -- sh -c 'cat ~/tool'")).await;
    let first = acquire().await;
    assert_eq!((&first.template_id, &*tool(&first.id).await), (&template, "installed"));
    let project = Project::push_and_run(&deployment, &first.id).await;
    project.pull(&deployment, &first.id).await;
    journeys::detach_across_a_crash(&deployment, &first.id, &mut rig.worker).await;
    keep(&first.id).await;
    assert_eq!(rig.fake.world().sandbox(&first.sandbox_id).state, "stopped");

    rig.fake.world().sandbox(&first.sandbox_id).fail("no space left on device", true);
    let second = acquire().await;
    assert_eq!((second.origin(), &second.sandbox_id), (Origin::Resumed, &first.sandbox_id));
    assert!(second.recover_time.is_some());
    assert_eq!(deployment.ok(&format!("exec {} -- cat text", second.id)).await, "pushed\nedited");
    keep(&second.id).await;

    rig.fake.world().sandbox(&first.sandbox_id).fail("the runner has lost it", false);
    let third = acquire().await;
    assert_eq!((third.origin(), &*tool(&third.id).await), (Origin::Replaced, "installed"));
    assert!(format!("{third:?}").contains("the runner has lost it"), "{third:?}");
    until("the broken one is gone", async || deployment.sandboxes(&[]).await.len() == 1).await;

    rig.fake.on("DELETE /api/sandbox/*", usize::MAX, Effect::Refuse(500, "Internal server error"));
    deployment.release(&third).await;
    deployment.until_prints("cleanup list", "500").await;
    deployment.fails("env delete daytona", &["PENDING_SANDBOX_CLEANUP", "TEMPLATES"]).await;
    assert_eq!(rig.fake.world().holds(), 2);

    rig.fake.world().forget_faults();
    deployment.ok("env delete daytona --destroy-sandboxes --destroy-templates").await;
    assert_eq!(rig.fake.world().holds(), 0);
    let records =
        [deployment.cores[0].log(), rig.worker.process.log(), deployment.ok("events --json").await];
    assert!(records.iter().all(|record| !record.contains(&token)));
}
