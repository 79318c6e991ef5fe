//! These tests run an advisor against a real policy, without a supervisor. This file has their
//! shared helpers.

mod asking;
mod editing;
mod learning;
mod proposing;
mod watching;

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use weir_l7::Authority;
use weir_l7::http::{HeadScanner, Request, RequestHead};
use weir_limits::{Layer, Limits, Settings};
use weir_policy::{Caller, Policy, Verdict};

use crate::{Advisor, MissingRule, OperatorContext, PolicyStore, PolicyStoreError};

/// Keeps a policy's text in memory. Clones share the text.
#[derive(Clone)]
struct MockPolicyStore(Arc<Mutex<Arc<str>>>);

impl PolicyStore for MockPolicyStore {
    fn text(&self) -> Arc<str> {
        self.0.lock().unwrap().clone()
    }

    fn file(&self) -> Option<PathBuf> {
        None
    }

    fn operator_context(&self) -> OperatorContext {
        OperatorContext {
            credentials: vec![("work".into(), "*.vault.test".into())],
            pins: vec![(
                weir_l7::Host::parse("pinned.test").unwrap(),
                [10, 0, 0, 1].into(),
            )],
        }
    }

    fn validate(&self, text: &str) -> Result<(), PolicyStoreError> {
        load(text).map(drop)
    }

    fn apply(
        &self,
        text: String,
    ) -> Pin<Box<dyn Future<Output = Result<(), PolicyStoreError>> + Send + '_>> {
        Box::pin(async move {
            self.validate(&text)?;
            *self.0.lock().unwrap() = text.into();
            Ok(())
        })
    }
}

/// Loads a policy. The error holds all of its diagnostics.
fn load(text: &str) -> Result<Policy, PolicyStoreError> {
    let parsed = Policy::parse("policy.yaml", text.as_bytes(), &Settings::default());
    parsed.map_err(|errors| {
        errors
            .iter()
            .map(|error| format!("{error}\n"))
            .collect::<String>()
            .into()
    })
}

/// Creates an advisor for `policy`, with the given limit ids set to the given values.
fn new_advisor(policy: &str, limits: &[(&str, &str)]) -> (Advisor, MockPolicyStore) {
    let mut settings = Settings::default();
    for (id, value) in limits {
        settings.set(Layer::Operator, id, value).unwrap();
    }
    let advisor = Advisor::new(&Limits::new(&settings));
    let store = MockPolicyStore(Arc::new(Mutex::new(policy.into())));
    advisor.set_policy_store(store.clone());
    (advisor, store)
}

/// Builds a request to port 443 from a `line` such as `GET a.test/path`. One header may follow on a
/// second line.
fn request(line: &str, body: &str) -> (Authority, Request) {
    let mut lines = line.lines();
    let (method, url) = lines.next().unwrap().split_once(' ').unwrap();
    let (host, path) = url.split_at(url.find('/').unwrap());

    let mut head = format!("{method} {path} HTTP/1.1\r\nHost: {host}\r\n");
    head.extend(lines.map(|header| format!("{header}\r\n")));
    if !body.is_empty() {
        head += &format!(
            "Content-Type: application/json\r\nContent-Length: {}\r\n",
            body.len()
        );
    }
    head += "\r\n";

    match RequestHead::parse(
        &mut HeadScanner::default(),
        head.as_bytes(),
        &Limits::default(),
    ) {
        Ok(Some((RequestHead::Request(request), _))) => {
            (Authority::parse(host, Some(443)).unwrap(), request)
        }
        _ => panic!("{head}"),
    }
}

/// Describes a denied request from `program`, whose connection `entry` allowed.
fn missing_rule_for(program: &str, entry: Option<&str>, line: &str, body: &str) -> MissingRule {
    let (destination, request) = request(line, body);
    MissingRule::new(Some(Path::new(program)), &destination, entry)
        .with_request(&request, body.as_bytes(), None, &Limits::default())
        .unwrap()
}

/// Describes a denied request from `/bin/agent`.
fn missing_rule(line: &str, body: &str) -> MissingRule {
    missing_rule_for("/bin/agent", None, line, body)
}

/// Returns whether `policy` allows the connection, the head and the body of a request from
/// `/bin/agent`.
fn allows(policy: &str, line: &str, body: &str) -> bool {
    let policy = load(policy).unwrap_or_else(|errors| panic!("{errors}{policy}"));
    let (destination, request) = request(line, body);
    let Ok(grant) =
        policy.evaluate_connection(&destination, Caller::Programs(&["/bin/agent".into()]))
    else {
        return false;
    };

    let is_websocket_upgrade = false;
    let decision = grant.evaluate_request(
        request.method.as_str(),
        &request.target,
        is_websocket_upgrade,
    );
    let allows_body = decision.inspection.is_none_or(|inspection| {
        grant
            .evaluate_body(&inspection, &request, body.as_bytes(), &Limits::default())
            .verdict
            == Verdict::Allow
    });
    decision.verdict == Verdict::Allow && allows_body
}

/// Returns a JSON-RPC call. Its argument `hush` stands for a secret that must not end up in a
/// policy.
fn mcp_call(method: &str, tool: &str) -> String {
    let params = format!(r#"{{"name":"{tool}","arguments":{{"text":"hush"}}}}"#);
    format!(r#"{{"jsonrpc":"2.0","id":1,"method":"{method}","params":{params}}}"#)
}
