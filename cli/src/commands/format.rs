//! A fabric's answers, as text.

use serde::Deserialize;
use serde_json::Value;
use vhca_diagnosis::{Finding, Process};

use crate::{diagnosis::summary, table::table};

/// A line for each report.
pub(super) fn format_reports(reports: &[Value]) -> String {
    let line = |report: &Value| {
        let [hca, object, text] = ["hca", "object", "text"].map(|field| plain(&report[field]));
        let rule =
            report["rule"].as_str().map(|rule| format!("strict rule {rule}: ")).unwrap_or_default();
        let process = Process::deserialize(report).map(|it| format!("{it}: ")).unwrap_or_default();
        format!(
            "[{:.3}] {hca}: {rule}{process}{object}: {text}\n",
            report["seconds"].as_f64().unwrap_or_default()
        )
    };
    reports.iter().map(line).collect()
}

/// The reports of `--check`, each with its count.
pub(super) fn format_findings(findings: &Value) -> serde_json::Result<String> {
    let findings = Vec::<Finding>::deserialize(findings)?;
    let each = findings.iter().map(|finding| format!("{finding}\n{}\n", summary(finding)));
    Ok(if findings.is_empty() { "none\n".into() } else { each.collect() })
}

/// A list becomes a table, and an object a line for each field that has a value.
pub(super) fn format_value(value: &Value, depth: usize) -> String {
    let indent = "  ".repeat(depth);
    match value {
        Value::Array(rows) if rows.is_empty() => format!("{indent}none\n"),
        Value::Array(rows) if rows.iter().any(has_list) => {
            rows.iter().map(|row| format_value(row, depth)).collect()
        }
        Value::Array(rows) => {
            let rows: Vec<_> = rows.iter().filter_map(Value::as_object).collect();
            let titles = rows.first().map(|row| row.keys().cloned().collect::<Vec<_>>());
            let cells: Vec<_> = titles
                .into_iter()
                .chain(rows.iter().map(|row| row.values().map(plain).collect()))
                .collect();
            table(&cells).lines().map(|line| format!("{indent}{line}\n")).collect()
        }
        Value::Object(fields) => {
            let width = fields.keys().map(String::len).max().unwrap_or(0);
            let field = |(name, value): (&String, &Value)| match value {
                Value::Null => String::new(),
                Value::Array(_) | Value::Object(_) => {
                    format!("{indent}{name}\n{}", format_value(value, depth + 1))
                }
                _ => format!("{indent}{name:<width$}  {}\n", plain(value)),
            };
            fields.iter().map(field).collect()
        }
        _ => format!("{indent}{}\n", plain(value)),
    }
}

/// A table has no room for a list in a cell.
fn has_list(row: &Value) -> bool {
    row.as_object().is_some_and(|fields| fields.values().any(Value::is_array))
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "-".into(),
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_in_a_row_gets_a_table_of_its_own() {
        let ports = serde_json::json!([{ "port": 1, "gids": [{ "ip": "10.0.4.100" }] }]);
        let shown = format_value(&ports, 0);
        assert_eq!(
            shown.split_whitespace().collect::<Vec<_>>(),
            ["port", "1", "gids", "ip", "10.0.4.100"]
        );
    }
}
