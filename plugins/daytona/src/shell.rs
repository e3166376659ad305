//! Quoting for a sandbox's shell, which may be zsh, bash or any sh.

pub(crate) fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A line that runs a POSIX script in a process of its own. Daytona sources what it is given, so a
/// bare `exit` would end the session, and with no exit code.
pub(crate) fn script_line(script: &str, arguments: &[&str]) -> String {
    let words = [script, "leasehold"].into_iter().chain(arguments.iter().copied());
    words.fold("sh -c".into(), |line, word| format!("{line} {}", quote(word)))
}
