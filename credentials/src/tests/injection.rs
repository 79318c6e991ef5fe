//! Tests of injecting secrets into heads, bodies and messages, and of where injection is rejected.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::harness::{CLEARTEXT, NOT_SIGNED, PLACEHOLDER, TestHarness, TestSetup, authority, get};
use crate::{CredentialError, CredentialScope};

/// Returns an `Authorization` header with Basic authentication for `login`, which is
/// `user:password`.
fn basic(login: &str) -> String {
    format!("Authorization: Basic {}", STANDARD.encode(login))
}

/// Loads a provider whose secret is `secret`, and whose credential has the YAML keys
/// `credential_keys`.
async fn with_secret(secret: &str, credential_keys: &str) -> TestHarness {
    TestSetup {
        variables: vec![("KEY", secret.into())],
        ..TestSetup::with_credential(credential_keys)
    }
    .load()
    .await
}

#[tokio::test]
async fn each_part_of_a_head_is_injected_in_its_own_encoding() {
    let harness = with_secret("se cret+=", "").await;
    let encoded = PLACEHOLDER.replace(':', "%3A");
    for (target, fields, expected) in [
        (
            "/a%2fb//?x=%zz".to_owned(),
            "A: plain".to_owned(),
            "/a%2fb//?x=%zz A: plain".to_owned(),
        ),
        (
            "/".into(),
            format!("A: {PLACEHOLDER}\nB: token {PLACEHOLDER}"),
            "/ A: se cret+= B: token se cret+=".into(),
        ),
        // This is an alias, for clients that check a token's prefix. The prefix is replaced too.
        (
            "/".into(),
            "A: Bearer xoxb-OPENSHELL-RESOLVE-ENV-v1_KEY".into(),
            "/ A: Bearer se cret+=".into(),
        ),
        (
            "/".into(),
            basic(&format!("me:{PLACEHOLDER}")),
            format!("/ {}", basic("me:se cret+=")),
        ),
        (
            "/".into(),
            basic(&format!("{PLACEHOLDER}:x")),
            format!("/ {}", basic("se cret+=:x")),
        ),
        (
            "/".into(),
            format!("Cookie: a=1; session={PLACEHOLDER}; b"),
            "/ Cookie: a=1; session=se cret+=; b".into(),
        ),
        (
            "/".into(),
            format!("A: Token token=\"{PLACEHOLDER}\""),
            "/ A: Token token=\"se cret+=\"".into(),
        ),
        // A client takes the placeholder's own colon for the one after the user, so weir adds one.
        (
            "/".into(),
            basic(PLACEHOLDER),
            format!("/ {}", basic("se cret+=:")),
        ),
        // Only a segment or a value that holds a placeholder is encoded again. `+` and `=` need
        // escaping in a query, but not in a path.
        (
            format!("/%61/bot{encoded}/x"),
            String::new(),
            "/%61/botse%20cret+=/x".into(),
        ),
        (
            format!("/?a=+&&k={encoded}&l={PLACEHOLDER}-1"),
            String::new(),
            "/?a=+&&k=se%20cret%2B%3D&l=se%20cret%2B%3D-1".into(),
        ),
    ] {
        assert_eq!(harness.inject(&target, &fields).await, Ok(expected));
    }
}

#[tokio::test]
async fn a_placeholder_that_cannot_be_replaced_rejects_the_request() {
    let harness = TestSetup::default().load().await;
    for (target, fields, error) in [
        // These name the variable `KEY2`, no revision, and a revision other than `v1_`.
        (
            "/".to_owned(),
            format!("A: {PLACEHOLDER}2"),
            CredentialError::UnknownPlaceholder,
        ),
        (
            "/".into(),
            "A: openshell:resolve:env:KEY".into(),
            CredentialError::UnknownPlaceholder,
        ),
        (
            "/".into(),
            basic("me:openshell:resolve:env:v2_KEY"),
            CredentialError::UnknownPlaceholder,
        ),
        // A header has no percent-encoding, and the names of headers and parameters are never
        // rewritten.
        (
            "/".into(),
            format!("A: {}", PLACEHOLDER.replace(':', "%3a")),
            CredentialError::UnsupportedLocation,
        ),
        (
            "/".into(),
            "OPENSHELL-RESOLVE-ENV-v1_KEY: 1".into(),
            CredentialError::UnsupportedLocation,
        ),
        (
            format!("/?{PLACEHOLDER}=1"),
            String::new(),
            CredentialError::UnsupportedLocation,
        ),
        // The default secret contains a `/`, which would change the path's structure, as would the
        // secret `..` below.
        (
            format!("/{PLACEHOLDER}"),
            String::new(),
            CredentialError::InvalidSubstitution,
        ),
    ] {
        assert_eq!(
            harness.inject(&target, &fields).await,
            Err(error),
            "{target} {fields}"
        );
    }
    assert_eq!(
        with_secret("..", "")
            .await
            .inject(&format!("/a/{PLACEHOLDER}"), "")
            .await,
        Err(CredentialError::InvalidSubstitution)
    );
}

