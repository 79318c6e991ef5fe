//! These tests cover the whole crate, from the text of a file to a decision. This file has their
//! shared helpers.

mod bodies;
mod bounds;
mod decisions;
mod errors;
mod files;
mod globs;
mod properties;
mod push;
mod websocket;

use std::path::PathBuf;

use weir_l7::Url;
use weir_limits::{Limits, Settings};

use crate::{Caller, Decision, Diagnostic, Grant, Policy, Verdict};

const CURL: &str = "/usr/bin/curl";

/// These values of `evaluate_request`'s last argument say whether the request is a WebSocket
/// upgrade.
const UPGRADE: bool = true;
const NO_UPGRADE: bool = false;

/// Loads a policy under the default limits. The error is the text that a user would see.
fn parse(text: &str) -> Result<Policy, String> {
    parse_with_limits(text, &Settings::default())
}

fn parse_with_limits(text: &str, operator: &Settings) -> Result<Policy, String> {
    Policy::parse("p.yaml", text.as_bytes(), operator).map_err(|errors| render(&errors))
}

fn render(diagnostics: &[Diagnostic]) -> String {
    diagnostics
        .iter()
        .map(|diagnostic| format!("{diagnostic}\n"))
        .collect()
}

/// Returns the text of a policy with one entry, `e`, for every program. Its endpoints start on line
/// 6.
fn policy_with_endpoints(endpoints: &[&str]) -> String {
    let endpoints: String = endpoints
        .iter()
        .map(|fields| format!("      - {{ {fields} }}\n"))
        .collect();
    format!(
        "version: 1\nnetwork_policies:\n  e:\n    \
         binaries: [{{ path: \"/**\" }}]\n    endpoints:\n{endpoints}"
    )
}

/// Returns the text of a policy whose one endpoint is a.test:443 with these further fields.
fn policy_with_endpoint(fields: &str) -> String {
    policy_with_endpoints(&[&format!("host: a.test, port: 443, {fields}")])
}

/// Loads a policy whose one endpoint is an enforcing REST endpoint at a.test:443.
fn rest_policy(fields: &str) -> Policy {
    parse(&policy_with_endpoint(&format!(
        "protocol: rest, enforcement: enforce, {fields}"
    )))
    .unwrap()
}

/// Parses a URL. A bare path is taken to be on `https://a.test`.
fn url(text: &str) -> Url {
    let text = if text.starts_with('/') {
        format!("https://a.test{text}")
    } else {
        text.to_owned()
    };
    Url::parse(text.as_bytes(), &Limits::default()).unwrap()
}

/// Evaluates a connection from curl, which must be allowed.
fn grant(policy: &Policy, to: &str) -> Grant {
    policy
        .evaluate_connection(&url(to).authority, Caller::Programs(&[CURL.into()]))
        .unwrap()
}

/// Evaluates the head of a request from curl.
fn decide(policy: &Policy, method: &str, to: &str) -> Decision {
    grant(policy, to).evaluate_request(method, &url(to).target, NO_UPGRADE)
}

/// Returns the verdict on the connection and the request together.
fn verdict_for(policy: &Policy, program: &str, method: &str, to: &str) -> Verdict {
    let Url {
        authority, target, ..
    } = url(to);
    match policy.evaluate_connection(&authority, Caller::Programs(&[PathBuf::from(program)])) {
        Ok(grant) => grant.evaluate_request(method, &target, NO_UPGRADE).verdict,
        Err(denial) => Verdict::Deny(denial.reason),
    }
}

fn verdict(policy: &Policy, method: &str, to: &str) -> Verdict {
    verdict_for(policy, CURL, method, to)
}

/// Asserts that `text` does not load, and that an error mentions `cause`.
#[track_caller]
fn assert_load_error(text: &str, cause: &str) {
    let errors = parse(text).map(drop).expect_err(text);
    assert!(errors.contains(cause), "no `{cause}` in:\n{errors}");
}

/// Generates numbers with SplitMix64, so that a failure can be repeated from its seed.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        usize::try_from((mixed ^ mixed >> 31) % bound as u64).unwrap()
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Joins between `min` and `max` randomly chosen pieces.
    fn join(&mut self, pieces: &[&str], min: usize, max: usize, separator: &str) -> String {
        (0..min + self.below(max - min + 1))
            .map(|_| self.pick(pieces))
            .collect::<Vec<_>>()
            .join(separator)
    }
}
