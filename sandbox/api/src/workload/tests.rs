//! Tests of the limits and the syntax that a workload must respect.

use super::quantity::{parse_bytes, parse_whole_cpus};
use super::*;

fn with_environment(variables: impl IntoIterator<Item = (String, String)>) -> Workload {
    Workload { environment: variables.into_iter().collect(), ..Workload::default() }
}

#[test]
fn a_workload_is_accepted_at_each_limit_and_rejected_over_it() {
    type WorkloadOfSize = fn(usize) -> Workload;
    let cases: [(_, WorkloadOfSize); 7] = [
        (ENV_ENTRIES, |n| with_environment((0..n).map(|index| (format!("V{index}"), String::new())))),
        (ENV_NAME_BYTES, |n| with_environment([("V".repeat(n), String::new())])),
        (ENV_VALUE_BYTES, |n| with_environment([("V".into(), "x".repeat(n))])),
        (ENV_BYTES, |n| {
            with_environment((0..64).map(|index| (format!("V{index:03}"), "x".repeat((n + index) / 64 - 4))))
        }),
        (IMAGE_BYTES, |n| Workload { image: "x".repeat(n), ..Workload::default() }),
        (RESOURCES_BYTES, |n| Workload { cpu: "1".into(), memory: "1".repeat(n - 1), ..Workload::default() }),
        (DRIVER_CONFIG_BYTES, |n| Workload { driver_config: " ".repeat(n - 2) + "{}", ..Workload::default() }),
    ];
    let limits = Limits::default();
    for (limit, of_size) in cases {
        assert_eq!(of_size(limits.size(limit)).check(&limits), Ok(()), "{limit:?}");
        let rejection = of_size(limits.size(limit) + 1).check(&limits);
        assert!(matches!(rejection, Err(WorkloadError::Limit(_, exceeded)) if exceeded.limit() == limit), "{limit:?}");
    }
}

#[test]
fn malformed_fields_are_rejected() {
    let rejection = |workload: Workload| workload.check(&Limits::default()).unwrap_err();
    for name in ["", "1A", "A-B", "OPENSHELL_X", "é"] {
        assert_eq!(
            rejection(with_environment([(name.into(), String::new())])),
            WorkloadError::InvalidName(name.into())
        );
    }
    assert_eq!(rejection(with_environment([("A".into(), "a\nb".into())])), WorkloadError::InvalidValue("A".into()));
    assert_eq!(rejection(Workload { gpus: Some(0), ..Workload::default() }), WorkloadError::ZeroGpus);
    assert_eq!(
        rejection(Workload { driver_config: "[]".into(), ..Workload::default() }),
        WorkloadError::InvalidDriverConfig
    );
}

#[test]
fn quantities_parse_as_kubernetes_writes_them() {
    let cpus = ["2", "2000m", "2.0", "500m", "1.5", "", "x"].map(parse_whole_cpus);
    assert_eq!(cpus, [Some(2), Some(2), Some(2), None, None, None, None]);
    let sizes = ["512Mi", "1.5Gi", "2G", "1GiB", "100", "1m", "99999999999Ti"].map(parse_bytes);
    assert_eq!(sizes, [Some(512 << 20), Some(3 << 29), Some(2_000_000_000), Some(1 << 30), Some(100), None, None]);
}
