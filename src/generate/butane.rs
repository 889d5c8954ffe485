//! Butane configs: Ignition's content as readable YAML. Typhoon takes these as snippets.

use super::{Install, ignition};
use serde_json::{Value, json};

pub fn render(install: &Install) -> String {
    let sections = ignition::sections(install, |text| json!({"inline": text}));
    format!("variant: flatcar\nversion: 1.0.0{}\n", yaml(&sections, ""))
}

/// The text that follows `KEY:`. Strings of several lines are our own files; any other is quoted as in JSON.
fn yaml(value: &Value, indent: &str) -> String {
    let deeper = format!("{indent}  ");
    match value {
        Value::Object(map) => {
            map.iter().map(|(key, value)| format!("\n{indent}{key}:{}", yaml(value, &deeper))).collect()
        }
        Value::Array(items) => {
            items.iter().map(|item| format!("\n{indent}- {}", yaml(item, &deeper).trim_start())).collect()
        }
        Value::String(text) if text.ends_with('\n') => {
            text.lines().fold(" |".to_owned(), |block, line| format!("{block}\n{indent}{line}"))
        }
        scalar => format!(" {scalar}"),
    }
}