#[tokio::test]
async fn a_secret_is_injected_only_where_it_is_bound_and_never_in_cleartext() {
    let endpoints = "{ host: '*.a.test', port: 443, path: /v1/**, protocol: rest, \
                     access: full, credential_binding: { provider: p } }";
    let harness = TestSetup {
        profile: "credentials: [{ name: k, env_vars: [KEY] }]".into(),
        endpoints,
        ..TestSetup::default()
    }
    .load()
    .await;
    // The binding is matched against the path with its dot segments resolved, and that path is the
    // one sent. An encoded slash could hide such a segment, and `*.a.test` excludes a.test.
    for (host, target, expected) in [
        ("x.a.test", "/v1/./me?q", Ok("/v1/me?q")),
        ("x.a.test", "/v1/../admin", Err(CredentialError::NotBound)),
        ("x.a.test", "/v1/..%2Fadmin", Err(CredentialError::NotBound)),
        ("x.a.test:444", "/v1", Err(CredentialError::NotBound)),
        ("a.test", "/v1", Err(CredentialError::NotBound)),
    ] {
        let request = get(target, &format!("A: {PLACEHOLDER}"));
        let sent = harness
            .scope(host, &request)
            .inject_head(&request, NOT_SIGNED)
            .await;
        assert_eq!(
            sent.map(|sent| sent.unwrap().target.as_str().to_owned()),
            expected.map(str::to_owned)
        );
    }
    let request = get("/v1", &format!("A: {PLACEHOLDER}"));
    let destination = authority("x.a.test");
    let cleartext = CredentialScope::new(
        &harness.credentials,
        &harness.tokens,
        &destination,
        &request.target,
        CLEARTEXT,
    );
    assert_eq!(
        cleartext.inject_head(&request, NOT_SIGNED).await,
        Err(CredentialError::Cleartext)
    );
    // A request without a placeholder, to a host without a secret, needs no change.
    assert_eq!(
        harness
            .scope("b.test", &request)
            .inject_head(&get("/", "A: b"), NOT_SIGNED)
            .await,
        Ok(None)
    );
}

#[tokio::test]
async fn an_auth_style_restricts_a_secret_to_its_location_and_basic_authentication() {
    let locations = [
        ("header", "/".to_owned(), format!("X-Key: id={PLACEHOLDER}")),
        ("query", format!("/?key={PLACEHOLDER}"), String::new()),
        ("path", format!("/v1/bot{PLACEHOLDER}/x"), String::new()),
        ("basic", "/".into(), basic(&format!("me:{PLACEHOLDER}"))),
        (
            "bearer",
            "/".into(),
            format!("Authorization: Bearer {PLACEHOLDER}"),
        ),
        (
            "other header",
            "/".into(),
            format!("X-Note: id={PLACEHOLDER}"),
        ),
        (
            "other path and query",
            format!("/v1/notes/bot{PLACEHOLDER}?note={PLACEHOLDER}"),
            String::new(),
        ),
        (
            "basic in other header",
            "/".into(),
            basic(PLACEHOLDER).replace("Authorization", "X-Note"),
        ),
    ];
    for (style, allowed_locations) in [
        // A header style also allows `Authorization`, since clients of one API differ in which of
        // the two they use.
        (
            "header, header_name: x-key",
            &["header", "basic", "bearer"][..],
        ),
        ("query, query_param: key", &["query", "basic"]),
        (
            "path, path_template: '/v1/bot{credential}/x'",
            &["path", "basic"],
        ),
        ("basic", &["basic"]),
    ] {
        let harness = with_secret("a-secret", &format!("auth_style: {style}")).await;
        for (location, target, fields) in &locations {
            let expected = if allowed_locations.contains(location) {
                None
            } else {
                Some(CredentialError::Misplaced)
            };
            assert_eq!(
                harness.inject(target, fields).await.err(),
                expected,
                "{style}: {location}"
            );
        }
    }
}

#[tokio::test]
async fn a_body_is_injected_according_to_its_content_type() {
    let harness = with_secret("a\"b&cdefg", "").await;
    for (fields, body, expected) in [
        (
            "Content-Type: application/json",
            format!(r#"["{PLACEHOLDER}"]"#),
            Ok(r#"["a\"b&cdefg"]"#),
        ),
        (
            "Content-Type: Text/Plain; charset=utf-8",
            format!("{PLACEHOLDER} {PLACEHOLDER}."),
            Ok("a\"b&cdefg a\"b&cdefg."),
        ),
        (
            "Content-Type: application/x-www-form-urlencoded",
            format!("a=+&k={PLACEHOLDER}"),
            Ok("a=+&k=a%22b%26cdefg"),
        ),
        // Only an uncompressed form, JSON or `text/*` body is rewritten.
        (
            "Content-Type: application/octet-stream",
            PLACEHOLDER.into(),
            Err(CredentialError::UnsupportedLocation),
        ),
        (
            "Content-Type: text/plain\nContent-Encoding: br",
            PLACEHOLDER.into(),
            Err(CredentialError::UnsupportedLocation),
        ),
        // The extra letter makes this the placeholder of a variable `KEYS`.
        (
            "Content-Type: text/plain",
            format!("{PLACEHOLDER}S"),
            Err(CredentialError::UnknownPlaceholder),
        ),
    ] {
        let request = get("/", fields);
        let injected = harness
            .scope("a.test", &request)
            .inject_body(&request.fields, body.as_bytes())
            .await;
        assert_eq!(injected, expected.map(|text| Some(text.into())), "{fields}");
    }
}

#[tokio::test]
async fn the_growth_of_a_message_from_injection_is_limited() {
    // Each placeholder grows by 1 KiB, and the default limit is 32 KiB.
    let harness = with_secret(&"x".repeat(PLACEHOLDER.len() + 1024), "").await;
    let scope = harness.scope("a.test", &get("/", ""));
    assert!(
        scope
            .inject_message(&format!("{PLACEHOLDER} ").repeat(32))
            .await
            .is_ok()
    );
    let rejected = scope
        .inject_message(&format!("{PLACEHOLDER} ").repeat(33))
        .await;
    assert!(
        matches!(rejected, Err(CredentialError::Limit(exceeded)) if exceeded.limit().id() == "credentials.growth_bytes")
    );
}
