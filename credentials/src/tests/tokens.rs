//! Tests of fetching, caching and rotating OAuth tokens, against a mock issuer and on a paused
//! clock.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use weir_limits::{Limits, Settings};
use weir_policy::Profile;

use super::harness::{PLACEHOLDER, PROVIDER_TABLE, REST_ENDPOINT, TestHarness, TestSetup};
use crate::token::request::TokenRequest;
use crate::{CredentialError, TokenError};

/// The time after which a token without `expires_in` has certainly left the cache.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(300);

/// Returns a setup whose credential has this refresh strategy, with `extra_keys` beside it. The
/// client is `me`, its secret is `a b`, and the first refresh token is `r0`.
fn with_strategy(strategy: &str, extra_keys: &str) -> TestSetup {
    let refresh = format!(
        "refresh: {{ strategy: {strategy}, \
         token_url: 'http://127.0.0.1:1/t', {extra_keys} }}"
    );
    let material = "client_id = 'me'\n\
                    material = { client_secret.env = 'KEY', refresh_token.env = 'FIRST' }";
    TestSetup {
        config: format!("{PROVIDER_TABLE}{material}"),
        variables: vec![("KEY", "a b".into()), ("FIRST", "r0".into())],
        ..TestSetup::with_credential(&refresh)
    }
}

fn client_credentials(extra_keys: &str) -> TestSetup {
    with_strategy("oauth2_client_credentials", extra_keys)
}

/// Returns a setup whose issuer gives the access token `aN` and the refresh token `rN` for the Nth
/// of `count` requests.
fn rotating_tokens(count: usize) -> TestSetup {
    let setup = with_strategy("oauth2_refresh_token", "");
    for n in 1..=count {
        setup.issuer.queue_json(&format!(
            r#"{{"access_token":"a{n}","refresh_token":"r{n}"}}"#
        ));
    }
    setup
}

impl TestHarness {
    /// Returns the token that is injected for the placeholder.
    async fn token(&self) -> Result<String, CredentialError> {
        Ok(self
            .inject("/", &format!("A: {PLACEHOLDER}"))
            .await?
            .replace("/ A: ", ""))
    }
}

