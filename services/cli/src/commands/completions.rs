//! `leasehold completions`: prints a shell's completion script.

use std::io::Write;

use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "In bash, add to ~/.bashrc: source <(leasehold completions bash)")]
pub(crate) struct Completions {
    /// The shell to write it for
    shell: Shell,
}

impl Completions {
    pub(crate) fn run(self, mut command: clap::Command) -> anyhow::Result<()> {
        // Buffered, because the generator panics on a write error such as a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "leasehold", &mut script);
        Ok(std::io::stdout().write_all(&script)?)
    }
}
