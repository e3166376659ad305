//! What callers do in real sandboxes, to detect from the inside a lost write or another caller's
//! files.

use std::fs;
use std::sync::atomic::Ordering;

use leasehold_client::v1::*;
use leasehold_client::workspace::{Push, SyncOptions};
use leasehold_client::{Client, Error};

use super::caller::{Caller, Grant, call};
use crate::harness::scratch;

impl Caller {
    /// Writes its owner's name to a file in the sandbox, leaves a process running, and reads the file
    /// back.
    ///
    /// Any call may fail, since workers die and leases end. None may give a wrong answer.
    pub(super) async fn work(&mut self, grant: &Grant) -> Result<(), Error> {
        let Lease { id: lease_id, sandbox_id, template_id, .. } = &grant.lease;
        let signature = format!("{:?}", grant.owner);
        let command = |argv: &[&str]| Some(leasehold_client::command(argv.iter().copied()));

        let read = ReadFileRequest {
            lease_id: lease_id.clone(),
            path: "signature".into(),
            ..Default::default()
        };
        if let Ok(found) = call!(self, files.read_file(read))
            && template_id.is_empty()
            && (grant.lease.origin() != Origin::Resumed || found.content != signature)
        {
            self.report(format!("another's file was in it: {sandbox_id}"));
        }
        let write = WriteFileRequest {
            lease_id: lease_id.clone(),
            path: "signature".into(),
            content: signature.clone().into(),
            ..Default::default()
        };
        call!(self, files.write_file(write))?;
        // The sandbox's id is among its arguments, so that it can be found if it is left.
        let start = StartExecRequest {
            lease_id: lease_id.clone(),
            exec_id: "straggler".into(),
            command: command(&["sh", "-c", "sleep 600; :", sandbox_id]),
            ..Default::default()
        };
        call!(self, execs.start_exec(start))?;
        let run = RunRequest {
            lease_id: lease_id.clone(),
            command: command(&["cat", "signature"]),
            ..Default::default()
        };
        let ran = call!(self, execs.run(run))?;
        if ran.result.is_some_and(|it| matches!(it.exit_code, Some(0 | 1)))
            && ran.stdout != signature
        {
            self.report(format!("a write was lost: {sandbox_id} has {:?}", ran.stdout));
        }
        self.records.jobs.fetch_add(1, Ordering::Relaxed);
        self.sync(&grant.lease).await
    }

    /// Pushes a file, has a command copy it, and pulls the copy. Whatever is cut short is done again.
    async fn sync(&mut self, lease: &Lease) -> Result<(), Error> {
        let (home, mut options) = (scratch(), SyncOptions::default());
        let (project, word) = (home.path().join("project"), &lease.id);
        let (sent, copy) = (format!("sent-{word}"), format!("copy-{word}"));
        options.baseline_dir = Some(home.path().join("baselines"));
        fs::create_dir(&project).unwrap();
        fs::write(project.join(&sent), word).unwrap();

        let (project, options) = (&project, &options);
        let push = |client: Client| async move {
            client.push(word, Push::new(project), options).await.is_ok()
        };
        if !self.with_retries(push).await {
            return Ok(());
        }
        let run = RunRequest {
            lease_id: lease.id.clone(),
            command: Some(leasehold_client::command(["cp", &sent, &copy])),
            ..Default::default()
        };
        match call!(self, execs.run(run))?.result.and_then(|it| it.exit_code) {
            Some(0) => {}
            Some(1) => self.report(format!("a pushed file never arrived: {}", lease.sandbox_id)),
            _ => return Ok(()),
        }
        let pull = |client: Client| async move {
            client.pull(word, project, options).await.is_ok_and(|it| it.is_complete())
        };
        let is_pulled = self.with_retries(pull).await;
        let is_home = |name| fs::read_to_string(project.join(name)).is_ok_and(|it| it == *word);
        if !is_home(&sent) || (is_pulled && !is_home(&copy)) {
            self.report(format!("a pull lost a file: {}", lease.sandbox_id));
        }
        self.records.syncs.fetch_add(is_pulled.into(), Ordering::Relaxed);
        Ok(())
    }

    async fn with_retries<F: Future<Output = bool>>(
        &mut self,
        transfer: impl Fn(Client) -> F,
    ) -> bool {
        for _ in 0..3 {
            if transfer(self.any_client()).await {
                return true;
            }
        }
        false
    }

    fn report(&self, violation: String) {
        self.records.violations.lock().push(violation);
    }
}
