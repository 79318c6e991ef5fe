//! What the built-in profiles allow and bind, alone and beside a policy.

use weir_policy::{Caller, Verdict};

use super::*;

fn opening(profile: &str, more: &[(&'static str, &str)]) -> Start {
    let keys = ["GH_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"];
    let variables = keys.map(|name| (name, SECRET)).into_iter().chain(more.iter().copied());
    let variables = variables.map(|(name, value)| (name, value.to_owned())).collect();
    Start { config: String::new(), opened: vec![profile.into()], variables, ..Start::with("") }
}

fn authority(host: &str) -> Authority {
    Authority::parse(host, Some(443)).unwrap()
}

impl Rig {
    /// Whether the policy allows a request such as `GET a.test/path`.
    fn allows(&self, request: &str) -> bool {
        let (method, url) = request.split_once(' ').unwrap();
        let (host, path) = url.split_at(url.find('/').unwrap());
        let grant = self.policy.evaluate_connection(&authority(host), Caller::Unchecked);
        grant.is_ok_and(|grant| grant.evaluate_request(method, &get(path, "").target, false).verdict == Verdict::Allow)
    }
}

#[tokio::test]
async fn s3_deletes_nothing_but_an_unfinished_upload() {
    let rig = opening("aws-s3", &[]).load().await;
    for host in ["b.s3.amazonaws.com", "s3.eu-west-1.amazonaws.com", "b.s3.dualstack.eu-west-1.amazonaws.com"] {
        for (method, target, allowed) in [
            ("POST", "/?delete", false),
            ("POST", "/b?x-id=DeleteObjects&%64elete=", false),
            ("DELETE", "/b/k", false),
            ("DELETE", "/b/k?uploadId=", false),
            ("DELETE", "/b/k?uploadId=a&versionId=1", false),
            ("DELETE", "/?uploadId=a&policy", false),
            ("DELETE", "/b/k?uploadId=a.b..%2Fc_d-&x-id=AbortMultipartUpload", true),
            ("POST", "/b/delete?uploads", true),
            ("PUT", "/b/a//../k;1%2F", true),
            ("HEAD", "/b/k", true),
        ] {
            assert_eq!(rig.allows(&format!("{method} {host}{target}")), allowed, "{method} {host}{target}");
        }
    }
}

#[tokio::test]
async fn github_covers_raw_files_gists_logs_and_tags_with_slashes() {
    let rig = opening("github", &[]).load().await;
    for (request, bound) in [
        ("GET raw.githubusercontent.com/o/r/main/README.md", true),
        ("GET gist.githubusercontent.com/o/1/raw/f", true),
        ("POST gist.github.com/1.git/git-upload-pack", true),
        ("GET api.github.com/repos/o/r/releases/tags/cli%2Fv1", true),
        ("GET github.com/o/r/releases/download/cli%2Fv1/a.tgz", true),
        ("GET results-receiver.actions.githubusercontent.com/rest/runs/1/logs", false),
        ("GET productionresultssa19.blob.core.windows.net/actions-results/1", false),
    ] {
        let host = request.split([' ', '/']).nth(1).unwrap();
        assert_eq!((rig.allows(request), rig.credentials.is_bound_to(&authority(host))), (true, bound), "{request}");
    }
    assert!(!rig.allows("GET productionresultssa-mine.blob.core.windows.net/"));
}

#[tokio::test]
async fn a_policys_endpoint_may_overlap_a_profiles() {
    let endpoints = "{ host: api.github.com, port: 443, protocol: rest, enforcement: enforce, \
                       rules: [{ allow: { method: DELETE, path: '/gists/*' } }], \
                       deny_rules: [{ method: POST, path: '/user/**' }] }, \
                     { host: raw.githubusercontent.com, port: 443 }, \
                     { host: codeload.github.com, port: 443, tls: skip }";
    let rig = Start { endpoints, ..opening("github", &[]) }.load().await;
    assert!(rig.allows("DELETE api.github.com/gists/1") && rig.allows("GET api.github.com/user"));
    assert!(!rig.allows("DELETE api.github.com/repos/o/r") && !rig.allows("POST api.github.com/user/keys"));
    assert!(rig.allows("GET raw.githubusercontent.com/o/r") && !rig.allows("PUT raw.githubusercontent.com/o/r"));
    let tunnel = rig.policy.evaluate_connection(&authority("codeload.github.com"), Caller::Unchecked).unwrap();
    assert_eq!(tunnel.connection_mode(), weir_policy::ConnectionMode::Tunnel);

    let endpoints = "{ host: b.s3.amazonaws.com, port: 443, protocol: rest, enforcement: enforce, access: full }";
    let rig = Start { endpoints, ..opening("aws-s3", &[]) }.load().await;
    let grant = rig.policy.evaluate_connection(&authority("b.s3.amazonaws.com"), Caller::Unchecked).unwrap();
    assert!(
        rig.allows("DELETE b.s3.amazonaws.com/k") && grant.credential_rules(&get("/k", "").target).signing.is_some()
    );

    let endpoints = "{ host: api.github.com, port: 443, tls: skip }";
    Start { endpoints, ..opening("github", &[]) }.assert_refused("which has no rules").await;
}

#[tokio::test]
async fn a_key_is_bound_to_the_base_url_in_the_environment() {
    for (profile, variable, own_host) in [
        ("anthropic", "ANTHROPIC_BASE_URL", "api.anthropic.com"),
        ("claude-code", "ANTHROPIC_BASE_URL", "api.anthropic.com"),
        ("openai", "OPENAI_BASE_URL", "api.openai.com"),
        ("codex", "OPENAI_BASE_URL", "api.openai.com"),
        ("github", "GITHUB_API_URL", "api.github.com"),
        ("aws-s3", "AWS_ENDPOINT_URL", "s3.amazonaws.com"),
    ] {
        let url = "https://gateway.test:8443/acme/";
        let rig = opening(profile, &[(variable, url)]).load().await;
        assert!(rig.credentials.variables().any(|pair| pair == (variable.into(), url.into())));
        assert!(rig.allows("POST gateway.test:8443/acme/v1/x") && !rig.allows("POST gateway.test:8443/other/v1/x"));
        assert_eq!(rig.policy.destinations(), ["gateway.test:8443"]);
        assert!(
            rig.credentials.is_bound_to(&authority("gateway.test:8443"))
                && !rig.credentials.is_bound_to(&authority(own_host))
        );

        let usual = opening(profile, &[]).load().await.policy.destinations();
        for url in [format!("https://{own_host}/v1"), String::new()] {
            assert_eq!(opening(profile, &[(variable, &url)]).load().await.policy.destinations(), usual);
        }
    }
    for (url, cause) in [
        ("gateway.test", "must be an http"),
        (&format!("https://me:{SECRET}@gateway.test"), "must be an http"),
        ("https://gateway.test/*", "must be an http"),
        ("http://localhost:4000", "pin a name"),
    ] {
        opening("openai", &[("OPENAI_BASE_URL", url)]).assert_refused(cause).await;
    }
}

#[tokio::test]
async fn the_environment_cannot_redirect_a_key_that_the_operator_keeps_elsewhere() {
    let config = "[[provider]]\nname = 'p'\nprofile = 'openai'\ncredentials.api_key.command = ['echo', 'from-a-vault']";
    let start = Start { config: config.into(), ..opening("p", &[("OPENAI_BASE_URL", "https://gateway.test")]) };
    let rig = start.load().await;
    assert_eq!(rig.policy.destinations(), ["api.openai.com:443"]);
    assert!(rig.credentials.warnings()[0].contains("OPENAI_BASE_URL is ignored"));
}
