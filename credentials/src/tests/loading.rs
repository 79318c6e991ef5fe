use weir_policy::{Caller, Profile, Verdict};

use super::*;
use crate::provider::profiles::BUILT_IN;

fn sourced(source: &str) -> Start {
    Start { config: format!("{PROVIDER}credentials.KEY = {source}"), ..Start::with("required: true") }
}

#[test]
fn the_built_in_profiles_load_without_warnings() {
    for (name, text) in BUILT_IN {
        let profile = Profile::parse(name, text, &Settings::default()).unwrap();
        assert_eq!((profile.id.as_str(), &profile.warnings[..]), (name, &[][..]));
    }
}

#[tokio::test]
async fn the_provider_flag_needs_no_file_and_opens_the_profiles_endpoints() {
    let names = ["GITHUB_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"];
    let opened = ["anthropic", "aws-s3", "github", "openai"].map(Into::into).into();
    let variables = names.map(|name| (name, SECRET.into())).into();
    let rig = Start { config: String::new(), opened, variables, ..Start::with("") }.load().await;
    assert!(rig.credentials.warnings().is_empty());
    let variables: Vec<_> = rig.credentials.variables().collect();
    assert!(variables.contains(&("GH_TOKEN".into(), "openshell:resolve:env:v1_GH_TOKEN".into())));
    assert!(variables.iter().all(|(name, value)| name != "AWS_SESSION_TOKEN" && !value.contains(SECRET)));
    for (host, path, allowed, bound) in [
        ("api.github.com", "/graphql", true, true),
        ("github.com", "/o/r.git/git-receive-pack", true, true),
        ("github.com", "/o/r.git/info/lfs/objects/batch", true, true),
        ("github.com", "/settings/tokens", false, true),
        ("codeload.github.com", "/", false, false),
        ("b.s3.eu-west-1.amazonaws.com", "/k", true, true),
    ] {
        let to = Authority::parse(host, Some(443)).unwrap();
        let verdict = rig
            .policy
            .evaluate_connection(&to, Caller::Unknown)
            .unwrap()
            .evaluate_request("POST", &get(path, "").target, false)
            .verdict;
        assert_eq!((verdict == Verdict::Allow, rig.credentials.is_bound_to(&to)), (allowed, bound), "{host}{path}");
    }
}

#[tokio::test]
async fn a_configured_provider_opens_nothing_until_the_flag_names_it() {
    for (opened, entry) in [(vec![], None), (vec!["p".into()], Some("_provider_p"))] {
        let mut start = Start { opened, ..Start::with("") };
        start.profile += "\nbinaries: ['/usr/bin/curl', { path: /bin/x }]";
        let grant = start
            .load()
            .await
            .policy
            .evaluate_connection(&Authority::parse("a.test:443", None).unwrap(), Caller::Unchecked);
        assert_eq!(grant.ok().map(|grant| grant.source().entry.to_string()).as_deref(), entry);
    }
}

#[tokio::test]
async fn a_secret_is_one_line_of_bounded_size() {
    for source in ["{ file = 'secret' }", "{ command = ['cat', 'secret'] }"] {
        let start = sourced(source);
        let write = |text: &str| std::fs::write(start.directory.path().join("secret"), text).unwrap();
        for text in ["from-a-file\n".to_owned(), "x".repeat(8192)] {
            write(&text);
            assert_eq!(
                start.load().await.sent("/", &format!("A: {KEY}")).await.unwrap(),
                format!("/ A: {}", text.trim())
            );
        }
        for (text, cause) in [(&*"x".repeat(8193), "credentials.secret_bytes"), ("a\nb", "one line"), (" \n", "empty")]
        {
            write(text);
            start.assert_refused(cause).await;
        }
    }
}

#[tokio::test]
async fn a_command_that_fails_or_hangs_is_named() {
    sourced("{ command = ['false'] }").assert_refused("the output of `false`: it ended with exit status: 1").await;
    sourced("{ command = ['yes'] }").assert_refused("credentials.secret_bytes").await;
    let figures = vec![("credentials.command_wait", "100ms")];
    Start { figures, ..sourced("{ command = ['sleep', '600'] }") }.assert_refused("credentials.command_wait").await;
}

