//! Tests of what the built-in profiles allow and bind, both alone and together with a policy.
//!
//! A profile describes a service's endpoints and credentials. It binds its secrets to the hosts
//! that they may be sent to.

use weir_policy::{Caller, Verdict};

use super::harness::{SECRET, TestHarness, TestSetup, authority, get};

/// Returns a setup with `--provider profile` and no operator file. The environment has every
/// built-in profile's key, and `extra_variables`.
fn with_provider_flag(profile: &str, extra_variables: &[(&'static str, &str)]) -> TestSetup {
    let keys = [
        "GH_TOKEN",
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "OPENAI_API_KEY",
        "ANTHROPIC_API_KEY",
    ];
    let variables = keys
        .map(|name| (name, SECRET))
        .into_iter()
        .chain(extra_variables.iter().copied());
    let variables = variables
        .map(|(name, value)| (name, value.to_owned()))
        .collect();
    TestSetup {
        config: String::new(),
        provider_args: vec![profile.into()],
        variables,
        ..TestSetup::default()
    }
}

impl TestHarness {
    /// Returns whether the policy allows a request such as `GET a.test/path`.
    fn allows(&self, request: &str) -> bool {
        let (method, url) = request.split_once(' ').unwrap();
        let (host, path) = url.split_at(url.find('/').unwrap());
        let Ok(grant) = self
            .policy
            .evaluate_connection(&authority(host), Caller::Unchecked)
        else {
            return false;
        };
        let websocket_upgrade = false;
        grant
            .evaluate_request(method, &get(path, "").target, websocket_upgrade)
            .verdict
            == Verdict::Allow
    }
}

#[tokio::test]
async fn s3_deletes_nothing_but_an_unfinished_upload() {
    let harness = with_provider_flag("aws-s3", &[]).load().await;
    for host in [
        "b.s3.amazonaws.com",
        "s3.eu-west-1.amazonaws.com",
        "b.s3.dualstack.eu-west-1.amazonaws.com",
    ] {
        for (method, target, allowed) in [
            // `POST ?delete` is S3's DeleteObjects, however the name is encoded.
            ("POST", "/?delete", false),
            ("POST", "/b?x-id=DeleteObjects&%64elete=", false),
            // A DELETE needs a non-empty `uploadId`, and no parameter that selects another
            // operation.
            ("DELETE", "/b/k", false),
            ("DELETE", "/b/k?uploadId=", false),
            ("DELETE", "/b/k?uploadId=a&versionId=1", false),
            ("DELETE", "/?uploadId=a&policy", false),
            (
                "DELETE",
                "/b/k?uploadId=a.b..%2Fc_d-&x-id=AbortMultipartUpload",
                true,
            ),
            // No rule looks at the path, which is an object's key and may contain anything.
            ("POST", "/b/delete?uploads", true),
            ("PUT", "/b/a//../k;1%2F", true),
            ("HEAD", "/b/k", true),
        ] {
            assert_eq!(
                harness.allows(&format!("{method} {host}{target}")),
                allowed,
                "{method} {host}{target}"
            );
        }
    }
}

#[tokio::test]
async fn github_covers_raw_files_gists_logs_and_tags_with_slashes() {
    let harness = with_provider_flag("github", &[]).load().await;
    // Every request here is allowed. The token is not bound to the hosts of Actions' logs.
    for (request, bound) in [
        ("GET raw.githubusercontent.com/o/r/main/README.md", true),
        ("GET gist.githubusercontent.com/o/1/raw/f", true),
        ("POST gist.github.com/1.git/git-upload-pack", true),
        ("GET api.github.com/repos/o/r/releases/tags/cli%2Fv1", true),
        ("GET github.com/o/r/releases/download/cli%2Fv1/a.tgz", true),
        (
            "GET results-receiver.actions.githubusercontent.com/rest/runs/1/logs",
            false,
        ),
        (
            "GET productionresultssa19.blob.core.windows.net/actions-results/1",
            false,
        ),
    ] {
        let host = request.split([' ', '/']).nth(1).unwrap();
        assert_eq!(
            (
                harness.allows(request),
                harness.credentials.is_bound_to(&authority(host))
            ),
            (true, bound),
            "{request}"
        );
    }
    // Anyone can register a storage account, so the profile lists GitHub's one by one.
    assert!(!harness.allows("GET productionresultssa-mine.blob.core.windows.net/"));
}

#[tokio::test]
async fn a_policys_endpoint_may_overlap_a_profiles() {
    // Where endpoints overlap, the allow and deny rules of both apply, and the policy's settings
    // such as `tls` win. The profile itself allows no DELETE, and only reads of raw files.
    let endpoints = "{ host: api.github.com, port: 443, protocol: rest, enforcement: enforce, \
                       rules: [{ allow: { method: DELETE, path: '/gists/*' } }], \
                       deny_rules: [{ method: POST, path: '/user/**' }] }, \
                     { host: raw.githubusercontent.com, port: 443 }, \
                     { host: codeload.github.com, port: 443, tls: skip }";
    let harness = TestSetup {
        endpoints,
        ..with_provider_flag("github", &[])
    }
    .load()
    .await;
    assert!(
        harness.allows("DELETE api.github.com/gists/1")
            && harness.allows("GET api.github.com/user")
    );
    assert!(
        !harness.allows("DELETE api.github.com/repos/o/r")
            && !harness.allows("POST api.github.com/user/keys")
    );
    assert!(
        harness.allows("GET raw.githubusercontent.com/o/r")
            && !harness.allows("PUT raw.githubusercontent.com/o/r")
    );
    let tunnel = harness
        .policy
        .evaluate_connection(&authority("codeload.github.com"), Caller::Unchecked)
        .unwrap();
    assert_eq!(
        tunnel.connection_mode(),
        weir_policy::ConnectionMode::Tunnel
    );

    // The policy can allow more than the profile does, and the request is still signed.
    let endpoints = "{ host: b.s3.amazonaws.com, port: 443, protocol: rest, \
                     enforcement: enforce, access: full }";
    let harness = TestSetup {
        endpoints,
        ..with_provider_flag("aws-s3", &[])
    }
    .load()
    .await;
    let grant = harness
        .policy
        .evaluate_connection(&authority("b.s3.amazonaws.com"), Caller::Unchecked)
        .unwrap();
    assert!(
        harness.allows("DELETE b.s3.amazonaws.com/k")
            && grant
                .credential_rules(&get("/k", "").target)
                .signing
                .is_some()
    );

    // weir cannot inspect a tunnel, so `tls: skip` is rejected on a host that the token is bound
    // to. It was accepted above because codeload.github.com gets no token.
    let endpoints = "{ host: api.github.com, port: 443, tls: skip }";
    TestSetup {
        endpoints,
        ..with_provider_flag("github", &[])
    }
    .assert_load_fails("which has no rules")
    .await;
}

#[tokio::test]
async fn a_key_is_bound_to_the_base_url_in_the_environment() {
    for (profile, variable, default_host) in [
        ("anthropic", "ANTHROPIC_BASE_URL", "api.anthropic.com"),
        ("claude-code", "ANTHROPIC_BASE_URL", "api.anthropic.com"),
        ("openai", "OPENAI_BASE_URL", "api.openai.com"),
        ("codex", "OPENAI_BASE_URL", "api.openai.com"),
        ("github", "GITHUB_API_URL", "api.github.com"),
        ("aws-s3", "AWS_ENDPOINT_URL", "s3.amazonaws.com"),
    ] {
        let url = "https://gateway.test:8443/acme/";
        let harness = with_provider_flag(profile, &[(variable, url)]).load().await;
        assert!(
            harness
                .credentials
                .variables()
                .any(|pair| pair == (variable.into(), url.into()))
        );
        assert!(
            harness.allows("POST gateway.test:8443/acme/v1/x")
                && !harness.allows("POST gateway.test:8443/other/v1/x")
        );
        assert_eq!(harness.policy.destinations(), ["gateway.test:8443"]);
        assert!(
            harness
                .credentials
                .is_bound_to(&authority("gateway.test:8443"))
                && !harness.credentials.is_bound_to(&authority(default_host))
        );

        // A base URL that is empty, or that names the default host, changes nothing.
        let default_destinations = with_provider_flag(profile, &[])
            .load()
            .await
            .policy
            .destinations();
        for url in [format!("https://{default_host}/v1"), String::new()] {
            assert_eq!(
                with_provider_flag(profile, &[(variable, &url)])
                    .load()
                    .await
                    .policy
                    .destinations(),
                default_destinations
            );
        }
    }
    // A base URL needs a scheme, and may have no login or wildcard. Inside a sandbox, localhost
    // would be the sandbox itself.
    for (url, cause) in [
        ("gateway.test", "must be an http"),
        (
            &format!("https://me:{SECRET}@gateway.test"),
            "must be an http",
        ),
        ("https://gateway.test/*", "must be an http"),
        ("http://localhost:4000", "pin a name"),
    ] {
        with_provider_flag("openai", &[("OPENAI_BASE_URL", url)])
            .assert_load_fails(cause)
            .await;
    }
}

#[tokio::test]
async fn the_environment_cannot_redirect_a_key_that_the_operator_keeps_elsewhere() {
    let config = "[[provider]]\nname = 'p'\nprofile = 'openai'\n\
                  credentials.api_key.command = ['echo', 'from-a-vault']";
    let setup = TestSetup {
        config: config.into(),
        ..with_provider_flag("p", &[("OPENAI_BASE_URL", "https://gateway.test")])
    };
    let harness = setup.load().await;
    assert_eq!(harness.policy.destinations(), ["api.openai.com:443"]);
    assert!(harness.credentials.warnings()[0].contains("OPENAI_BASE_URL is ignored"));
}
