//! Tests of loading providers: where secrets come from, and which configurations are rejected.

use weir_limits::Settings;
use weir_policy::{Caller, Profile, Verdict};

use super::harness::{
    PLACEHOLDER, PROTECTED, PROVIDER_TABLE, REST_ENDPOINT, SECRET, TestSetup, authority, get,
};
use crate::CredentialError;
use crate::provider::profiles::BUILT_IN;

/// Returns a setup in which `source` is the TOML source of the required credential.
fn with_source(source: &str) -> TestSetup {
    TestSetup {
        config: format!("{PROVIDER_TABLE}credentials.KEY = {source}"),
        ..TestSetup::with_credential("required: true")
    }
}

#[test]
fn the_built_in_profiles_load_without_warnings() {
    for (name, text) in BUILT_IN {
        let profile = Profile::parse(name, text, &Settings::default()).unwrap();
        assert_eq!(
            (profile.id.as_str(), &profile.warnings[..]),
            (name, &[][..])
        );
    }
}

#[tokio::test]
async fn the_provider_flag_needs_no_file_and_opens_the_profiles_endpoints() {
    let names = [
        "GITHUB_TOKEN",
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "OPENAI_API_KEY",
        "ANTHROPIC_API_KEY",
    ];
    let provider_args = ["anthropic", "aws-s3", "github", "openai"]
        .map(Into::into)
        .into();
    let variables = names.map(|name| (name, SECRET.into())).into();
    let harness = TestSetup {
        config: String::new(),
        provider_args,
        variables,
        ..TestSetup::default()
    }
    .load()
    .await;
    assert!(harness.credentials.warnings().is_empty());
    // The profile gives the token's placeholder under both of its names, whichever one was set. The
    // session token is optional and was not set, so it gets no placeholder.
    let variables: Vec<_> = harness.credentials.variables().collect();
    assert!(variables.contains(&(
        "GH_TOKEN".into(),
        "openshell:resolve:env:v1_GH_TOKEN".into()
    )));
    assert!(
        variables
            .iter()
            .all(|(name, value)| name != "AWS_SESSION_TOKEN" && !value.contains(SECRET))
    );
    // On github.com the profile allows POST only for git and LFS. The secret is bound to that host
    // but not to codeload.github.com, which is read-only and whose URLs are presigned.
    for (host, path, allowed, bound) in [
        ("api.github.com", "/graphql", true, true),
        ("github.com", "/o/r.git/git-receive-pack", true, true),
        ("github.com", "/o/r.git/info/lfs/objects/batch", true, true),
        ("github.com", "/settings/tokens", false, true),
        ("codeload.github.com", "/", false, false),
        ("b.s3.eu-west-1.amazonaws.com", "/k", true, true),
    ] {
        let destination = authority(host);
        let grant = harness
            .policy
            .evaluate_connection(&destination, Caller::Unknown)
            .unwrap();
        let websocket_upgrade = false;
        let verdict = grant
            .evaluate_request("POST", &get(path, "").target, websocket_upgrade)
            .verdict;
        assert_eq!(verdict == Verdict::Allow, allowed, "{host}{path}");
        assert_eq!(
            harness.credentials.is_bound_to(&destination),
            bound,
            "{host}{path}"
        );
    }
}

#[tokio::test]
async fn a_configured_provider_opens_nothing_until_the_flag_names_it() {
    // `--provider NAME` adds the profile's endpoints to the policy, as the entry `_provider_NAME`.
    for (provider_args, entry) in [(vec![], None), (vec!["p".into()], Some("_provider_p"))] {
        let mut setup = TestSetup {
            provider_args,
            ..TestSetup::default()
        };
        setup.profile += "\nbinaries: ['/usr/bin/curl', { path: /bin/x }]";
        let harness = setup.load().await;
        let grant = harness
            .policy
            .evaluate_connection(&authority("a.test"), Caller::Unchecked);
        assert_eq!(
            grant
                .ok()
                .map(|grant| grant.source().entry.to_string())
                .as_deref(),
            entry
        );
    }
}

