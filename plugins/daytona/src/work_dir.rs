//! A sandbox's work directory and shell. The directory is found once, and then kept in a label.

use std::time::Duration;

use leasehold_sdk::{Error, Result};

use crate::names::label;
use crate::sandboxes::Sandboxes;
use crate::shell::script_line;
use crate::wire::{Sandbox, printable};

const NAME: &str = "workspace";
const DEFAULT_HOME: &str = "/home/daytona";
const TIMEOUT: Duration = Duration::from_secs(30);
/// Prints the first of its arguments that can be made a writable directory, and then the shell.
/// Startup files may print too, so each answer has a name.
const SCRIPT: &str = r#"for dir; do
    if mkdir -p "$dir" && [ -w "$dir" ]; then
        printf '\nleasehold-dir=%s\nleasehold-shell=%s\n' "$dir" "$(command -v bash || command -v sh)"
        exit
    fi
done
exit 1"#;

impl Sandboxes<'_> {
    /// Makes the work directory, and returns it with the path of the shell.
    pub(crate) async fn make_work_dir(&self, sandbox: &Sandbox) -> Result<(String, String)> {
        let toolbox = self.toolbox(sandbox)?;
        let known = sandbox.label(label::WORK_DIR);
        let candidates = match known {
            Some(dir) => vec![dir.to_owned()],
            None => {
                let parents = toolbox.base_dirs().await?.chain([DEFAULT_HOME.into()]);
                let usable = parents.filter(|it| it.starts_with('/') && printable(it) == *it);
                usable.map(|parent| format!("{}/{NAME}", parent.trim_end_matches('/'))).collect()
            }
        };
        let candidates: Vec<_> = candidates.iter().map(String::as_str).collect();
        let finished = toolbox.execute(&script_line(SCRIPT, &candidates), TIMEOUT).await?;
        let answer = |name| finished.output.lines().find_map(|line| line.strip_prefix(name));
        let found = answer("leasehold-dir=").zip(answer("leasehold-shell="));
        let Some((dir, shell)) = found.filter(|(dir, _)| candidates.contains(dir)) else {
            return Err(Error::bad_config(format!(
                "the image's sh can make none of {} a work directory: {}",
                candidates.join(", "),
                printable(&finished.output)
            )));
        };
        if known.is_none() {
            self.api().add_label(sandbox, label::WORK_DIR, dir).await?;
        }
        Ok((dir.into(), printable(shell)))
    }

    pub(crate) async fn work_dir(&self, sandbox: &Sandbox) -> Result<String> {
        match sandbox.label(label::WORK_DIR) {
            Some(dir) => Ok(dir.into()),
            None => Ok(self.make_work_dir(sandbox).await?.0),
        }
    }
}
