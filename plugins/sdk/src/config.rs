//! Converts a provider's typed config to and from a protobuf `Struct`.

use leasehold_proto::provider::v1::Violation;
use leasehold_transport::json::{from_struct, to_struct};
use prost_types::Struct;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result};

/// Decodes a config, or names its first invalid field. An absent config is an empty one.
pub(crate) fn decode<C: DeserializeOwned>(config: Option<Struct>) -> Result<C, Violation> {
    let object = Value::Object(from_struct(config.unwrap_or_default()));
    serde_path_to_error::deserialize(object).map_err(|error| Violation {
        field: error.path().iter().next().map(|_| error.path().to_string()).unwrap_or_default(),
        description: error.inner().to_string(),
    })
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Struct> {
    match serde_json::to_value(value) {
        Ok(Value::Object(object)) => Ok(to_struct(object)),
        _ => Err(Error::bad_config("this worker's config type is not a JSON object")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[derive(Debug, serde::Deserialize, Serialize)]
    #[serde(deny_unknown_fields)]
    struct Config {
        resources: Resources,
    }

    #[derive(Debug, serde::Deserialize, Serialize)]
    struct Resources {
        cpu: u32,
    }

    #[test]
    fn a_violation_names_the_field_at_fault() {
        for (config, field) in [
            (json!({"resources": {"cpu": "two"}}), "resources.cpu"),
            (json!({"imgae": "debian"}), "imgae"),
            (json!({}), ""),
        ] {
            assert_eq!(decode::<Config>(encode(&config).ok()).unwrap_err().field, field);
        }
    }
}
