//! What a caller must be able to do through the core on any provider. The providers' tests run these.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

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

/// A tree on the host that is pushed, changed by a command, and pulled.
pub(crate) struct Project(PathBuf);

impl Project {
    fn binary() -> Vec<u8> {
        (0..=255).cycle().take(300_000).collect()
    }

    pub(crate) async fn push_and_run(deployment: &Deployment, lease: &str) -> Self {
        let dir = deployment.path(&format!("project-{lease}"));
        let tool =
            "#!/bin/sh\ncp link 'sub dir/copy'; echo edited >> text; rm doomed; chmod 700 tool";
        fs::create_dir_all(dir.join("sub dir")).unwrap();
        fs::write(dir.join("sub dir/binary"), Self::binary()).unwrap();
        symlink("sub dir/binary", dir.join("link")).unwrap();
        for (name, content) in [("tool", tool), ("text", "pushed\n"), ("doomed", "")] {
            fs::write(dir.join(name), content).unwrap();
        }
        fs::set_permissions(dir.join("tool"), fs::Permissions::from_mode(0o755)).unwrap();
        deployment.ok(&format!("push {lease} {}", dir.display())).await;
        deployment.ok(&format!("exec {lease} -- ./tool")).await;
        Self(dir)
    }

    pub(crate) async fn pull(&self, deployment: &Deployment, lease: &str) {
        let Self(dir) = self;
        deployment.ok(&format!("pull {lease} {}", dir.display())).await;
        assert!(fs::read(dir.join("sub dir/copy")).unwrap() == Self::binary());
        assert_eq!(fs::read_to_string(dir.join("text")).unwrap(), "pushed\nedited\n");
        assert_eq!(fs::metadata(dir.join("tool")).unwrap().permissions().mode() & 0o777, 0o700);
        assert!(dir.join("link").is_symlink() && !dir.join("doomed").exists());
    }
}
