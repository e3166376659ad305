//! `leasehold cp`.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use leasehold_client::workspace::CopyOptions;
use serde_json::json;

use crate::interrupts::Interrupts;
use crate::relay::killed_by;
use crate::session::{Action, Session};
use crate::{output, transfer};

#[derive(clap::Args)]
#[command(
    after_help = "One of the two is LEASE:PATH, where PATH is absolute or starts at the work directory. \
    As with `cp -R`, a copy goes into a directory that exists, DIR/. stands for what DIR holds, and files \
    are overwritten. To merge instead, use push and pull."
)]
pub(crate) struct Copy {
    /// The file or directory to copy
    from: String,
    /// Where to put it
    to: String,
    /// Use this user's rights in the sandbox
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

/// The lease and the path, if it is in a sandbox. A lease's id tells it from a local name with a colon.
fn in_sandbox(text: &str) -> Option<(&str, &str)> {
    text.split_once(':').filter(|(lease, _)| lease.parse::<uuid::Uuid>().is_ok())
}

impl Action for Copy {
    async fn run(self, session: &Session) -> Result<ExitCode> {
        let mut options = CopyOptions::default();
        options.user = self.user.unwrap_or_default();
        let (lease, path, is_upload) = match (in_sandbox(&self.from), in_sandbox(&self.to)) {
            (None, Some((lease, to))) => (lease, to, true),
            (Some((lease, from)), None) => (lease, from, false),
            _ => bail!("exactly one of the two paths must be LEASE:PATH, with a lease's whole id"),
        };
        let (client, _renewal) = (&session.client, session.keep_renewed(lease));
        let copying = async {
            if is_upload {
                return client.upload(lease, Path::new(&self.from), path, &options).await;
            }
            let copy = client.download(lease, path, Path::new(&self.to), &options).await?;
            Ok(copy.display().to_string())
        };
        match transfer::watch("copying", &options.progress, &mut Interrupts::catch()?, copying)
            .await?
        {
            Ok(path) if session.json => output::print(&json!({"path": path}).to_string())?,
            Ok(_) => {}
            Err(signal) => return Ok(killed_by(signal.into()).into()),
        }
        Ok(ExitCode::SUCCESS)
    }
}
