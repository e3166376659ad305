//! What a sandbox is made from and with: the acquire's choice, else the environment's, else the
//! provider's default. The environment is the ceiling, and the worker's maximums are above that.

use leasehold_proto::provider::v1::Capability;
use leasehold_settings::{Setting, Settings};

use crate::error::{Error, Reason, Result};
use crate::store::environments::Spec;
use crate::store::placement::Choices;
use crate::store::sourcing::{Kept, Recipe};
use crate::workers::Description;

/// Refuses what the provider would not enforce, and what is more than the environment allows.
pub(crate) fn resolve(spec: &Spec, provider: &Description, choices: &Choices) -> Result<Recipe> {
    let ceiling = spec.settings.or(&provider.default_settings);
    let mut settings = choices.settings.or(&ceiling);
    for Setting { name, capability, .. } in settings.given() {
        provider.require(capability, &format!("enforce the setting `{name}`"))?;
    }
    if choices.template_id.is_some() {
        provider.require(Capability::Templates, "start from a template")?;
    }
    if let Some(Setting { name, value, .. }) = choices.settings.first_above(&ceiling) {
        return Err(Error::invalid(
            name,
            format!(
                "goes beyond the environment's, which is {value}; ask for less, or have an admin run \
                 `leasehold env update --{name}`"
            ),
        ));
    }
    if let Some(image) = &choices.settings.image
        && choices.settings.image != ceiling.image
        && !spec.allowed_images.iter().any(|pattern| pattern.matches(image))
    {
        let remedy = "an admin can add it with `leasehold env update --allow-image`";
        return Err(Error::invalid("image", format!("{image} is not allowed here; {remedy}")));
    }
    if let Some(Setting { name, value, .. }) = settings.first_above(&provider.max_settings) {
        let problem = format!("is more than the provider's worker allows, which is {value}");
        return Err(Error::invalid(name, problem));
    }

    let own_template = spec.template_id.filter(|_| choices.settings.image.is_none());
    let template_id = choices.template_id.or(own_template);
    settings.image.take_if(|_| template_id.is_some());
    Ok(Recipe { template_id, settings })
}

/// A kept sandbox cannot change, and holds someone's work. So an acquire that asks for something else
/// is refused.
pub(crate) fn check_kept(kept: &Kept, choices: &Choices) -> Result<()> {
    let name = match choices.settings.first_not_in(&kept.settings) {
        Some(setting) => setting.name,
        None if choices.template_id.is_some_and(|id| Some(id) != kept.template_id) => "template",
        None => return Ok(()),
    };
    let (id, made_with) = (kept.id, describe(&kept.settings));
    let message = format!(
        "the sandbox under this reuse key has another {name} ({made_with}); resume it without asking \
         for one, use another key, or run `leasehold sandbox destroy {id}`"
    );
    Err(Error::new(Reason::WrongState, message).with("sandbox_id", id))
}

fn describe(settings: &Settings) -> String {
    let given = Vec::from_iter(settings.given().map(|it| format!("{} {}", it.name, it.value)));
    if given.is_empty() { "it has no settings".into() } else { given.join("; ") }
}
