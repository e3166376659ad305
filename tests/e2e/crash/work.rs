//! What callers do in real sandboxes. It shows from the inside whose a sandbox is.

use std::sync::atomic::Ordering;

use leasehold_client::v1::*;
use leasehold_client::{Client, Error};

use super::load::{Caller, Tenure, call};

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
        Ok(())
    }

    fn complain(&self, complaint: String) {
        self.load.complaints.lock().push(complaint);
    }
}
