//! The user's terminal, if standard input is one.

use std::io;

use leasehold_client::v1::{Command, TerminalSize};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};

/// Puts the terminal back as it was when dropped.
pub(crate) struct ChangedMode(Termios);

impl Drop for ChangedMode {
    fn drop(&mut self) {
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0).ok();
    }
}

fn change_mode(change: impl FnOnce(&mut Termios)) -> Option<ChangedMode> {
    let original = termios::tcgetattr(io::stdin()).ok()?;
    let mut changed = original.clone();
    change(&mut changed);
    termios::tcsetattr(io::stdin(), OptionalActions::Drain, &changed).ok()?;
    Some(ChangedMode(original))
}

/// Passes every key on as it is pressed, Ctrl-C too.
pub(crate) fn raw() -> Option<ChangedMode> {
    change_mode(Termios::make_raw)
}

pub(crate) fn without_echo() -> Option<ChangedMode> {
    change_mode(|mode| {
        mode.local_modes.remove(LocalModes::ECHO);
        mode.local_modes.insert(LocalModes::ECHONL);
    })
}

/// Tells a command what kind of terminal will show its output.
pub(crate) fn pass_on_type(command: &mut Command) {
    if let Ok(term) = std::env::var("TERM") {
        command.env.entry("TERM".into()).or_insert(term);
    }
}

pub(crate) fn size() -> TerminalSize {
    match termios::tcgetwinsize(io::stdin()).or_else(|_| termios::tcgetwinsize(io::stdout())) {
        Ok(size) if size.ws_row > 0 => {
            TerminalSize { rows: size.ws_row.into(), columns: size.ws_col.into() }
        }
        _ => TerminalSize { rows: 24, columns: 80 },
    }
}
