//! This fuzz target loads arbitrary bytes as a policy file.

use bytes::Bytes;
use weir_l7::{Authority, Target};
use weir_limits::Settings;
use weir_policy::{Caller, Policy, Verdict};

use crate::{LIMITS, within};

/// Loading may use this much memory. It is generous for a fuzzer's few KiB of input, and YAML
/// aliases must not be able to exceed it.
const MAX_MEMORY_BYTES: usize = 16 << 20;

/// Returns the verdicts on a GET and a POST to each destination that the policy lists.
fn decisions(policy: &Policy) -> Vec<(String, Option<[Verdict; 2]>)> {
    let target = Target::parse(Bytes::from_static(b"/a/b?c=d"), &LIMITS).unwrap();
    let decide = |destination: &str| {
        let grant = policy
            .evaluate_connection(
                &Authority::parse(&destination.replace('*', "x"), None).ok()?,
                Caller::Unchecked,
            )
            .ok()?;
        Some(["GET", "POST"].map(|method| grant.evaluate_request(method, &target, false).verdict))
    };
    policy
        .destinations()
        .into_iter()
        .map(|destination| (destination.clone(), decide(&destination)))
        .collect()
}

/// Checks that the input either gets printable diagnostics, or loads and decides the same way in
/// UTF-16.
pub(crate) fn file(input: &[u8]) {
    let settings = Settings::default();
    let policy = match within(MAX_MEMORY_BYTES, || {
        Policy::parse("fuzz.yaml", input, &settings)
    }) {
        Ok(policy) => policy,
        Err(errors) => {
            assert!(!errors.is_empty());
            for message in errors.iter().map(ToString::to_string) {
                assert!(
                    message.contains("fuzz.yaml")
                        && !message.contains(|c: char| c.is_control() && c != '\n'),
                    "{message}"
                );
            }
            return;
        }
    };

    let text = weir_policy::decode_text("fuzz.yaml", input).unwrap();
    let utf16: Vec<u8> = "\u{feff}"
        .encode_utf16()
        .chain(text.encode_utf16())
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(
        decisions(&Policy::parse("fuzz.yaml", &utf16, &settings).unwrap()),
        decisions(&policy)
    );
}
