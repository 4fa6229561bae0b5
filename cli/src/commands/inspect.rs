//! `vhca inspect`: a running device's objects, and what has gone wrong.

use anyhow::Result;
use serde_json::Value;
use vhca_fabric::Query;

use super::format::{format_findings, format_reports, format_value};
use crate::{
    args::tools::{InspectOptions, Queue, Subject},
    cache::Cache,
    control::Request,
    exit::BadOption,
    named::ClusterFile,
    stream::print,
};

pub(super) fn run(cache: &Cache, options: InspectOptions) -> Result<()> {
    let InspectOptions { name, hca, json, subject } = options;
    let request = request(hca, subject);
    let answer: Value =
        ClusterFile::new(cache, &name)?.connect()?.try_ask(&request)?.map_err(BadOption)?;
    print(&match (&request, answer.as_array()) {
        _ if json => format!("{answer:#}\n"),
        (Request::Findings, _) => format_findings(&answer["reports"])?,
        (Request::Reports { .. } | Request::Waits { .. }, Some(reports)) if !reports.is_empty() => {
            format_reports(reports)
        }
        _ => format_value(&answer, 0),
    })
}

fn request(hca: Option<String>, subject: Option<Subject>) -> Request {
    let query = match subject {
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
        Some(Subject::Errors) => return Request::Reports { hca, breaches: false },
        Some(Subject::Breaches) => return Request::Reports { hca, breaches: true },
        Some(Subject::Waits) => return Request::Waits { hca },
        Some(Subject::Reports) => return Request::Findings,
        Some(Subject::Hosts) => return Request::Hosts,
        Some(Subject::Counters) => return Request::Counters,
    };
    Request::Inspect { hca, query }
}
