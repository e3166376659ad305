//! What callers do in real sandboxes. It shows from the inside whose a sandbox is.

use std::fs;
use std::sync::atomic::Ordering;

use leasehold_client::v1::*;
use leasehold_client::workspace::{Push, SyncOptions};
use leasehold_client::{Client, Error};

use super::load::{Caller, Tenure, call};
use crate::harness::scratch;

impl Caller {
    /// Signs the sandbox, leaves a process running in it, and reads the signature back.
    ///
    /// Any call may fail, since workers die and leases end. None may give a wrong answer.
    pub(super) async fn work(&mut self, tenure: &Tenure) -> Result<(), Error> {
        let Lease { id: lease_id, sandbox_id, template_id, .. } = &tenure.lease;
        let signature = format!("{:?}", tenure.owner);
        let command = |argv: &[&str]| {
            Some(Command { argv: argv.iter().map(|&it| it.into()).collect(), ..Default::default() })
        };

        let read = ReadFileRequest { lease_id: lease_id.clone(), path: "signature".into() };
        if let Ok(found) = call!(self, files.read_file(read))
            && template_id.is_empty()
            && (tenure.lease.origin() != Origin::Resumed || found.content != signature)
        {
            self.complain(format!("another's file was in it: {sandbox_id}"));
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
            self.complain(format!("a write was lost: {sandbox_id} has {:?}", ran.stdout));
        }
        self.load.jobs.fetch_add(1, Ordering::Relaxed);
        self.sync(&tenure.lease).await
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
        if !self.in_a_few_tries(push).await {
            return Ok(());
        }
        let run = RunRequest {
            lease_id: lease.id.clone(),
            command: Some(leasehold_client::command(["cp", &sent, &copy])),
            ..Default::default()
        };
        match call!(self, execs.run(run))?.result.and_then(|it| it.exit_code) {
            Some(0) => {}
            Some(1) => self.complain(format!("a pushed file never arrived: {}", lease.sandbox_id)),
            _ => return Ok(()),
        }
        let pull = |client: Client| async move {
            client.pull(word, project, options).await.is_ok_and(|it| it.is_complete())
        };
        let is_pulled = self.in_a_few_tries(pull).await;
        let is_home = |name| fs::read_to_string(project.join(name)).is_ok_and(|it| it == *word);
        if !is_home(&sent) || (is_pulled && !is_home(&copy)) {
            self.complain(format!("a pull lost a file: {}", lease.sandbox_id));
        }
        self.load.syncs.fetch_add(is_pulled.into(), Ordering::Relaxed);
        Ok(())
    }

    async fn in_a_few_tries<F: Future<Output = bool>>(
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

    fn complain(&self, complaint: String) {
        self.load.complaints.lock().push(complaint);
    }
}
