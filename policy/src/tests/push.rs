//! `git.push`.

use weir_l7::http::Fields;
use weir_limits::Limits;

use super::{endpoint, file, grant, parse, rest, url};
use crate::Reason::{RefDeletion, RefNotListed};
use crate::Verdict::{Allow, Audit, Deny};
use crate::{Policy, Verdict};

const PATH: &str = "/r.git/git-receive-pack";
const AGENT: &str = "access: full, git: { push: ['refs/heads/agent/**'] }";

/// The verdict on a push of these refs. One that starts with `:` is deleted.
fn push(policy: &Policy, path: &str, refs: &[&str]) -> Verdict {
    let mut body = String::new();
    for name in refs {
        let (new, name) = name.strip_prefix(':').map_or(("1", *name), |name| ("0", name));
        let line = format!("{} {} {name}", "2".repeat(40), new.repeat(40));
        body += &format!("{:04x}{line}", line.len() + 4);
    }
    body += "0000PACK";
    let (grant, target) = (grant(policy, path), url(path).target);
    let head = grant.request("POST", &target, false);
    let rules = grant.push_rules(&target, &head.source).filter(|_| head.verdict == Allow);
    let objection = rules.and_then(|rules| rules.objection(&Fields::default(), body.as_bytes(), &Limits::default()));
    objection.map_or(head.verdict, |(verdict, _)| verdict)
}

#[test]
fn every_ref_must_be_listed_and_a_deletion_needs_its_own_list() {
    let policy = rest(AGENT);
    assert_eq!(push(&policy, PATH, &["refs/heads/agent/a", "refs/heads/agent/b/c"]), Allow);
    for other in ["refs/heads/main", "refs/heads/agent", "refs/heads/agents/a", "refs/tags/agent/a"] {
        assert_eq!(push(&policy, PATH, &["refs/heads/agent/a", other]), Deny(RefNotListed), "{other}");
    }
    assert_eq!(push(&policy, PATH, &[":refs/heads/agent/a"]), Deny(RefDeletion));
    let deleting = rest("access: full, git: { push: [], delete: ['refs/heads/tmp/*'] }");
    assert_eq!(push(&deleting, PATH, &[":refs/heads/tmp/a"]), Allow);
    assert_eq!(push(&deleting, PATH, &["refs/heads/tmp/a"]), Deny(RefNotListed));
    assert_eq!(push(&rest("access: full"), PATH, &[":refs/heads/main"]), Allow);
}

#[test]
fn every_spelling_of_the_path_is_judged() {
    let policy = rest(&format!("allow_encoded_slash: true, {AGENT}"));
    for path in ["/r/git-receive-pac%6b/", "/r/GIT-Receive-Pack?a", "/r%2Fgit-receive-pack", "/r/git-receive-pack;a/."]
    {
        assert_eq!(push(&policy, path, &["refs/heads/main"]), Deny(RefNotListed), "{path}");
    }
    assert_eq!(push(&policy, "/r/git-upload-pack", &["refs/heads/main"]), Allow);
}

#[test]
fn the_list_binds_whatever_else_allows() {
    let common = "host: a.test, port: 443, protocol: rest, enforcement: enforce";
    let wider = format!("{common}, access: full, git: {{ push: ['**'] }}");
    let mut policy = parse(&file(&[&wider, &format!("{common}, path: '/r.git/**', {AGENT}")])).unwrap();
    policy.allow("a.test".parse().unwrap());
    assert_eq!(push(&policy, PATH, &["refs/heads/main"]), Deny(RefNotListed));
    assert_eq!(push(&policy, "/other.git/git-receive-pack", &["refs/heads/main"]), Allow);

    let mut for_git = parse(&file(&[&format!("{common}, {AGENT}")]).replace("/**\"", "/usr/bin/git\"")).unwrap();
    for_git.allow("a.test".parse().unwrap());
    assert_eq!(push(&for_git, PATH, &["refs/heads/main"]), Deny(RefNotListed));
}

#[test]
fn a_push_is_only_audited_where_the_endpoint_says_so() {
    for (setting, expected) in [("", Deny(RefNotListed)), ("enforcement: audit,", Audit(RefNotListed))] {
        let policy = parse(&endpoint(&format!("protocol: rest, {setting} {AGENT}"))).unwrap();
        assert_eq!(push(&policy, PATH, &["refs/heads/main"]), expected);
    }
}
