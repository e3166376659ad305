//! What a caller must be able to do through the core on any provider. The providers' tests run these.

use crate::harness::{Deployment, Worker};

pub(crate) async fn detach_across_a_crash(
    deployment: &Deployment,
    lease: &str,
    worker: &mut Worker,
) {
    let script = r#"echo before; until [ -e go ]; do sleep 0.1; done; printf "\377after"; exit 3"#;
    let id = deployment.ok(&format!("exec {lease} --detach -- sh -c '{script}'")).await;
    worker.process.kill();
    worker.revive().await;
    deployment.ok(&format!("exec {lease} -- touch go")).await;
    let attached = deployment.cli(&format!("attach {lease} {id}")).await;
    assert_eq!(
        (&*attached.bytes, attached.code),
        (&b"before\n\xffafter"[..], Some(3)),
        "{attached:?}"
    );
}
