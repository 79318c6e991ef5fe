//! Policy files.

use bytes::Bytes;
use weir_l7::{Authority, Target};
use weir_limits::Settings;
use weir_policy::{Caller, Policy, Verdict};

use crate::{LIMITS, within};

/// A generous sum for a fuzzer's few KiB, which aliases must not be able to multiply past.
const MEMORY: usize = 16 << 20;

/// What a policy says about each destination that it names.
fn decisions(policy: &Policy) -> Vec<(String, Option<[Verdict; 2]>)> {
    let target = Target::parse(Bytes::from_static(b"/a/b?c=d"), &LIMITS).unwrap();
    let decide = |named: &str| {
        let grant = policy
            .evaluate_connection(&Authority::parse(&named.replace('*', "x"), None).ok()?, Caller::Unchecked)
            .ok()?;
        Some(["GET", "POST"].map(|method| grant.evaluate_request(method, &target, false).verdict))
    };
    policy.destinations().into_iter().map(|named| (named.clone(), decide(&named))).collect()
}

pub(crate) fn file(input: &[u8]) {
    let settings = Settings::default();
    let policy = match within(MEMORY, || Policy::parse("fuzz.yaml", input, &settings)) {
        Ok(policy) => policy,
        Err(errors) => {
            assert!(!errors.is_empty());
            for shown in errors.iter().map(ToString::to_string) {
                assert!(
                    shown.contains("fuzz.yaml") && !shown.contains(|c: char| c.is_control() && c != '\n'),
                    "{shown}"
                );
            }
            return;
        }
    };
    // However an editor saves it, it means the same.
    let text = weir_policy::decode_text("fuzz.yaml", input).unwrap();
    let utf16: Vec<u8> = "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    assert_eq!(decisions(&Policy::parse("fuzz.yaml", &utf16, &settings).unwrap()), decisions(&policy));
}
