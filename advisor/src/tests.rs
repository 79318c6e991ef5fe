//! An advisor over a real policy, without a supervisor.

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

use crate::{Advisor, MissingRule, OperatorContext, PolicyStore};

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
            pins: vec![(weir_l7::Host::parse("pinned.test").unwrap(), [10, 0, 0, 1].into())],
        }
    }

    fn validate(&self, text: &str) -> Result<(), String> {
        load(text).map(drop)
    }

    fn apply(&self, text: String) -> Pin<Box<dyn Future<Output = Result<(), String>> + Send + '_>> {
        Box::pin(async move { self.validate(&text).map(|()| *self.0.lock().unwrap() = text.into()) })
    }
}

fn load(text: &str) -> Result<Policy, String> {
    let parsed = Policy::parse("policy.yaml", text.as_bytes(), &Settings::default());
    parsed.map_err(|errors| errors.iter().map(|error| format!("{error}\n")).collect())
}

fn new_advisor(policy: &str, limits: &[(&str, &str)]) -> (Advisor, MockPolicyStore) {
    let mut settings = Settings::default();
    limits.iter().for_each(|(id, figure)| settings.set(Layer::Operator, id, figure).unwrap());
    let (advisor, store) =
        (Advisor::new(&Limits::new(&settings)), MockPolicyStore(Arc::new(Mutex::new(policy.into()))));
    advisor.set_policy_store(store.clone());
    (advisor, store)
}

/// `line` is such as `GET a.test/path`, on port 443, and may be followed by header lines.
fn request(line: &str, body: &str) -> (Authority, Request) {
    let (line, fields) = line.split_once('\n').map_or((line, String::new()), |(l, f)| (l, format!("{f}\r\n")));
    let (method, url) = line.split_once(' ').unwrap();
    let (host, path) = url.split_at(url.find('/').unwrap());
    let framing = format!("Content-Type: application/json\r\nContent-Length: {}\r\n", body.len());
    let framing = if body.is_empty() { "" } else { &framing };
    let head = format!("{method} {path} HTTP/1.1\r\nHost: {host}\r\n{fields}{framing}\r\n");
    match RequestHead::parse(&mut HeadScanner::default(), head.as_bytes(), &Limits::default()) {
        Ok(Some((RequestHead::Request(request), _))) => (Authority::parse(host, Some(443)).unwrap(), request),
        _ => panic!("{head}"),
    }
}

fn missing_rule_for(program: &str, entry: Option<&str>, line: &str, body: &str) -> MissingRule {
    let ((to, request), limits) = (request(line, body), Limits::default());
    MissingRule::new(Some(Path::new(program)), &to, entry)
        .with_request(&request, (body.as_bytes(), None), &limits)
        .unwrap()
}

fn missing_rule(line: &str, body: &str) -> MissingRule {
    missing_rule_for("/bin/agent", None, line, body)
}

fn allows(policy: &str, line: &str, body: &str) -> bool {
    let (policy, (to, request)) = (load(policy).unwrap_or_else(|why| panic!("{why}{policy}")), request(line, body));
    let Ok(grant) = policy.evaluate_connection(&to, Caller::Programs(&["/bin/agent".into()])) else { return false };
    let decision = grant.evaluate_request(request.method.as_str(), &request.target, false);
    let body_decision = decision
        .inspection
        .map(|inspection| grant.evaluate_body(&inspection, &request, body.as_bytes(), &Limits::default()));
    decision.verdict == Verdict::Allow
        && body_decision.is_none_or(|body_decision| body_decision.verdict == Verdict::Allow)
}

fn mcp_call(method: &str, tool: &str) -> String {
    let params = format!(r#"{{"name":"{tool}","arguments":{{"text":"hush"}}}}"#);
    format!(r#"{{"jsonrpc":"2.0","id":1,"method":"{method}","params":{params}}}"#)
}
