//! Conversions between `google.protobuf.Struct` and JSON.

use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde_json::{Map, Number, Value};

/// Above this, a double no longer holds every integer.
const LARGEST_EXACT_INTEGER: f64 = 9_007_199_254_740_992.0;

/// Converts a `Struct` to a JSON object.
///
/// A `Struct` has only doubles, so whole numbers become integers, which is what a typed config
/// expects. NaN and the infinities become null.
pub fn from_struct(object: Struct) -> Map<String, Value> {
    object.fields.into_iter().map(|(key, value)| (key, from_value(value))).collect()
}

/// Converts a JSON object to a `Struct`.
pub fn to_struct(object: Map<String, Value>) -> Struct {
    Struct { fields: object.into_iter().map(|(key, value)| (key, to_value(value))).collect() }
}

fn from_value(value: prost_types::Value) -> Value {
    match value.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::BoolValue(flag)) => flag.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::NumberValue(n)) if n.fract() == 0.0 && n.abs() <= LARGEST_EXACT_INTEGER => {
            (n as i64).into()
        }
        Some(Kind::NumberValue(n)) => Number::from_f64(n).map_or(Value::Null, Value::Number),
        Some(Kind::ListValue(list)) => list.values.into_iter().map(from_value).collect(),
        Some(Kind::StructValue(object)) => from_struct(object).into(),
    }
}

fn to_value(value: Value) -> prost_types::Value {
    let kind = match value {
        Value::Null => Kind::NullValue(0),
        Value::Bool(flag) => Kind::BoolValue(flag),
        Value::String(text) => Kind::StringValue(text),
        Value::Number(n) => n.as_f64().map_or(Kind::NullValue(0), Kind::NumberValue),
        Value::Array(items) => {
            Kind::ListValue(ListValue { values: items.into_iter().map(to_value).collect() })
        }
        Value::Object(object) => Kind::StructValue(to_struct(object)),
    };
    prost_types::Value { kind: Some(kind) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_survive_the_round_trip_as_integers() {
        let text = r#"{"cpu":2,"list":[-1,0.5,null,true,"x"],"nested":{"big":1e300}}"#;
        let object: Map<String, Value> = serde_json::from_str(text).unwrap();
        let back = from_struct(to_struct(object.clone()));
        assert_eq!(back, object);
        assert!(back["cpu"].is_u64());
    }
}
