//! Gives every flag a variable, and parses the command line with them.
//!
//! A flag that names no `LEASEHOLD_` variable itself gets one from its command and its name, so a
//! new flag cannot lack one, and `--wait` of one command never sets that of another.

#[cfg(test)]
mod tests;

use std::env;
use std::ffi::OsStr;

use clap::builder::{BoolishValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Command, CommandFactory, FromArgMatches};

use crate::{Cli, output};

pub(crate) const PREFIX: &str = "LEASEHOLD_";

/// Flags that mean the same in every command that has them, as global ones do.
const UNSCOPED: &[&str] = &["database-url"];

/// The commands as help shows them.
pub(crate) fn command() -> Command {
    map_flags(Cli::command(), PREFIX, describe)
}

/// Exits after help, or with a usage error.
pub(crate) fn parse() -> Cli {
    let matches = map_flags(Cli::command(), PREFIX, resolve).try_get_matches().or_else(|error| {
        // Help must also name the variables that are unset.
        if error.kind() == ErrorKind::DisplayHelp {
            command().try_get_matches()
        } else {
            Err(error)
        }
    });
    matches.and_then(|matches| Cli::from_arg_matches(&matches)).unwrap_or_else(|error| {
        error.print().ok();
        if error.use_stderr() {
            blame_variables(&error.to_string());
        }
        std::process::exit(error.exit_code())
    })
}

/// Passes each flag of each command through `change`, with the name of its variable.
fn map_flags(command: Command, scope: &str, change: fn(Arg, &'static str) -> Arg) -> Command {
    let shout = |name: &str| name.to_uppercase().replace('-', "_");
    command
        .mut_args(|flag| {
            let Some(long) = flag.get_long() else { return flag };
            let name = match declared(&flag) {
                Some(own) if own.starts_with(PREFIX) => own,
                _ if flag.is_global_set() || UNSCOPED.contains(&long) => {
                    PREFIX.to_owned() + &shout(long)
                }
                _ => scope.to_owned() + &shout(long),
            };
            let flag =
                if is_switch(&flag) { flag.value_parser(BoolishValueParser::new()) } else { flag };
            // Any value may be a secret. clap keeps names for the life of the process.
            change(flag.hide_env_values(true), name.leak())
        })
        .mut_subcommands(|inner| {
            let scope = format!("{scope}{}_", shout(inner.get_name()));
            map_flags(inner, &scope, change)
        })
}

fn describe(flag: Arg, variable: &'static str) -> Arg {
    match (conventional(&flag), flag.get_help().map(ToString::to_string)) {
        (Some(other), Some(help)) => flag.help(format!("{help}. {other} is read too")),
        _ => flag,
    }
    .env(variable)
}

/// Leaves a flag only a variable that says something. To clap, one that is empty or `false` would
/// count as the flag being given, and so conflict with other flags or require them.
fn resolve(flag: Arg, variable: &'static str) -> Arg {
    let other = conventional(&flag).map(|name| &*name.leak());
    let mut names = [variable].into_iter().chain(other);
    let Some((name, value)) = names.find_map(|name| Some((name, setting(&flag, name)?))) else {
        return flag.env(None);
    };
    let is_list =
        matches!(flag.get_action(), ArgAction::Append) && flag.get_value_delimiter().is_none();
    match value.into_string() {
        // A delimiter would also split what is on the command line.
        Ok(text) if is_list && text.contains('\n') => {
            let lines = text.leak().lines().filter(|line| !line.is_empty());
            flag.env(None).required(false).default_values(lines)
        }
        _ => flag.env(name),
    }
}

/// A variable's value, unless it is empty or turns a switch off.
fn setting(flag: &Arg, variable: impl AsRef<OsStr>) -> Option<std::ffi::OsString> {
    let is_off = |value: &OsStr| {
        matches!(BoolishValueParser::new().parse_ref(&Command::default(), None, value), Ok(false))
    };
    env::var_os(variable).filter(|value| !(value.is_empty() || is_switch(flag) && is_off(value)))
}

/// clap's errors speak of flags, even of one that nobody typed.
fn blame_variables(error: &str) {
    let complaint = error.split("\nUsage:").next().unwrap_or(error);
    let root = command();
    let (mut command, mut flags) = (&root, Vec::new());
    for word in env::args_os().skip(1) {
        if let Some(inner) = command.find_subcommand(word) {
            flags.extend(inner.get_arguments());
            command = inner;
        }
    }
    let is_named = |long: &str| {
        complaint.split([' ', '\'', '[', '\n']).any(|word| word.strip_prefix("--") == Some(long))
    };
    for flag in flags {
        if let (Some(long), Some(variable)) = (flag.get_long(), flag.get_env())
            && is_named(long)
            && setting(flag, variable).is_some()
        {
            output::note(format_args!("{} is set, and stands for --{long}", variable.display()));
        }
    }
}

fn declared(flag: &Arg) -> Option<String> {
    flag.get_env().map(|name| name.to_string_lossy().into_owned())
}

/// A variable that other programs read too, such as `DATABASE_URL`. Ours wins over it.
fn conventional(flag: &Arg) -> Option<String> {
    declared(flag).filter(|name| !name.starts_with(PREFIX))
}

fn is_switch(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::SetTrue)
}
