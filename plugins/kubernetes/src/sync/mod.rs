//! Native sync, with the image's own `tar`. Whatever the script does in the pod, it does with the
//! sandbox's own rights.

mod pack;
mod unpack;

use leasehold_sdk::{Error, ErrorReason, Exit, Result};
use leasehold_workspace::by_script::EXIT_MISSING;

pub(crate) use self::pack::pack;
pub(crate) use self::unpack::unpack;

fn verdict(exit: Exit, complaint: &str) -> Result<()> {
    let (reason, message) = match exit {
        Exit::Code(0) => return Ok(()),
        Exit::Code(EXIT_MISSING) => {
            let path = complaint.trim_start_matches("./");
            (
                ErrorReason::FileNotFound,
                format!("`{path}` does not exist, or lies behind a symlink"),
            )
        }
        Exit::Code(_) if !complaint.is_empty() => (ErrorReason::FileError, complaint.into()),
        exit => (ErrorReason::FileError, format!("the transfer in the pod ended with {exit:?}")),
    };
    Err(Error::new(reason, message))
}
