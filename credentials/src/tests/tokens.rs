use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::TokenError;

fn refreshing(strategy: &str, more: &str) -> Start {
    let start = Start::with(&format!("refresh: {{ strategy: {strategy}, token_url: 'http://127.0.0.1:1/t', {more} }}"));
    let material = "client_id = 'me'\nmaterial = { client_secret.env = 'KEY', refresh_token.env = 'FIRST' }";
    let variables = vec![("KEY", "a b".into()), ("FIRST", "r0".into())];
    Start { config: format!("{PROVIDER}{material}"), variables, ..start }
}

fn client(more: &str) -> Start {
    refreshing("oauth2_client_credentials", more)
}

impl Start {
    fn issue(&self, json: &str) {
        self.issuer.replies.lock().unwrap().push_back(format!("HTTP/1.1 200 OK\r\n\r\n{json}"));
    }

    fn forms(&self) -> Vec<String> {
        self.issuer.forms.lock().unwrap().clone()
    }
}

impl Rig {
    async fn token(&self) -> Result<String, CredentialError> {
        Ok(self.sent("/", &format!("A: {KEY}")).await?.replace("/ A: ", ""))
    }
}

fn limit(outcome: Result<String, CredentialError>) -> &'static str {
    match outcome {
        Err(CredentialError::Token(TokenError::Limit(exceeded))) => exceeded.limit().id(),
        other => panic!("{other:?}"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_is_cached_no_longer_than_any_of_its_limits() {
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
        ("refresh_before_seconds: 300", "200", 100),
    ] {
        let start = client(profile);
        ["one", "two"]
            .iter()
            .for_each(|token| start.issue(&format!(r#"{{"access_token":"{token}","expires_in":{expires_in}}}"#)));
        let (rig, began) = (start.load().await, Instant::now());
        for (after, token) in [(0, "one"), (seconds * 1000 - 1, "one"), (seconds * 1000, "two")] {
            tokio::time::sleep_until(began + Duration::from_millis(after)).await;
            assert_eq!(rig.token().await.unwrap(), token, "{profile} {expires_in}");
        }
    }
}

#[test]
fn a_grants_cache_ttl_can_only_shorten_a_tokens_lifetime() {
    for (own, expires_in, seconds) in [(0, 100, 70), (10, 100, 10), (500, 100, 70), (86_400, 86_400, 3570)] {
        let text = format!(
            "id: p\ndisplay_name: P\nendpoints: [{REST}]\ncredentials: [{{ name: k, token_grant: {{ token_endpoint: 'https://i.test', cache_ttl_seconds: {own} }} }}]"
        );
        let profile = weir_policy::Profile::parse("p", &text, &Settings::default()).unwrap();
        let (grant, limits) = (profile.credentials[0].token_grant.as_ref().unwrap(), Limits::default());
        let order = crate::token::Order::granted(grant, &grant.audiences[0], Path::new("/s"), &limits).unwrap();
        assert_eq!(order.life(Some(expires_in), &limits), Duration::from_secs(seconds));
    }
}

#[tokio::test(start_paused = true)]
async fn one_fetch_serves_many_waiters_within_its_deadline() {
    let start = client("scopes: [a, b]");
    let (rig, began) = (start.load().await, Instant::now());
    let late = async || (sleep(Duration::from_secs(20)).await, rig.token().await).1;
    let (first, second) = tokio::join!(rig.token(), late());
    assert_eq!((limit(first), limit(second), began.elapsed().as_secs()), ("tokens.request", "tokens.request", 30));

    start.issue(r#"{"access_token":"one"}"#);
    assert_eq!(limit(rig.token().await), "tokens.request");
    sleep(Duration::from_secs(1)).await;
    let tokens = tokio::join!(rig.token(), rig.token(), rig.token());
    assert_eq!(<[_; 3]>::from(tokens).map(Result::unwrap), ["one"; 3]);
    assert_eq!(start.forms(), ["grant_type=client_credentials&client_id=me&scope=a%20b&client_secret=a%20b"; 2]);
}

#[tokio::test(start_paused = true)]
async fn an_invalid_token_response_gives_a_typed_error() {
    let answered = async |reply: String| {
        let start = client("");
        start.issuer.replies.lock().unwrap().push_back(reply);
        start.load().await.token().await
    };
    let padded = |size: usize| format!("HTTP/1.1 200 OK\r\n\r\n{{\"access_token\":\"one\"}}{}", " ".repeat(size - 22));
    assert_eq!(answered(padded(65_536)).await.unwrap(), "one");
    assert_eq!(limit(answered(padded(65_537)).await), "tokens.reply_bytes");
    for (reply, error) in [
        ("HTTP/1.1 302 Found\r\nLocation: /x\r\n\r\n", TokenError::Status(302)),
        ("HTTP/1.1 200 OK\r\n\r\n<html>", TokenError::Malformed),
        ("HTTP/1.1 200 OK\r\n\r\n{\"access_token\":\"a\\r\\nB: c\"}", TokenError::Malformed),
        ("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{\"access_token\":\"a\"}", TokenError::Malformed),
    ] {
        assert_eq!(answered(reply.into()).await, Err(error.into()));
    }
    let open = Start { profile: client("").profile.replace("127.0.0.1", "i.test"), ..client("") };
    open.assert_refused("a token endpoint is an https:// URL").await;
    Start { config: format!("{PROVIDER}client_id = 'me'"), ..client("") }
        .assert_refused("`material.client_secret`")
        .await;
}

#[tokio::test(start_paused = true)]
async fn the_least_recently_used_token_is_evicted() {
    let credential = |name| {
        format!(
            "{{ name: {name}, env_vars: [{name}], refresh: {{ strategy: oauth2_client_credentials, token_url: 'http://127.0.0.1:1/{name}' }} }}"
        )
    };
    let profile = format!("credentials: [{}]\nendpoints: [{REST}]", ["A", "B", "C"].map(credential).join(", "));
    let start = Start { profile, figures: vec![("tokens.cache_entries", "2")], ..client("") };
    let rig = start.load().await;
    for (name, fetches) in [("A", 1), ("B", 2), ("A", 2), ("C", 3), ("A", 3), ("B", 4)] {
        start.issue(r#"{"access_token":"t"}"#);
        rig.sent("/", &format!("X: openshell:resolve:env:v1_{name}")).await.unwrap();
        assert_eq!(start.forms().len(), fetches, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn sandboxes_that_share_a_refresh_token_never_use_it_twice() {
    let start = refreshing("oauth2_refresh_token", "");
    (1..=3).for_each(|n| start.issue(&format!(r#"{{"access_token":"a{n}","refresh_token":"r{n}"}}"#)));
    let (one, other) = (start.load().await, start.load().await);
    assert_eq!(tokio::join!(one.token(), other.token()), (Ok("a1".into()), Ok("a1".into())));
    sleep(Duration::from_secs(300)).await;
    assert_eq!(tokio::join!(one.token(), other.token()), (Ok("a2".into()), Ok("a2".into())));

    // A client that gives up does not take the next refresh token with it.
    sleep(Duration::from_secs(300)).await;
    assert!(timeout(Duration::from_millis(500), one.token()).await.is_err());
    one.tokens.wait_for_rotations().await;
    assert_eq!(start.load().await.token().await.unwrap(), "a3");
    let used: Vec<_> = start.forms().iter().map(|form| form.rsplit('&').next().unwrap().to_owned()).collect();
    assert_eq!(used, ["refresh_token=r0", "refresh_token=r1", "refresh_token=r2"]);
}

#[tokio::test(start_paused = true)]
async fn a_token_is_not_used_unless_its_successor_was_saved() {
    let start = refreshing("oauth2_refresh_token", "");
    (1..=2).for_each(|n| start.issue(&format!(r#"{{"access_token":"a{n}","refresh_token":"r{n}"}}"#)));
    let rig = start.load().await;
    rig.token().await.unwrap();
    let file = std::fs::read_dir(start.directory.path().join("tokens")).unwrap().next().unwrap().unwrap().path();
    std::fs::create_dir(file.with_extension("tmp")).unwrap();
    sleep(Duration::from_secs(300)).await;
    assert!(matches!(rig.token().await, Err(CredentialError::Token(TokenError::Store(_)))));
    assert_eq!(start.forms().len(), 1, "a token that could not be replaced was spent");

    std::fs::remove_dir(file.with_extension("tmp")).unwrap();
    std::os::unix::fs::symlink("/dev/full", file.with_extension("tmp")).unwrap();
    assert_eq!(start.load().await.token().await.unwrap(), "a1", "the saved access token needs no room");
    sleep(Duration::from_secs(2)).await;
    assert_eq!(rig.token().await, Err(TokenError::Store(io::ErrorKind::StorageFull).into()));
    assert_eq!(start.forms().len(), 1, "a token was spent on a full disk");

    std::fs::remove_file(file.with_extension("tmp")).unwrap();
    std::fs::write(file.with_extension("json"), r#"{"version":2,"refresh_token":"x"}"#).unwrap();
    assert_eq!(start.load().await.token().await, Err(TokenError::InvalidSavedToken.into()));
}

#[tokio::test(start_paused = true)]
async fn a_client_secret_falls_back_to_basic_authentication() {
    let refuse = |start: &Start, status: u16, error: &str| {
        let reply = format!("HTTP/1.1 {status} No\r\n\r\n{{\"error\":\"{error}\"}}");
        start.issuer.replies.lock().unwrap().push_back(reply);
    };
    let start = client("");
    refuse(&start, 401, "invalid_client");
    ["00D!AQ.x_y", "next"].iter().for_each(|token| start.issue(&format!(r#"{{"access_token":"{token}"}}"#)));
    let rig = start.load().await;
    assert_eq!(rig.token().await.unwrap(), "00D!AQ.x_y");
    sleep(Duration::from_secs(300)).await;
    assert_eq!(rig.token().await.unwrap(), "next");
    let basic = Some("Basic bWU6YSUyMGI=".to_owned());
    assert_eq!(*start.issuer.logins.lock().unwrap(), [None, basic.clone(), basic]);
    assert_eq!(start.forms()[1..], ["grant_type=client_credentials"; 2]);

    let start = refreshing("oauth2_refresh_token", "");
    refuse(&start, 400, "invalid_grant");
    assert_eq!(start.load().await.token().await, Err(TokenError::Status(400).into()));
    assert_eq!(start.forms().len(), 1, "a refresh token that was refused was sent again");
}