#[tokio::test]
async fn a_secret_is_one_line_of_bounded_size() {
    const MAX_SECRET_BYTES: usize = 8192;
    for source in ["{ file = 'secret' }", "{ command = ['cat', 'secret'] }"] {
        let setup = with_source(source);
        let write =
            |text: &str| std::fs::write(setup.directory.path().join("secret"), text).unwrap();
        for text in ["from-a-file\n".to_owned(), "x".repeat(MAX_SECRET_BYTES)] {
            write(&text);
            assert_eq!(
                setup
                    .load()
                    .await
                    .inject("/", &format!("A: {PLACEHOLDER}"))
                    .await
                    .unwrap(),
                format!("/ A: {}", text.trim())
            );
        }
        let too_long = "x".repeat(MAX_SECRET_BYTES + 1);
        for (text, cause) in [
            (too_long.as_str(), "credentials.secret_bytes"),
            ("a\nb", "one line"),
            (" \n", "empty"),
        ] {
            write(text);
            setup.assert_load_fails(cause).await;
        }
    }
}

#[tokio::test]
async fn a_command_that_fails_or_hangs_is_named() {
    with_source("{ command = ['false'] }")
        .assert_load_fails("the output of `false`: it ended with exit status: 1")
        .await;
    // `yes` prints without end, so it is stopped by the limit on a secret's size.
    with_source("{ command = ['yes'] }")
        .assert_load_fails("credentials.secret_bytes")
        .await;
    let limits = vec![("credentials.command_wait", "100ms")];
    TestSetup {
        limits,
        ..with_source("{ command = ['sleep', '600'] }")
    }
    .assert_load_fails("credentials.command_wait")
    .await;
}

#[tokio::test]
async fn invalid_configuration_fails_to_load_with_its_cause() {
    let valid = || TestSetup::with_credential("required: true");
    let config = |text: &str| TestSetup {
        config: text.into(),
        ..valid()
    };
    let route = |rest: &str| {
        config(&format!(
            "[[inference.route]]\nname = 'r'\nmodel = 'm'\n{rest}"
        ))
    };
    let bound = "{ host: b.test, port: 443, protocol: rest, access: full, \
                 credential_binding: { provider: p } }";
    for (setup, cause) in [
        (TestSetup { variables: vec![], ..valid() }, "provider `p`: there is no secret: set KEY"),
        (TestSetup { variables: vec![], ..TestSetup::default() }, "set KEY"),
        (with_source("{ env = 'OTHER' }"), "the variable OTHER: it is not set"),
        (with_source("{ file = '/dev/zero' }"), "not a regular file"),
        (with_source(&format!("'{SECRET}'")), "a secret's source is"),
        (with_source("{ env = 'KEY', file = 'x' }"), "a secret's source is"),
        (config(&format!("{PROVIDER_TABLE}credentials.KYE = {{ env = 'KEY' }}")), "`KYE` is not in the profile"),
        (
            TestSetup { provider_args: vec!["gitlab".into()], ..valid() },
            "no profile `gitlab`; name a profile's file, or one of anth",
        ),
        (config(&PROVIDER_TABLE.replace("p.yaml", "q.yaml")), "cannot read the profile"),
        (config(&PROVIDER_TABLE.repeat(2)), "same name"),
        (
            config(&[PROVIDER_TABLE, &PROVIDER_TABLE.replace("'p'", "'q'")].concat()),
            "KEY is also set by the provider `p`",
        ),
        (
            TestSetup { endpoints: "{ host: a.test, port: 443, tls: skip }", ..valid() },
            "line 3 of `mine`, which has no rules",
        ),
        (TestSetup { endpoints: bound, ..valid() }, "has endpoints of its own"),
        (TestSetup { endpoints: bound, ..config("") }, "not attached"),
        (TestSetup::with_credential("auth_style: bearer"), "p.yaml:3:15: error: a credential needs `header_name`"),
        (TestSetup::with_credential("auth_style: path, path_template: /x"), "exactly once"),
        (TestSetup::with_credential("refresh: { strategy: magic }"), "not a value of `strategy`"),
        (TestSetup::with_credential("token_grant: { token_endpoint: 'https://i.test' }"), "needs `workload_api"),
        (
            TestSetup::with_credential("token_grant: { token_endpoint: 'https://i.test' }, header_name: Host"),
            "cannot be the header",
        ),
        (
            TestSetup::with_credential(
                "token_grant: { token_endpoint: x, \
                 audience_overrides: [{ audience: a }, { audience: b }] }",
            ),
            "neither is more specific",
        ),
        (
            TestSetup {
                profile: "endpoints: [{ host: a.test, port: 1, protocol: rest, access: full, deny_rules: [] }]".into(),
                ..valid()
            },
            "may not be empty",
        ),
        (
            TestSetup {
                profile: "credentials: [{ name: a }]\nendpoints: [{ host: a.test, port: 1 }]".into(),
                ..valid()
            },
            "no rules would apply",
        ),
        (TestSetup { profile: "discovery: { credentials: [a] }".into(), ..valid() }, "has no credential `a`"),
        (route("endpoint = 'mock://x'\nprotocols = ['openai_responses']"), "route `r`: `endpoint` is"),
        (route("endpoint = 'https://x'\nprotocols = ['chat']"), "`protocols` takes"),
    ] {
        setup.assert_load_fails(cause).await;
    }
}

