//! Counters, and their Prometheus form. No label ever holds a host or anything else that a sandbox chooses.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;
use weir_audit::{Activity, AuditLog, Outcome, Record};
use weir_limits::{Limit, Limits, MeterReading};

use crate::Shared;

const OUTCOMES: [&str; 4] = ["allowed", "violation", "denied", "failed"];

#[derive(Default)]
pub(crate) struct Counters {
    connections: [AtomicU64; OUTCOMES.len()],
    requests: [AtomicU64; OUTCOMES.len()],
    findings: AtomicU64,
    pub(crate) accept_errors: AtomicU64,
    pub(crate) reload_refused: AtomicU64,
    pub(crate) failing_listeners: AtomicU64,
}

impl Counters {
    pub(crate) fn count(&self, record: &Record<'_>) {
        let counters = match record.activity {
            Activity::Request(_) => &self.requests,
            Activity::Open | Activity::Reset => &self.connections,
            Activity::DnsQuery { .. } => return,
            Activity::Finding(..) => {
                self.findings.fetch_add(1, Relaxed);
                return;
            }
        };
        let place = match record.outcome {
            Outcome::Allowed => 0,
            Outcome::Violation => 1,
            Outcome::Denied | Outcome::Suspicious => 2,
            Outcome::Failed => 3,
        };
        counters[place].fetch_add(1, Relaxed);
    }
}

/// What the admin listener reports on.
#[derive(Clone)]
pub(crate) struct Subject {
    pub(crate) limits: Limits,
    pub(crate) supervisor: Option<Arc<Shared>>,
}

impl Subject {
    pub(crate) fn metrics(&self) -> String {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self.clone()));
        let _ = prometheus_text::encode(&mut text, &registry);
        text
    }
}

impl Collector for Subject {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let limits = &self.limits;
        let mut family = |name, help, kind, samples: Vec<_>| family(&mut encoder, name, help, kind, samples);
        let rows =
            |pick: &dyn Fn(Limit) -> u64| Limit::all().map(|row| (Some(("limit", row.id())), pick(row))).collect();
        let readings = |pick: fn(MeterReading) -> u64| rows(&|row| pick(limits.reading(row)));
        let outcomes = |counts: &[AtomicU64]| {
            OUTCOMES
                .iter()
                .zip(counts)
                .map(|(outcome, count)| (Some(("outcome", *outcome)), count.load(Relaxed)))
                .collect()
        };
        let single = |value| vec![(None, value)];

        family("weir_limit_effective", "The figure in force", Gauge, rows(&|row| limits.get(row)))?;
        family("weir_limit_in_use", "What is held now", Gauge, readings(|reading| reading.in_use))?;
        family("weir_limit_peak", "The most that was seen", Gauge, readings(|reading| reading.peak))?;
        family("weir_limit_waiting", "How many wait now", Gauge, readings(|reading| reading.waiting))?;
        family("weir_limit_hits", "How often the limit was hit", Counter, readings(|reading| reading.hits))?;
        let Some(shared @ Shared { counters, log, .. }) = self.supervisor.as_deref() else { return Ok(()) };
        family("weir_connections", "Decisions on connections", Counter, outcomes(&counters.connections))?;
        family("weir_requests", "Decisions on requests", Counter, outcomes(&counters.requests))?;
        family("weir_findings", "Findings of middleware", Counter, single(counters.findings.load(Relaxed)))?;
        family("weir_generation", "Generations that have been in force", Gauge, single(shared.generation_number()))?;
        family(
            "weir_reload_refused",
            "Whether the latest reload was refused",
            Gauge,
            single(counters.reload_refused.load(Relaxed)),
        )?;
        family("weir_accept_errors", "Failed accepts", Counter, single(counters.accept_errors.load(Relaxed)))?;
        family(
            "weir_audit_dropped",
            "Audit records that were lost",
            Counter,
            single(log.as_ref().map_or(0, AuditLog::dropped)),
        )
    }
}

fn family(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    kind: MetricType,
    samples: Vec<(Option<(&str, &str)>, u64)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, kind)?;
    for (label, value) in samples {
        let labels = label.as_slice();
        let mut sample = family.encode_family(&labels)?;
        match kind {
            Counter => sample.encode_counter::<NoLabelSet, _, u64>(&value, None)?,
            _ => sample.encode_gauge(&value)?,
        }
    }
    Ok(())
}

impl fmt::Debug for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Subject")
    }
}
