//! `leasehold provider`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use leasehold_client::v1::*;

use crate::config_file;
use crate::flags::{Paging, all_pages};
use crate::output::table;
use crate::session::{Action, Session};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Register a provider
    #[command(mut_arg("endpoints", |endpoints| endpoints.required(true)))]
    Add(Registration),
    /// Change a provider's endpoints or token
    Update(Registration),
    /// List providers, and whether their workers are ready
    List(Paging),
    /// Remove a provider that nothing needs any more
    Remove {
        /// Its name
        name: String,
    },
}

#[derive(clap::Args)]
pub(crate) struct Registration {
    /// Its name
    name: String,
    /// A worker, as HOST:PORT or unix:///PATH; repeat it for more
    #[arg(long = "endpoint", value_name = "ADDR")]
    endpoints: Vec<String>,
    /// A file with the token that its workers expect; - for standard input
    #[arg(long, value_name = "FILE")]
    worker_token_file: Option<PathBuf>,
}

impl Registration {
    fn token(&self) -> Result<String> {
        let text = self.worker_token_file.as_deref().map(config_file::read_text).transpose()?;
        Ok(text.unwrap_or_default().trim().to_owned())
    }
}

impl Action for Command {
    async fn run(self, session: &Session) -> Result<ExitCode> {
        let mut providers = session.client.providers();
        match self {
            Self::Add(new) => {
                let request = CreateProviderRequest {
                    token: new.token()?,
                    name: new.name,
                    endpoints: new.endpoints,
                };
                let response = providers.create_provider(session.request(request)).await?;
                session.report(response.get_ref(), |it| show(&it.provider))
            }
            Self::Update(new) => {
                let request = UpdateProviderRequest {
                    token: new.token()?,
                    name: new.name,
                    endpoints: new.endpoints,
                    update_mask: None,
                };
                let response = providers.update_provider(session.request(request)).await?;
                session.report(response.get_ref(), |it| show(&it.provider))
            }
            Self::List(paging) => {
                let response = all_pages!(
                    session,
                    paging,
                    providers.list_providers(ListProvidersRequest::default()).providers
                );
                session.report(&response, |it| show(&it.providers))
            }
            Self::Remove { name } => {
                let response = providers
                    .delete_provider(session.request(DeleteProviderRequest { name }))
                    .await?;
                session.report(response.get_ref(), |_| String::new())
            }
        }
    }
}

fn show<'a>(providers: impl IntoIterator<Item = &'a Provider>) -> String {
    let row = |it: &Provider| {
        let state = if it.ready { "ready".into() } else { it.problem.clone() };
        [it.name.clone(), it.endpoints.join(" "), it.worker.clone(), state]
    };
    table(["NAME", "ENDPOINTS", "WORKER", "STATE"], providers.into_iter().map(row))
}
