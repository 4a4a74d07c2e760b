//! The JSON Schema of scenario files. The tables derive theirs; these are the single values'.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::Value;

use crate::format::values::{At, Chance, Choice, Count, Rate, Size, Switch, Texts, Time, Word};
use crate::format::{Exit, file};

/// The JSON Schema of scenario files, for editors.
pub fn schema() -> String {
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(without_null));
    let schema = settings.into_generator().into_root_schema_for::<file::File>();
    format!("{:#}\n", schema.as_value())
}

/// TOML has no null: a key that is optional is simply left out.
fn without_null(schema: &mut Schema) {
    if schema.get("default").is_some() {
        schema.remove("default");
    }
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
    }
    if let Some(Value::Array(choices)) = schema.get_mut("anyOf") {
        choices.retain(|choice| choice["type"] != "null");
    }
}

macro_rules! values {
    ($($name:ident: $schema:tt)*) => {$(
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

values! {
    Size: { "type": ["string", "integer"], "minimum": 0, "examples": ["256 MiB", 4096] }
    Rate: { "type": ["string", "integer"], "minimum": 1, "examples": ["12 GB/s"] }
    Time: { "type": "string", "examples": ["10us", "2s"] }
    Count: { "type": ["integer", "string"], "minimum": 0, "pattern": "^ *[0-9]+ *$" }
    Chance: { "type": ["number", "string"], "minimum": 0, "maximum": 1, "examples": [0.1, "10%"] }
    Switch: { "type": "boolean" }
    Word: { "type": ["string", "integer", "boolean"] }
    Texts: { "type": ["string", "array"], "minLength": 1, "items": { "type": "string", "minLength": 1 } }
    Exit: { "anyOf": [{ "enum": ["success", "failure", "crash"] }, { "type": "integer", "minimum": 0, "maximum": 255 }] }
}

macro_rules! wrappers {
    ($($name:ident)*) => {$(
        impl<T: JsonSchema> JsonSchema for $name<T> {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                T::schema_name()
            }

            fn json_schema(generator: &mut SchemaGenerator) -> Schema {
                generator.subschema_for::<T>()
            }
        }
    )*};
}

wrappers!(At Choice);
