//! What an edit of an environment means for its account and its sandboxes.

use crate::store::environments::{Revision, Spec, Validation};
use crate::store::revisions::NewRevision;

pub(crate) fn first(spec: Spec, validation: Validation) -> NewRevision {
    NewRevision { number: 1, generation: 1, account_id: None, spec, validation }
}

/// The generation goes up if the new revision would make sandboxes differently.
pub(crate) fn next(old: &Revision, spec: Spec, validation: Validation) -> NewRevision {
    // If the worker cannot name the account, other credentials may lead to another.
    let is_same_place = (&old.spec.provider, &old.spec.config, &old.validation.account)
        == (&spec.provider, &spec.config, &validation.account)
        && (validation.account.is_some() || old.spec.secrets == spec.secrets);
    let is_interchangeable = is_same_place
        && (old.spec.template_id, &old.spec.settings) == (spec.template_id, &spec.settings);
    NewRevision {
        number: old.number + 1,
        generation: old.generation + i32::from(!is_interchangeable),
        account_id: is_same_place.then_some(old.account_id),
        spec,
        validation,
    }
}