#[tokio::test]
async fn an_unsupported_strategy_is_an_error_only_without_another_source() {
    // weir knows this strategy's name, in any case and with `-` for `_`, but does not implement it.
    // That does not matter while `KEY` supplies the secret. An unknown key is only a warning.
    let mut setup = TestSetup::with_credential(
        "required: true, novel: 1, refresh: { strategy: Google-Service-Account-JWT }",
    );
    assert!(setup.load().await.credentials.warnings()[0].contains("unknown key `novel`"));
    setup.variables.clear();
    setup
        .assert_load_fails("weir does not run the strategy `google_service_account_jwt`")
        .await;
    setup.config += "credentials.key = { command = ['echo', 'from-a-command'] }";
    assert_eq!(
        setup
            .load()
            .await
            .inject("/", &format!("A: {PLACEHOLDER}"))
            .await
            .unwrap(),
        "/ A: from-a-command"
    );
}

#[tokio::test]
async fn an_unreadable_secret_does_not_affect_the_others_on_reload() {
    let profile = format!(
        "credentials: [{{ name: a, env_vars: [KEY] }}, {{ name: b, env_vars: [GONE] }}]\n\
         endpoints: [{REST_ENDPOINT}]"
    );
    let route = "[[inference.route]]\nname = 'r'\nmodel = 'm'\nendpoint = 'https://m.test'\n\
                 protocols = ['model_discovery']\napi_key.file = 'gone'";
    let config =
        format!("{PROVIDER_TABLE}credentials = {{ a.env = 'KEY', b.file = 'gone' }}\n{route}");
    let harness = TestSetup {
        profile,
        config,
        ..TestSetup::default()
    }
    .reload()
    .await;
    let failures: Vec<_> = harness
        .credentials
        .failures()
        .iter()
        .map(ToString::to_string)
        .collect();
    assert!(
        failures[0].starts_with("provider `p`: cannot read")
            && failures[1].starts_with("inference route `r`")
    );
    assert_eq!(
        harness.inject("/", &format!("A: {PLACEHOLDER}")).await,
        Ok(format!("/ A: {SECRET}"))
    );
    assert_eq!(
        harness
            .inject("/", "A: openshell:resolve:env:v1_GONE")
            .await,
        Err(CredentialError::UnreadableSecret)
    );
    let models = get("/v1/models", "");
    assert_eq!(
        harness
            .credentials
            .route_inference(&models)
            .unwrap()
            .upstream_head(&models, PROTECTED),
        Err(CredentialError::UnreadableSecret)
    );
}

#[tokio::test]
async fn a_file_that_a_command_takes_the_secret_from_is_a_secret_file() {
    let setup = with_source("{ command = ['sh', 'get.sh', 'login.json'] }");
    let [script, login] = ["get.sh", "login.json"].map(|name| setup.directory.path().join(name));
    std::fs::write(&script, "cut -d= -f2 $1").unwrap();
    std::fs::write(&login, "key=from-a-file").unwrap();
    let credentials = setup.load().await.credentials;
    // The sandbox may not change a trusted file, and may not see a secret file. A file that the
    // command names counts as secret if it contains what the command printed.
    assert!(credentials.trusted_files().contains(&script));
    assert_eq!(credentials.secret_files(), [login]);
}
