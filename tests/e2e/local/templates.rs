//! Capturing a sandbox, and making new ones from the copy.

use std::fs;

use leasehold_proto::provider::v1::*;
use tonic::Status;

use super::worker::*;

async fn get(worker: &Worker, id: &str) -> Result<Template, Status> {
    let request = GetTemplateRequest { scope: worker.scope.clone(), template: by_id(id) };
    Ok(worker.client().get_template(request).await?.into_inner().template.unwrap())
}

async fn capture(worker: &Worker, sandbox: &str) -> Result<Template, Status> {
    let (scope, sandbox, id) = (worker.scope.clone(), by_id(sandbox), new_id());
    let (template_id, label) = (id.clone(), "tools".into());
    let request = CaptureTemplateRequest { scope, sandbox, template_id, label, not_after: None };
    worker.client().capture_template(request).await?;
    let over = async || get(worker, &id).await.unwrap().state() != TemplateState::Capturing;
    until("the capture is over", over).await;
    get(worker, &id).await
}

async fn create_from(worker: &Worker, template: &str) -> Result<Sandbox, Status> {
    worker.create_with(CreateRequest { template: by_id(template), ..worker.create_request() }).await
}

#[tokio::test]
async fn tools_work_in_a_sandbox_that_outlives_its_template_and_its_source() {
    let worker = Worker::start(&[]).await;
    let source = worker.create().await;
    let install = "set -e; echo 'echo works' > lib; touch -d @1000000 lib; touch $TMPDIR/scratch
                   mkdir -p ~/.local/bin; printf '#!/bin/sh\\n. %s/lib' $PWD > ~/tool
                   chmod +x ~/tool; ln -s ~/tool ~/.local/bin/tool
                   mkdir frozen; touch frozen/file; chmod 555 frozen";
    worker.sh(&source, install).await;
    let template = capture(&worker, &source).await.unwrap();
    assert_eq!(template.state(), TemplateState::Ready, "{}", template.reason);
    worker.sh(&source, "echo 'echo changed' > lib").await;
    worker.destroy(&source).await;

    let first = create_from(&worker, &template.id).await.unwrap().id;
    worker.sh(&first, "echo 'echo changed' > lib && chmod 755 frozen").await;
    let second = create_from(&worker, &template.id).await.unwrap().id;
    let list = ListTemplatesRequest { scope: worker.scope.clone(), ..Default::default() };
    let listed = worker.client().list_templates(list).await.unwrap().into_inner().templates;
    assert_eq!(listed, std::slice::from_ref(&template));

    let destroy =
        DestroyTemplateRequest { scope: worker.scope.clone(), template: by_id(&template.id) };
    for _ in 0..2 {
        let answer = worker.client().destroy_template(destroy.clone()).await.unwrap();
        assert_eq!(answer.get_ref().outcome(), DestroyOutcome::Gone);
    }
    assert_eq!(reason(get(&worker, &template.id).await), ErrorReason::NotFound);
    assert_eq!(reason(create_from(&worker, &template.id).await), ErrorReason::BadConfig);
    let check = "tool; stat -c %Y lib; stat -c %a frozen; ls frozen; ls $TMPDIR";
    assert_eq!(worker.sh(&second, check).await, "works\n1000000\n555\nfile\n");
}

#[tokio::test]
async fn a_capture_follows_no_link_waits_on_no_fifo_and_keeps_no_setuid_bit() {
    let (worker, outside) = (Worker::start(&[]).await, scratch());
    fs::write(outside.path().join("secret"), "secret").unwrap();
    let (source, outside) = (worker.create().await, outside.path().display());
    let traps = format!(
        "ln -s {outside} dir; ln -s {outside}/secret file; ln -s loop loop; mkfifo fifo
         touch setuid; chmod 4755 setuid"
    );
    worker.sh(&source, &traps).await;
    let template = capture(&worker, &source).await.unwrap();
    let copy = create_from(&worker, &template.id).await.unwrap().id;
    assert_eq!(
        worker.sh(&copy, "stat -c '%n %A' *").await,
        "dir lrwxrwxrwx\nfile lrwxrwxrwx\nloop lrwxrwxrwx\nsetuid -rwxr-xr-x\n"
    );
}

#[tokio::test]
async fn what_cannot_be_copied_fails_the_capture_by_name_and_spares_the_sandbox() {
    let worker = Worker::start(&[]).await;
    let source = worker.create().await;
    worker.sh(&source, "echo text > locked; chmod 000 locked").await;
    let template = capture(&worker, &source).await.unwrap();
    let copy = create_from(&worker, &template.id).await.unwrap().id;
    assert_eq!(worker.sh(&copy, "chmod 600 locked; cat locked").await, "text\n");

    worker.sh(&source, "rm -f locked; mkdir -p $(printf 'deep/%.0s' $(seq 200))").await;
    let template = capture(&worker, &source).await.unwrap();
    assert_eq!(template.state(), TemplateState::Failed);
    assert!(template.reason.contains("workspace/deep"), "{template:?}");
    assert_eq!(reason(create_from(&worker, &template.id).await), ErrorReason::BadConfig);
    worker.sh(&source, "test -d deep").await;
    assert_eq!(reason(capture(&worker, &new_id()).await), ErrorReason::NotFound);
}

#[tokio::test]
async fn a_long_chain_of_templates_stays_short_and_whole_and_leaves_no_layer() {
    let worker = Worker::start(&[]).await;
    let layers = || fs::read_dir(worker.dir.path().join("state/layers")).unwrap().count();
    let mut sandbox = worker.create().await;
    let first = "mkdir -p kept remade; head -c 8M /dev/urandom >kept/large; ln kept/large linked
        truncate -s 1G sparse; touch remade/old 0";
    worker.sh(&sandbox, first).await;
    for n in 1..=12 {
        let change =
            format!("rm {}; touch {n} ~/{n}; rm -r remade; mkdir remade; touch remade/{n}", n - 1);
        worker.sh(&sandbox, &change).await;
        let template = capture(&worker, &sandbox).await.unwrap();
        assert_eq!(template.state(), TemplateState::Ready, "{}", template.reason);
        worker.destroy(&sandbox).await;
        sandbox = create_from(&worker, &template.id).await.unwrap().id;
        let destroy =
            DestroyTemplateRequest { scope: worker.scope.clone(), template: by_id(&template.id) };
        worker.client().destroy_template(destroy).await.unwrap();
        assert_eq!(layers(), (n - 1) % 8 + 1);
        // Nothing was copied.
        assert_eq!(fs::read_dir(worker.dir_of(&sandbox).join("workspace")).unwrap().count(), 0);
    }
    let look = "echo * remade/*; ls ~ | wc -l; stat -c %b sparse; test kept/large -ef linked; mv kept moved; ls moved";
    let expected = "12 kept linked remade sparse remade/12\n12\n0\nlarge\n";
    assert_eq!(worker.sh(&sandbox, &format!("set -e; {look}")).await, expected);
    worker.destroy(&sandbox).await;
    assert_eq!(layers(), 0);
}