/// Returns the id of the limit that a fetch exceeded.
fn exceeded_limit(outcome: Result<String, CredentialError>) -> &'static str {
    match outcome {
        Err(CredentialError::Token(TokenError::Limit(exceeded))) => exceeded.limit().id(),
        other => panic!("{other:?}"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_is_cached_no_longer_than_any_of_its_limits() {
    // By default, a token without `expires_in` lives for 300 seconds, none lives for more than
    // 3600, and each is renewed 30 seconds early. Even a token that has expired is cached for a
    // second after the issuer's second of delay.
    for (profile, expires_in, seconds) in [
        ("", "null", 270),
        ("", "100", 70),
        ("", "\"100\"", 70),
        ("", "86400", 3570),
        ("", "18446744073709551615", 3570),
        ("", "5", 2),
        ("max_lifetime_seconds: 60", "100", 60),
        ("max_lifetime_seconds: 86400", "86400", 3570),
        ("refresh_before_seconds: 300", "3600", 3300),
        // A profile's margin replaces the 30 seconds, but takes at most half of the lifetime.
        ("refresh_before_seconds: 300", "200", 100),
    ] {
        let setup = client_credentials(profile);
        for token in ["one", "two"] {
            setup.issuer.queue_json(&format!(
                r#"{{"access_token":"{token}","expires_in":{expires_in}}}"#
            ));
        }
        let harness = setup.load().await;
        let started = Instant::now();
        for (after, token) in [
            (0, "one"),
            (seconds * 1000 - 1, "one"),
            (seconds * 1000, "two"),
        ] {
            tokio::time::sleep_until(started + Duration::from_millis(after)).await;
            assert_eq!(
                harness.token().await.unwrap(),
                token,
                "{profile} {expires_in}"
            );
        }
    }
}

#[test]
fn a_grants_cache_ttl_can_only_shorten_a_tokens_lifetime() {
    // The issuer's lifetime is capped at 3600 seconds, and shortened by 30. A `cache_ttl` of 0
    // means that there is none.
    for (cache_ttl, expires_in, seconds) in [
        (0, 100, 70),
        (10, 100, 10),
        (500, 100, 70),
        (86_400, 86_400, 3570),
    ] {
        let text = format!(
            "id: p\ndisplay_name: P\nendpoints: [{REST_ENDPOINT}]\n\
             credentials: [{{ name: k, token_grant: {{ \
             token_endpoint: 'https://i.test', cache_ttl_seconds: {cache_ttl} }} }}]"
        );
        let profile = Profile::parse("p", &text, &Settings::default()).unwrap();
        let grant = profile.credentials[0].token_grant.as_ref().unwrap();
        let limits = Limits::default();
        let request =
            TokenRequest::for_grant(grant, &grant.audiences[0], Path::new("/s"), &limits).unwrap();
        assert_eq!(
            request.cache_lifetime(Some(expires_in), &limits),
            Duration::from_secs(seconds)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn one_fetch_serves_many_waiters_within_its_deadline() {
    let setup = client_credentials("scopes: [a, b]");
    let harness = setup.load().await;
    let started = Instant::now();
    let late_waiter = async || {
        sleep(Duration::from_secs(20)).await;
        harness.token().await
    };
    // No response is queued, so both waiters fail when the first one's 30 seconds are over.
    let (first, second) = tokio::join!(harness.token(), late_waiter());
    assert_eq!(
        (
            exceeded_limit(first),
            exceeded_limit(second),
            started.elapsed().as_secs()
        ),
        ("tokens.request", "tokens.request", 30)
    );

    // The failure is cached for a second.
    setup.issuer.queue_json(r#"{"access_token":"one"}"#);
    assert_eq!(exceeded_limit(harness.token().await), "tokens.request");
    sleep(Duration::from_secs(1)).await;
    let tokens = tokio::join!(harness.token(), harness.token(), harness.token());
    assert_eq!(<[_; 3]>::from(tokens).map(Result::unwrap), ["one"; 3]);
    // There were two fetches in all: the one that timed out, and one for the last three waiters.
    assert_eq!(
        setup.issuer.forms(),
        ["grant_type=client_credentials&client_id=me&scope=a%20b&client_secret=a%20b"; 2]
    );
}

#[tokio::test(start_paused = true)]
async fn an_invalid_token_response_gives_a_typed_error() {
    let token_from_response = async |response: String| {
        let setup = client_credentials("");
        setup.issuer.queue_response(response);
        setup.load().await.token().await
    };
    let json = r#"{"access_token":"one"}"#;
    let padded = |body_length: usize| {
        format!(
            "HTTP/1.1 200 OK\r\n\r\n{json}{}",
            " ".repeat(body_length - json.len())
        )
    };
    // `tokens.reply_bytes` is 64 KiB by default.
    assert_eq!(token_from_response(padded(65_536)).await.unwrap(), "one");
    assert_eq!(
        exceeded_limit(token_from_response(padded(65_537)).await),
        "tokens.reply_bytes"
    );
    for (response, error) in [
        // A redirect is not followed.
        (
            "HTTP/1.1 302 Found\r\nLocation: /x\r\n\r\n",
            TokenError::Status(302),
        ),
        ("HTTP/1.1 200 OK\r\n\r\n<html>", TokenError::Malformed),
        // A line break in a token would start another header.
        (
            "HTTP/1.1 200 OK\r\n\r\n{\"access_token\":\"a\\r\\nB: c\"}",
            TokenError::Malformed,
        ),
        (
            "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{\"access_token\":\"a\"}",
            TokenError::Malformed,
        ),
    ] {
        assert_eq!(
            token_from_response(response.into()).await,
            Err(error.into())
        );
    }
    // A token endpoint may use plain HTTP only on loopback or as a Kubernetes service.
    let cleartext = TestSetup {
        profile: client_credentials("")
            .profile
            .replace("127.0.0.1", "i.test"),
        ..client_credentials("")
    };
    cleartext
        .assert_load_fails("a token endpoint is an https:// URL")
        .await;
    TestSetup {
        config: format!("{PROVIDER_TABLE}client_id = 'me'"),
        ..client_credentials("")
    }
    .assert_load_fails("`material.client_secret`")
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_least_recently_used_token_is_evicted() {
    let credential = |name| {
        format!(
            "{{ name: {name}, env_vars: [{name}], refresh: {{ \
             strategy: oauth2_client_credentials, token_url: 'http://127.0.0.1:1/{name}' }} }}"
        )
    };
    let profile = format!(
        "credentials: [{}]\nendpoints: [{REST_ENDPOINT}]",
        ["A", "B", "C"].map(credential).join(", ")
    );
    let setup = TestSetup {
        profile,
        limits: vec![("tokens.cache_entries", "2")],
        ..client_credentials("")
    };
    let harness = setup.load().await;
    // Each case has the number of fetches so far. C evicts B, because A was used more recently.
    for (name, fetches) in [("A", 1), ("B", 2), ("A", 2), ("C", 3), ("A", 3), ("B", 4)] {
        setup.issuer.queue_json(r#"{"access_token":"t"}"#);
        harness
            .inject("/", &format!("X: openshell:resolve:env:v1_{name}"))
            .await
            .unwrap();
        assert_eq!(setup.issuer.forms().len(), fetches, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn sandboxes_that_share_a_refresh_token_never_use_it_twice() {
    let setup = rotating_tokens(3);
    // Both loads use one state directory, where the latest tokens are saved under a file lock.
    let one = setup.load().await;
    let other = setup.load().await;
    assert_eq!(
        tokio::join!(one.token(), other.token()),
        (Ok("a1".into()), Ok("a1".into()))
    );
    sleep(DEFAULT_LIFETIME).await;
    assert_eq!(
        tokio::join!(one.token(), other.token()),
        (Ok("a2".into()), Ok("a2".into()))
    );

    // The next refresh token is saved even if the client that caused the fetch gives up.
    sleep(DEFAULT_LIFETIME).await;
    assert!(
        timeout(Duration::from_millis(500), one.token())
            .await
            .is_err()
    );
    one.tokens.wait_for_rotations().await;
    assert_eq!(setup.load().await.token().await.unwrap(), "a3");
    let used: Vec<_> = setup
        .issuer
        .forms()
        .iter()
        .map(|form| form.rsplit('&').next().unwrap().to_owned())
        .collect();
    assert_eq!(
        used,
        ["refresh_token=r0", "refresh_token=r1", "refresh_token=r2"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_token_is_not_used_unless_its_successor_was_saved() {
    let setup = rotating_tokens(2);
    let harness = setup.load().await;
    harness.token().await.unwrap();
    let file = std::fs::read_dir(setup.directory.path().join("tokens"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();

    // Space for the next record is allocated before the refresh token is sent. If that fails, the
    // issuer gets no request.
    // A directory is where the next record would be written.
    std::fs::create_dir(file.with_extension("tmp")).unwrap();
    sleep(DEFAULT_LIFETIME).await;
    assert!(matches!(
        harness.token().await,
        Err(CredentialError::Token(TokenError::Store(_)))
    ));
    assert_eq!(
        setup.issuer.forms().len(),
        1,
        "a token that could not be replaced was used"
    );

    // The disk is full.
    std::fs::remove_dir(file.with_extension("tmp")).unwrap();
    std::os::unix::fs::symlink("/dev/full", file.with_extension("tmp")).unwrap();
    assert_eq!(
        setup.load().await.token().await.unwrap(),
        "a1",
        "the saved access token needs no disk space"
    );
    // The earlier failure is cached for a second.
    sleep(Duration::from_secs(2)).await;
    assert_eq!(
        harness.token().await,
        Err(TokenError::Store(ErrorKind::StorageFull).into())
    );
    assert_eq!(
        setup.issuer.forms().len(),
        1,
        "a token was used on a full disk"
    );

    // The record has a later format.
    std::fs::remove_file(file.with_extension("tmp")).unwrap();
    std::fs::write(
        file.with_extension("json"),
        r#"{"version":2,"refresh_token":"x"}"#,
    )
    .unwrap();
    assert_eq!(
        setup.load().await.token().await,
        Err(TokenError::InvalidSavedToken.into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_client_secret_falls_back_to_basic_authentication() {
    let reject = |setup: &TestSetup, status: u16, error: &str| {
        let response = format!("HTTP/1.1 {status} No\r\n\r\n{{\"error\":\"{error}\"}}");
        setup.issuer.queue_response(response);
    };
    let setup = client_credentials("");
    // The secret is first sent in the form. After a rejection weir tries Basic authentication, and
    // then remembers that it worked.
    reject(&setup, 401, "invalid_client");
    for token in ["00D!AQ.x_y", "next"] {
        setup
            .issuer
            .queue_json(&format!(r#"{{"access_token":"{token}"}}"#));
    }
    let harness = setup.load().await;
    assert_eq!(harness.token().await.unwrap(), "00D!AQ.x_y");
    sleep(DEFAULT_LIFETIME).await;
    assert_eq!(harness.token().await.unwrap(), "next");
    let basic = Some("Basic bWU6YSUyMGI=".to_owned()); // This is `me:a%20b` in base64.
    assert_eq!(setup.issuer.authorizations(), [None, basic.clone(), basic]);
    assert_eq!(
        setup.issuer.forms()[1..],
        ["grant_type=client_credentials"; 2]
    );

    let setup = with_strategy("oauth2_refresh_token", "");
    // `invalid_grant` blames the refresh token, so there is no retry: some issuers take a second
    // use for theft.
    reject(&setup, 400, "invalid_grant");
    assert_eq!(
        setup.load().await.token().await,
        Err(TokenError::Status(400).into())
    );
    assert_eq!(
        setup.issuer.forms().len(),
        1,
        "a refresh token that was rejected was sent again"
    );
}
