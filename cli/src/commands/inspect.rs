//! `vhca inspect`: a running device's objects, and what has gone wrong.

use anyhow::Result;
use serde_json::Value;
use vhca_fabric::Query;

use super::format::{format_reports, format_value};
use crate::{
    args::tools::{InspectOptions, Queue, Subject},
    cache::Cache,
    control::Request,
    exit::BadOption,
    named::ClusterFile,
    stream::print,
};

pub(super) fn run(
    cache: &Cache,
    InspectOptions { name, hca, json, subject }: InspectOptions,
) -> Result<()> {
    let request = match query(subject) {
        Some(query) => Request::Inspect { hca, query },
        None if matches!(subject, Some(Subject::Hosts)) => Request::Hosts,
        None if matches!(subject, Some(Subject::Counters)) => Request::Counters,
        None => Request::Reports { hca, breaches: matches!(subject, Some(Subject::Breaches)) },
    };
    let answer: Value =
        ClusterFile::new(cache, &name)?.connect()?.try_ask(&request)?.map_err(BadOption)?;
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
        Some(Subject::Errors | Subject::Breaches | Subject::Hosts | Subject::Counters) => {
            return None;
        }
    })
}
