//! Tests of the limits and the syntax that a workload must respect.

use super::quantity::{parse_bytes, parse_whole_cpus};
use super::*;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn with_environment(variables: impl IntoIterator<Item = (String, String)>) -> Workload {
    Workload {
        environment: variables.into_iter().collect(),
        ..Workload::default()
    }
}

/// Returns a workload whose variables' names and values add up to exactly `total_bytes`.
///
/// The bytes are spread over many variables, so that none of them exceeds the limit on one value.
fn with_environment_bytes(total_bytes: usize) -> Workload {
    const VARIABLES: usize = 64;
    with_environment((0..VARIABLES).map(|index| {
        let name = format!("V{index:03}");
        // The first variables each take one byte of the remainder.
        let variable_bytes = total_bytes / VARIABLES + usize::from(index < total_bytes % VARIABLES);
        let value = "x".repeat(variable_bytes - name.len());
        (name, value)
    }))
}

#[test]
fn a_workload_is_accepted_at_each_limit_and_rejected_over_it() {
    // Each case is a limit, and a function that builds a workload which uses exactly `n` of that
    // limit.
    type WorkloadOfSize = fn(usize) -> Workload;
    let cases: [(_, WorkloadOfSize); 7] = [
        (ENV_ENTRIES, |n| {
            with_environment((0..n).map(|index| (format!("V{index}"), String::new())))
        }),
        (ENV_NAME_BYTES, |n| {
            with_environment([("V".repeat(n), String::new())])
        }),
        (ENV_VALUE_BYTES, |n| {
            with_environment([("V".into(), "x".repeat(n))])
        }),
        (ENV_BYTES, with_environment_bytes),
        (IMAGE_BYTES, |n| Workload {
            image: "x".repeat(n),
            ..Workload::default()
        }),
        // This limit counts the two quantities' texts together.
        (RESOURCES_BYTES, |n| Workload {
            cpu: "1".into(),
            memory: "1".repeat(n - "1".len()),
            ..Workload::default()
        }),
        (DRIVER_CONFIG_BYTES, |n| Workload {
            driver_config: " ".repeat(n - "{}".len()) + "{}",
            ..Workload::default()
        }),
    ];
    let limits = Limits::default();
    for (limit, of_size) in cases {
        assert_eq!(
            of_size(limits.size(limit)).check(&limits),
            Ok(()),
            "{limit:?}"
        );
        let rejection = of_size(limits.size(limit) + 1).check(&limits);
        assert!(
            matches!(rejection, Err(WorkloadError::Limit(_, exceeded)) if exceeded.limit() == limit),
            "{limit:?}"
        );
    }
}

#[test]
fn malformed_fields_are_rejected() {
    let rejection = |workload: Workload| workload.check(&Limits::default()).unwrap_err();
    // A name has only ASCII letters, digits and `_`, and starts with neither a digit nor the
    // reserved prefix `OPENSHELL_`.
    for name in ["", "1A", "A-B", "OPENSHELL_X", "é"] {
        assert_eq!(
            rejection(with_environment([(name.into(), String::new())])),
            WorkloadError::InvalidName(name.into())
        );
    }
    assert_eq!(
        rejection(with_environment([("A".into(), "a\nb".into())])),
        WorkloadError::InvalidValue("A".into())
    );
    assert_eq!(
        rejection(Workload {
            gpus: Some(0),
            ..Workload::default()
        }),
        WorkloadError::ZeroGpus
    );
    // A driver's configuration must be a JSON object.
    assert_eq!(
        rejection(Workload {
            driver_config: "[]".into(),
            ..Workload::default()
        }),
        WorkloadError::InvalidDriverConfig
    );
}

#[test]
fn quantities_parse_as_kubernetes_writes_them() {
    // The suffix `m` means thousandths of a CPU.
    for text in ["2", "2000m", "2.0"] {
        assert_eq!(parse_whole_cpus(text), Some(2), "{text}");
    }
    for fractional_or_malformed in ["500m", "1.5", "", "x"] {
        assert_eq!(
            parse_whole_cpus(fractional_or_malformed),
            None,
            "{fractional_or_malformed}"
        );
    }

    let sizes = [
        ("512Mi", 512 * MIB),
        ("1.5Gi", GIB + GIB / 2),
        ("2G", 2_000_000_000),
        ("1GiB", GIB),
        ("100", 100),
    ];
    for (text, bytes) in sizes {
        assert_eq!(parse_bytes(text), Some(bytes), "{text}");
    }
    assert_eq!(
        parse_bytes("1m"),
        None,
        "a thousandth is not a unit of memory"
    );
    assert_eq!(parse_bytes("99999999999Ti"), None, "it overflows");
}
