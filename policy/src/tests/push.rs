//! These tests cover an endpoint's `git` section, which limits the refs that a push may change.

use weir_l7::http::Fields;
use weir_limits::Limits;

use super::{
    NO_UPGRADE, grant, parse, policy_with_endpoint, policy_with_endpoints, rest_policy, url,
};
use crate::DenyReason::{RefDeletion, RefNotListed};
use crate::Verdict::{Allow, Audit, Deny};
use crate::{Policy, Verdict};

const PUSH_PATH: &str = "/r.git/git-receive-pack";
const AGENT_BRANCHES_ONLY: &str = "access: full, git: { push: ['refs/heads/agent/**'] }";
const OBJECT_ID_DIGITS: usize = 40;

/// Returns the verdict on a push of these refs. A ref that starts with `:` is deleted.
fn push(policy: &Policy, path: &str, refs: &[&str]) -> Verdict {
    let mut body = String::new();
    for name in refs {
        // A command is the old object id, the new one and the ref, as a pkt-line. A new id of zeros
        // deletes the ref.
        let (new_id_digit, name) = match name.strip_prefix(':') {
            Some(deleted) => ("0", deleted),
            None => ("1", *name),
        };
        let line = format!(
            "{} {} {name}",
            "2".repeat(OBJECT_ID_DIGITS),
            new_id_digit.repeat(OBJECT_ID_DIGITS)
        );
        // A pkt-line starts with its length in four hex digits, which count themselves.
        body += &format!("{:04x}{line}", line.len() + 4);
    }
    // A flush packet ends the commands, and the pack file follows.
    body += "0000PACK";

    let grant = grant(policy, path);
    let target = url(path).target;
    let head = grant.evaluate_request("POST", &target, NO_UPGRADE);
    if head.verdict != Allow {
        return head.verdict;
    }
    let rules = grant.push_rules(&target, &head.source);
    let violation = rules
        .and_then(|rules| rules.evaluate(&Fields::default(), body.as_bytes(), &Limits::default()));
    violation.map_or(head.verdict, |(verdict, _)| verdict)
}

#[test]
fn every_ref_must_be_listed_and_a_deletion_needs_its_own_list() {
    let policy = rest_policy(AGENT_BRANCHES_ONLY);
    assert_eq!(
        push(
            &policy,
            PUSH_PATH,
            &["refs/heads/agent/a", "refs/heads/agent/b/c"]
        ),
        Allow
    );
    for other in [
        "refs/heads/main",
        "refs/heads/agent",
        "refs/heads/agents/a",
        "refs/tags/agent/a",
    ] {
        assert_eq!(
            push(&policy, PUSH_PATH, &["refs/heads/agent/a", other]),
            Deny(RefNotListed),
            "{other}"
        );
    }
    assert_eq!(
        push(&policy, PUSH_PATH, &[":refs/heads/agent/a"]),
        Deny(RefDeletion)
    );
    let deleting = rest_policy("access: full, git: { push: [], delete: ['refs/heads/tmp/*'] }");
    assert_eq!(push(&deleting, PUSH_PATH, &[":refs/heads/tmp/a"]), Allow);
    assert_eq!(
        push(&deleting, PUSH_PATH, &["refs/heads/tmp/a"]),
        Deny(RefNotListed)
    );
    // Without a `git` section, a push may change any ref.
    assert_eq!(
        push(
            &rest_policy("access: full"),
            PUSH_PATH,
            &[":refs/heads/main"]
        ),
        Allow
    );
}

#[test]
fn every_spelling_of_the_push_path_is_evaluated() {
    let policy = rest_policy(&format!("allow_encoded_slash: true, {AGENT_BRANCHES_ONLY}"));
    for path in [
        "/r/git-receive-pac%6b/",
        "/r/GIT-Receive-Pack?a",
        "/r%2Fgit-receive-pack",
        "/r/git-receive-pack;a/.",
    ] {
        assert_eq!(
            push(&policy, path, &["refs/heads/main"]),
            Deny(RefNotListed),
            "{path}"
        );
    }
    // This path is a fetch, whose body is not checked for refs.
    assert_eq!(
        push(&policy, "/r/git-upload-pack", &["refs/heads/main"]),
        Allow
    );
}

#[test]
fn the_ref_list_applies_whatever_else_allows_the_request() {
    // A push must satisfy every `git` section that covers its path, so neither the wider endpoint
    // nor `--allow` opens `main` in `r.git`.
    let common = "host: a.test, port: 443, protocol: rest, enforcement: enforce";
    let wider = format!("{common}, access: full, git: {{ push: ['**'] }}");
    let mut policy = parse(&policy_with_endpoints(&[
        &wider,
        &format!("{common}, path: '/r.git/**', {AGENT_BRANCHES_ONLY}"),
    ]))
    .unwrap();
    policy.add_allow_flag("a.test".parse().unwrap());
    assert_eq!(
        push(&policy, PUSH_PATH, &["refs/heads/main"]),
        Deny(RefNotListed)
    );
    assert_eq!(
        push(&policy, "/other.git/git-receive-pack", &["refs/heads/main"]),
        Allow
    );

    // This entry is for git alone. Only the flag allows curl's push, and the list still applies.
    let mut for_git = parse(
        &policy_with_endpoints(&[&format!("{common}, {AGENT_BRANCHES_ONLY}")])
            .replace("/**\"", "/usr/bin/git\""),
    )
    .unwrap();
    for_git.add_allow_flag("a.test".parse().unwrap());
    assert_eq!(
        push(&for_git, PUSH_PATH, &["refs/heads/main"]),
        Deny(RefNotListed)
    );
}

#[test]
fn a_push_is_only_audited_where_the_endpoint_says_so() {
    for (setting, expected) in [
        ("", Deny(RefNotListed)),
        ("enforcement: audit,", Audit(RefNotListed)),
    ] {
        let policy = parse(&policy_with_endpoint(&format!(
            "protocol: rest, {setting} {AGENT_BRANCHES_ONLY}"
        )))
        .unwrap();
        assert_eq!(push(&policy, PUSH_PATH, &["refs/heads/main"]), expected);
    }
}
