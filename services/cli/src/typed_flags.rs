//! A group of flags that knows whether any was on the command line.

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, Error, FromArgMatches};

pub(crate) struct Typed<T> {
    pub(crate) flags: T,
    /// The name of one that was typed. Variables do not count, since other commands share them.
    pub(crate) typed: Option<String>,
}

impl<T: Args> FromArgMatches for Typed<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let typed = T::augment_args(Command::default())
            .get_arguments()
            .find(|it| matches.value_source(it.get_id().as_str()) == Some(ValueSource::CommandLine))
            .and_then(|it| it.get_long().map(String::from));
        Ok(Self { flags: T::from_arg_matches(matches)?, typed })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        self.flags.update_from_arg_matches(matches)
    }
}

impl<T: Args> Args for Typed<T> {
    fn augment_args(command: Command) -> Command {
        T::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        T::augment_args_for_update(command)
    }
}
