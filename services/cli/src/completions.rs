//! `leasehold completions`.

use std::io::Write;

use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "In bash, add to ~/.bashrc: source <(leasehold completions bash)")]
pub(crate) struct Completions {
    /// The shell to write it for
    shell: Shell,
}

impl Completions {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        // The generator panics if it cannot write, as to a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(
            self.shell,
            &mut crate::variables::command(),
            "leasehold",
            &mut script,
        );
        Ok(std::io::stdout().write_all(&script)?)
    }
}
