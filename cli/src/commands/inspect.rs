//! `vhca inspect`: a running device's objects, and what has gone wrong.

use anyhow::Result;
use serde_json::Value;
use vhca_hca::Query;

use super::print;
use crate::{
    args::tools::{InspectOptions, Queue, Subject},
    cache::Cache,
    control::Request,
    named::ClusterFile,
    table::table,
};

pub(super) fn run(
    cache: &Cache,
    InspectOptions { name, hca, json, subject }: InspectOptions,
) -> Result<()> {
    let request = match query(subject) {
        Some(query) => Request::Inspect { hca, query },
        None if matches!(subject, Some(Subject::Hosts)) => Request::Hosts,
        None => Request::Reports { hca, breaches: matches!(subject, Some(Subject::Breaches)) },
    };
    let answer: Value = ClusterFile::new(cache, &name)?.connect()?.ask(&request)?;
    print(&match (&request, answer.as_array()) {
        _ if json => format!("{answer:#}\n"),
        (Request::Reports { .. }, Some(reports)) if !reports.is_empty() => format_reports(reports),
        _ => format_value(&answer, 0),
    })
}

/// What to ask an HCA, unless the subject is the whole fabric's.
fn query(subject: Option<Subject>) -> Option<Query> {
    Some(match subject {
        None => Query::Device,
        Some(Subject::Qp { number: Some(qp), send: Some(line), .. }) => Query::Send(qp, line),
        Some(Subject::Qp { number: Some(qp), recv: Some(index), .. }) => Query::Recv(qp, index),
        Some(Subject::Qp { number, .. }) => Query::Qp(number),
        Some(Subject::Cq(Queue { number: Some(cq), entry: Some(index) })) => Query::Cqe(cq, index),
        Some(Subject::Cq(queue)) => Query::Cq(queue.number),
        Some(Subject::Srq(Queue { number: Some(srq), entry: Some(index) })) => {
            Query::SharedRecv(srq, index)
        }
        Some(Subject::Srq(queue)) => Query::Srq(queue.number),
        Some(Subject::Region { key }) => Query::Key(key),
        Some(Subject::Errors | Subject::Breaches | Subject::Hosts) => return None,
    })
}

/// A line for each report.
pub(super) fn format_reports(reports: &[Value]) -> String {
    let line = |report: &Value| {
        let [hca, object, text] = ["hca", "object", "text"].map(|field| plain(&report[field]));
        let rule =
            report["rule"].as_str().map(|rule| format!("strict rule {rule}: ")).unwrap_or_default();
        format!(
            "[{:.3}] {hca}: {rule}{object}: {text}\n",
            report["seconds"].as_f64().unwrap_or_default()
        )
    };
    reports.iter().map(line).collect()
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
