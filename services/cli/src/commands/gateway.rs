//! `leasehold gateway`: runs one replica of the gateway.

use anyhow::{Result, ensure};
use leasehold_gateway::Limits;
use leasehold_transport::{Address, ConsoleUrl, PreviewUrl, ServerSecurity};

use crate::interrupts::Interrupts;
use crate::security::Certificates;

pub(super) const DEFAULT_ADDRESS: &str = "127.0.0.1:7421";

#[derive(clap::Args)]
pub(crate) struct Gateway {
    /// Where to listen: HOST:PORT or unix:///PATH
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADDRESS)]
    listen: Address,
    /// The core, as https://HOST:PORT, HOST:PORT or unix:///PATH
    #[arg(long, env = "LEASEHOLD_ADDR", value_name = "ADDR", default_value = super::serve::DEFAULT_ADDRESS)]
    addr: Address,
    /// Where it serves previews, as the core has it. E2B's sandboxes have their host names there too. Put that domain on the Public Suffix List
    #[arg(
        long,
        env = "LEASEHOLD_PREVIEW_URL",
        value_name = "URL",
        default_value = "http://*.localhost"
    )]
    preview_url: PreviewUrl,
    /// Where it serves the console, as the core has it. Use another registrable domain than the previews' [default: no console]
    #[arg(long, env = "LEASEHOLD_CONSOLE_URL", value_name = "URL")]
    console_url: Option<ConsoleUrl>,
    #[command(flatten)]
    certificates: Certificates,
    #[command(flatten)]
    security: ServerSecurity,
    #[command(flatten)]
    limits: Limits,
}

impl Gateway {
    pub(crate) async fn run(self) -> Result<()> {
        ensure!(
            !self.console_url.as_ref().is_some_and(|it| it.is_among(&self.preview_url)),
            "--console-url is in the domain of --preview-url, where sandboxes serve what they like; give it another"
        );
        super::serve::raise_open_file_limit();
        let core = self.certificates.dialer(&self.addr, self.security.allow_plaintext)?;
        let gateway =
            leasehold_gateway::Gateway::new(core, self.preview_url, self.console_url, self.limits)?;
        let (listener, mut interrupts) =
            (self.listen.bind_with(&self.security).await?, Interrupts::catch()?);
        tracing::info!("the gateway listens on {}", listener.address());
        gateway.serve(listener, async { _ = interrupts.next().await }).await;
        Ok(())
    }
}
