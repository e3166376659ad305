//! The suite's result for one requirement.

use std::fmt;

use serde::Serialize;

/// The verdict on one requirement. It displays as one line.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Line {
    /// The requirement's name, such as `destroy.twice`.
    pub requirement: &'static str,
    /// What the plugin API asks.
    pub rule: &'static str,
    /// Whether the worker did that.
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// Whether a worker met a requirement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// It did.
    Passed,
    /// It did not.
    #[non_exhaustive]
    Failed {
        /// What the rule called for.
        expected: String,
        /// What the worker did instead.
        happened: String,
    },
    /// The requirement does not apply to it.
    #[non_exhaustive]
    Skipped {
        /// Why not.
        reason: String,
    },
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { requirement, rule, outcome } = self;
        let (verdict, detail) = match outcome {
            Outcome::Passed => ("passed", rule.to_string()),
            Outcome::Skipped { reason } => ("skipped", reason.clone()),
            Outcome::Failed { expected, happened } => {
                ("FAILED", format!("Expected {expected}; got {happened}. The rule: {rule}"))
            }
        };
        // Text from a worker must not add lines or terminal escape sequences.
        write!(f, "{verdict:<7}  {requirement:<28}  {}", detail.replace(char::is_control, " "))
    }
}
