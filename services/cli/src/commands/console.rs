//! `leasehold console`: prints a link that signs in to the console.

use std::process::ExitCode;

use anyhow::Result;
use leasehold_client::v1::CreateSignInRequest;

use crate::session::{Action, Session, call};

#[derive(clap::Args)]
pub(crate) struct Console {}

impl Action for Console {
    async fn run(self, session: &Session) -> Result<ExitCode> {
        let response = call!(session, sessions.create_sign_in(CreateSignInRequest {}));
        session.report(&response, |it| it.url.clone())
    }
}