#[tokio::test]
async fn invalid_configuration_fails_to_load_with_its_cause() {
    let plain = || Start::with("required: true");
    let config = |text: &str| Start { config: text.into(), ..plain() };
    let route = |rest: &str| config(&format!("[[inference.route]]\nname = 'r'\nmodel = 'm'\n{rest}"));
    let bound = "{ host: b.test, port: 443, protocol: rest, access: full, credential_binding: { provider: p } }";
    for (start, cause) in [
        (Start { variables: vec![], ..plain() }, "provider `p`: there is no secret: set KEY"),
        (Start { variables: vec![], ..Start::with("") }, "set KEY"),
        (sourced("{ env = 'OTHER' }"), "the variable OTHER: it is not set"),
        (sourced("{ file = '/dev/zero' }"), "not a regular file"),
        (sourced(&format!("'{SECRET}'")), "a secret's source is"),
        (sourced("{ env = 'KEY', file = 'x' }"), "a secret's source is"),
        (config(&format!("{PROVIDER}credentials.KYE = {{ env = 'KEY' }}")), "`KYE` is not in the profile"),
        (
            Start { opened: vec!["gitlab".into()], ..plain() },
            "no profile `gitlab`; name a profile's file, or one of anth",
        ),
        (config(&PROVIDER.replace("p.yaml", "q.yaml")), "cannot read the profile"),
        (config(&PROVIDER.repeat(2)), "same name"),
        (config(&[PROVIDER, &PROVIDER.replace("'p'", "'q'")].concat()), "KEY is also set by the provider `p`"),
        (
            Start { endpoints: "{ host: a.test, port: 443, tls: skip }", ..plain() },
            "line 3 of `mine`, which has no rules",
        ),
        (Start { endpoints: bound, ..plain() }, "has endpoints of its own"),
        (Start { endpoints: bound, ..config("") }, "not attached"),
        (Start::with("auth_style: bearer"), "p.yaml:3:15: error: a credential needs `header_name`"),
        (Start::with("auth_style: path, path_template: /x"), "exactly once"),
        (Start::with("refresh: { strategy: magic }"), "not a value of `strategy`"),
        (Start::with("token_grant: { token_endpoint: 'https://i.test' }"), "needs `workload_api"),
        (Start::with("token_grant: { token_endpoint: 'https://i.test' }, header_name: Host"), "cannot be the header"),
        (
            Start::with("token_grant: { token_endpoint: x, audience_overrides: [{ audience: a }, { audience: b }] }"),
            "neither is more specific",
        ),
        (
            Start {
                profile: "endpoints: [{ host: a.test, port: 1, protocol: rest, access: full, deny_rules: [] }]".into(),
                ..plain()
            },
            "may not be empty",
        ),
        (
            Start { profile: "credentials: [{ name: a }]\nendpoints: [{ host: a.test, port: 1 }]".into(), ..plain() },
            "no rules would apply",
        ),
        (Start { profile: "discovery: { credentials: [a] }".into(), ..plain() }, "has no credential `a`"),
        (route("endpoint = 'mock://x'\nprotocols = ['openai_responses']"), "route `r`: `endpoint` is"),
        (route("endpoint = 'https://x'\nprotocols = ['chat']"), "`protocols` takes"),
    ] {
        start.assert_refused(cause).await;
    }
}

#[tokio::test]
async fn an_unsupported_strategy_is_an_error_only_without_another_source() {
    let mut start = Start::with("required: true, novel: 1, refresh: { strategy: Google-Service-Account-JWT }");
    assert!(start.load().await.credentials.warnings()[0].contains("unknown key `novel`"));
    start.variables.clear();
    start.assert_refused("weir does not run the strategy `google_service_account_jwt`").await;
    start.config += "credentials.key = { command = ['echo', 'from-a-command'] }";
    assert_eq!(start.load().await.sent("/", &format!("A: {KEY}")).await.unwrap(), "/ A: from-a-command");
}

#[tokio::test]
async fn an_unreadable_secret_does_not_affect_the_others_on_reload() {
    let profile =
        format!("credentials: [{{ name: a, env_vars: [KEY] }}, {{ name: b, env_vars: [GONE] }}]\nendpoints: [{REST}]");
    let route = "[[inference.route]]\nname = 'r'\nmodel = 'm'\nendpoint = 'https://m.test'\n\
                 protocols = ['model_discovery']\napi_key.file = 'gone'";
    let config = format!("{PROVIDER}credentials = {{ a.env = 'KEY', b.file = 'gone' }}\n{route}");
    let rig = Start { profile, config, ..Start::with("") }.reload().await;
    let failures: Vec<_> = rig.credentials.failures().iter().map(ToString::to_string).collect();
    assert!(failures[0].starts_with("provider `p`: cannot read") && failures[1].starts_with("inference route `r`"));
    assert_eq!(rig.sent("/", &format!("A: {KEY}")).await, Ok(format!("/ A: {SECRET}")));
    assert_eq!(rig.sent("/", "A: openshell:resolve:env:v1_GONE").await, Err(CredentialError::UnreadableSecret));
    let models = get("/v1/models", "");
    assert_eq!(
        rig.credentials.route_inference(&models).unwrap().upstream_head(&models, true),
        Err(CredentialError::UnreadableSecret)
    );
}

#[tokio::test]
async fn a_file_that_a_command_takes_the_secret_from_is_a_secret_file() {
    let start = sourced("{ command = ['sh', 'get.sh', 'login.json'] }");
    let [script, login] = ["get.sh", "login.json"].map(|name| start.directory.path().join(name));
    std::fs::write(&script, "cut -d= -f2 $1").unwrap();
    std::fs::write(&login, "key=from-a-file").unwrap();
    let credentials = start.load().await.credentials;
    assert!(credentials.trusted_files().contains(&script));
    assert_eq!(credentials.secret_files(), [login]);
}
