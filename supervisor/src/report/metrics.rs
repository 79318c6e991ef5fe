//! This module renders the metrics in Prometheus's text format.
//!
//! No label ever contains a host or anything else that a sandbox chooses, so the number of series
//! is fixed.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;
use weir_audit::AuditLog;
use weir_limits::{Limit, Limits};

use super::counters::OutcomeCounters;
use super::reporter::Reporter;

/// The sources of the metrics that only a process with a supervisor has.
pub(crate) struct SupervisorMetrics {
    pub(crate) reporter: Arc<Reporter>,
    pub(crate) generation_number: u64,
    pub(crate) accept_errors: u64,
}

/// Renders the metrics of every limit, followed by the supervisor's if there is one.
pub(crate) fn render(limits: &Limits, supervisor: Option<SupervisorMetrics>) -> String {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(MetricsCollector {
        limits: limits.clone(),
        supervisor,
    }));
    let mut text = String::new();
    // Writing to a `String` cannot fail.
    let _ = prometheus_text::encode(&mut text, &registry);
    text
}

struct MetricsCollector {
    limits: Limits,
    supervisor: Option<SupervisorMetrics>,
}

/// One series of a metric.
struct Sample {
    /// The name and value of the series' only label, if it has one.
    label: Option<(&'static str, &'static str)>,
    value: u64,
}

impl Collector for MetricsCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        encode_limits(&mut encoder, &self.limits)?;
        match &self.supervisor {
            Some(supervisor) => encode_supervisor(&mut encoder, supervisor),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for MetricsCollector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MetricsCollector")
    }
}

fn encode_limits(encoder: &mut DescriptorEncoder<'_>, limits: &Limits) -> fmt::Result {
    let mut encode = |name, help, kind, value_of: &dyn Fn(Limit) -> u64| {
        let samples = Limit::all().map(|limit| Sample {
            label: Some(("limit", limit.id())),
            value: value_of(limit),
        });
        encode_metric(encoder, name, help, kind, samples.collect())
    };
    encode(
        "weir_limit_effective",
        "The limit's current value",
        Gauge,
        &|limit| limits.get(limit),
    )?;
    encode(
        "weir_limit_in_use",
        "The amount in use now",
        Gauge,
        &|limit| limits.reading(limit).in_use,
    )?;
    encode(
        "weir_limit_peak",
        "The highest amount seen",
        Gauge,
        &|limit| limits.reading(limit).peak,
    )?;
    encode(
        "weir_limit_waiting",
        "The number of waiters now",
        Gauge,
        &|limit| limits.reading(limit).waiting,
    )?;
    encode(
        "weir_limit_hits",
        "How often the limit was hit",
        Counter,
        &|limit| limits.reading(limit).hits,
    )
}

fn encode_supervisor(
    encoder: &mut DescriptorEncoder<'_>,
    supervisor: &SupervisorMetrics,
) -> fmt::Result {
    let counters = &supervisor.reporter.counters;
    let findings = counters.findings.load(Relaxed);
    let reload_failed = u64::from(counters.last_reload_failed.load(Relaxed));
    let dropped_records = supervisor
        .reporter
        .log
        .as_ref()
        .map_or(0, AuditLog::dropped);

    let mut encode = |name, help, kind, samples| encode_metric(encoder, name, help, kind, samples);
    encode(
        "weir_connections",
        "Decisions on connections",
        Counter,
        by_outcome(&counters.connections),
    )?;
    encode(
        "weir_requests",
        "Decisions on requests",
        Counter,
        by_outcome(&counters.requests),
    )?;
    encode(
        "weir_findings",
        "Findings of middleware",
        Counter,
        unlabelled(findings),
    )?;
    encode(
        "weir_generation",
        "Generations that have been in force",
        Gauge,
        unlabelled(supervisor.generation_number),
    )?;
    encode(
        "weir_reload_refused",
        "Whether the latest reload was refused",
        Gauge,
        unlabelled(reload_failed),
    )?;
    encode(
        "weir_accept_errors",
        "Failed accepts",
        Counter,
        unlabelled(supervisor.accept_errors),
    )?;
    encode(
        "weir_audit_dropped",
        "Audit records that were lost",
        Counter,
        unlabelled(dropped_records),
    )
}

fn by_outcome(counters: &OutcomeCounters) -> Vec<Sample> {
    counters
        .by_label()
        .map(|(outcome, value)| Sample {
            label: Some(("outcome", outcome)),
            value,
        })
        .into()
}

fn unlabelled(value: u64) -> Vec<Sample> {
    vec![Sample { label: None, value }]
}

fn encode_metric(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    kind: MetricType,
    samples: Vec<Sample>,
) -> fmt::Result {
    let mut metric = encoder.encode_descriptor(name, help, None, kind)?;
    for Sample { label, value } in samples {
        let labels = label.as_slice();
        let mut series = metric.encode_family(&labels)?;
        match kind {
            Counter => series.encode_counter::<NoLabelSet, _, u64>(&value, None)?,
            _ => series.encode_gauge(&value)?,
        }
    }
    Ok(())
}
