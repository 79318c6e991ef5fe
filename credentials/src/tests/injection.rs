use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;

fn basic(login: &str) -> String {
    format!("Authorization: Basic {}", STANDARD.encode(login))
}

async fn holding(secret: &str, credential: &str) -> Rig {
    Start { variables: vec![("KEY", secret.into())], ..Start::with(credential) }.load().await
}

#[tokio::test]
async fn each_part_of_a_head_is_injected_in_its_own_encoding() {
    let (rig, encoded) = (holding("se cret+=", "").await, KEY.replace(':', "%3A"));
    for (target, fields, expected) in [
        ("/a%2fb//?x=%zz".to_owned(), "A: plain".to_owned(), "/a%2fb//?x=%zz A: plain".to_owned()),
        ("/".into(), format!("A: {KEY}\nB: token {KEY}"), "/ A: se cret+= B: token se cret+=".into()),
        ("/".into(), "A: Bearer xoxb-OPENSHELL-RESOLVE-ENV-v1_KEY".into(), "/ A: Bearer se cret+=".into()),
        ("/".into(), basic(&format!("me:{KEY}")), format!("/ {}", basic("me:se cret+="))),
        ("/".into(), basic(&format!("{KEY}:x")), format!("/ {}", basic("se cret+=:x"))),
        ("/".into(), format!("Cookie: a=1; session={KEY}; b"), "/ Cookie: a=1; session=se cret+=; b".into()),
        ("/".into(), format!("A: Token token=\"{KEY}\""), "/ A: Token token=\"se cret+=\"".into()),
        ("/".into(), basic(KEY), format!("/ {}", basic("se cret+=:"))),
        (format!("/%61/bot{encoded}/x"), String::new(), "/%61/botse%20cret+=/x".into()),
        (format!("/?a=+&&k={encoded}&l={KEY}-1"), String::new(), "/?a=+&&k=se%20cret%2B%3D&l=se%20cret%2B%3D-1".into()),
    ] {
        assert_eq!(rig.sent(&target, &fields).await, Ok(expected));
    }
}

#[tokio::test]
async fn a_placeholder_that_cannot_be_replaced_rejects_the_request() {
    let rig = Start::with("").load().await;
    for (target, fields, fault) in [
        ("/".to_owned(), format!("A: {KEY}2"), CredentialError::UnknownPlaceholder),
        ("/".into(), "A: openshell:resolve:env:KEY".into(), CredentialError::UnknownPlaceholder),
        ("/".into(), basic("me:openshell:resolve:env:v2_KEY"), CredentialError::UnknownPlaceholder),
        ("/".into(), format!("A: {}", KEY.replace(':', "%3a")), CredentialError::UnsupportedLocation),
        ("/".into(), "OPENSHELL-RESOLVE-ENV-v1_KEY: 1".into(), CredentialError::UnsupportedLocation),
        (format!("/?{KEY}=1"), String::new(), CredentialError::UnsupportedLocation),
        (format!("/{KEY}"), String::new(), CredentialError::InvalidSubstitution),
    ] {
        assert_eq!(rig.sent(&target, &fields).await, Err(fault), "{target} {fields}");
    }
    assert_eq!(holding("..", "").await.sent(&format!("/a/{KEY}"), "").await, Err(CredentialError::InvalidSubstitution));
}

#[tokio::test]
async fn a_secret_is_injected_only_where_it_is_bound_and_never_in_cleartext() {
    let endpoints = "{ host: '*.a.test', port: 443, path: /v1/**, protocol: rest, access: full, credential_binding: { provider: p } }";
    let rig = Start { profile: "credentials: [{ name: k, env_vars: [KEY] }]".into(), endpoints, ..Start::with("") }
        .load()
        .await;
    for (host, target, expected) in [
        ("x.a.test", "/v1/./me?q", Ok("/v1/me?q")),
        ("x.a.test", "/v1/../admin", Err(CredentialError::NotBound)),
        ("x.a.test", "/v1/..%2Fadmin", Err(CredentialError::NotBound)),
        ("x.a.test:444", "/v1", Err(CredentialError::NotBound)),
        ("a.test", "/v1", Err(CredentialError::NotBound)),
    ] {
        let request = get(target, &format!("A: {KEY}"));
        let sent = rig.loan(host, &request).inject_head(&request, false).await;
        assert_eq!(sent.map(|sent| sent.unwrap().target.as_str().to_owned()), expected.map(str::to_owned));
    }
    let (request, to) = (get("/v1", &format!("A: {KEY}")), Authority::parse("x.a.test:443", None).unwrap());
    let open = CredentialScope::new(&rig.credentials, &rig.tokens, &to, &request.target, false);
    assert_eq!(open.inject_head(&request, false).await, Err(CredentialError::Cleartext));
    assert_eq!(rig.loan("b.test", &request).inject_head(&get("/", "A: b"), false).await, Ok(None));
}

#[tokio::test]
async fn an_auth_style_restricts_a_secret_to_its_location_and_basic_authentication() {
    let places = [
        ("/".to_owned(), format!("X-Key: id={KEY}")),
        (format!("/?key={KEY}"), String::new()),
        (format!("/v1/bot{KEY}/x"), String::new()),
        ("/".into(), basic(&format!("me:{KEY}"))),
        ("/".into(), format!("X-Note: id={KEY}")),
        (format!("/v1/notes/bot{KEY}?note={KEY}"), String::new()),
        ("/".into(), basic(KEY).replace("Authorization", "X-Note")),
        ("/".into(), format!("Authorization: Bearer {KEY}")),
    ];
    let styles = [
        "header, header_name: x-key",
        "query, query_param: key",
        "path, path_template: '/v1/bot{credential}/x'",
        "basic",
    ];
    for (own, style) in styles.into_iter().enumerate() {
        let rig = holding("a-secret", &format!("auth_style: {style}")).await;
        for (place, (target, fields)) in places.iter().enumerate() {
            let refusal = (place != own && place != 3 && (own, place) != (0, 7)).then_some(CredentialError::Misplaced);
            assert_eq!(rig.sent(target, fields).await.err(), refusal, "{style}: {target} {fields}");
        }
    }
}

#[tokio::test]
async fn a_body_is_injected_according_to_its_content_type() {
    let rig = holding("a\"b&cdefg", "").await;
    for (fields, body, expected) in [
        ("Content-Type: application/json", format!(r#"["{KEY}"]"#), Ok(r#"["a\"b&cdefg"]"#)),
        ("Content-Type: Text/Plain; charset=utf-8", format!("{KEY} {KEY}."), Ok("a\"b&cdefg a\"b&cdefg.")),
        ("Content-Type: application/x-www-form-urlencoded", format!("a=+&k={KEY}"), Ok("a=+&k=a%22b%26cdefg")),
        ("Content-Type: application/octet-stream", KEY.into(), Err(CredentialError::UnsupportedLocation)),
        ("Content-Type: text/plain\nContent-Encoding: br", KEY.into(), Err(CredentialError::UnsupportedLocation)),
        ("Content-Type: text/plain", format!("{KEY}S"), Err(CredentialError::UnknownPlaceholder)),
    ] {
        let request = get("/", fields);
        let swapped = rig.loan("a.test", &request).inject_body(&request.fields, body.as_bytes()).await;
        assert_eq!(swapped, expected.map(|text| Some(text.into())), "{fields}");
    }
}

#[tokio::test]
async fn the_growth_of_a_message_from_injection_is_limited() {
    let rig = holding(&"x".repeat(KEY.len() + 1024), "").await;
    let loan = rig.loan("a.test", &get("/", ""));
    assert!(loan.inject_message(&format!("{KEY} ").repeat(32)).await.is_ok());
    let refused = loan.inject_message(&format!("{KEY} ").repeat(33)).await;
    assert!(
        matches!(refused, Err(CredentialError::Limit(exceeded)) if exceeded.limit().id() == "credentials.growth_bytes")
    );
}

#[tokio::test]
async fn an_inference_call_uses_the_routes_path_model_and_key() {
    let route = |endpoint: &str, protocols: &str| {
        format!(
            "[[inference.route]]\nname = 'r'\nmodel = 'm/1'\nendpoint = '{endpoint}'\nprotocols = {protocols}\napi_key.env = 'KEY'\n"
        )
    };
    let config = route("https://o.test/api/v1/", "['OpenAI_responses', 'model_discovery']")
        + &route("http://a.test:81", "['anthropic_messages', 'openai_responses', 'aws_bedrock_invoke']");
    let rig = Start { config, ..Start::with("") }.load().await;
    let sent = |line: &str| {
        let request =
            parse(&format!("{line} HTTP/1.1\nHost: inference.local\nAuthorization: x\nCookie: c\nAccept: */*"));
        let mut head = Vec::new();
        rig.credentials.route_inference(&request)?.upstream_head(&request, true)?.encode(&mut head);
        Ok::<_, CredentialError>(
            String::from_utf8(head).unwrap().replace("\r\n", "|").replace("Accept-Encoding: identity|", ""),
        )
    };
    let openai = format!("HTTP/1.1|Host: o.test|Accept: */*|Authorization: Bearer {SECRET}||");
    assert_eq!(sent("POST /v1/responses?q"), Ok(format!("POST /api/v1/responses {openai}")));
    assert_eq!(sent("GET /v1/models/x"), Ok(format!("GET /api/v1/models/x {openai}")));
    let anthropic = format!("HTTP/1.1|Host: a.test:81|Accept: */*|anthropic-version: 2023-06-01|x-api-key: {SECRET}||");
    assert_eq!(sent("POST /v1/messages"), Ok(format!("POST /v1/messages {anthropic}")));
    assert!(sent("POST /model/theirs/invoke").unwrap().starts_with("POST /model/m%2F1/invoke "));
    assert_eq!(
        sent("POST /v1/embeddings"),
        Err(crate::InferenceError::UnsupportedProtocol("openai_embeddings").into())
    );
    for line in ["GET /v1/models/../files", "GET /v1/responses", "DELETE /v1/models/x", "GET /v1/modelsx"] {
        assert_eq!(sent(line), Err(crate::InferenceError::UnsupportedPath.into()), "{line}");
    }

    let call = rig.credentials.route_inference(&parse("POST /v1/responses HTTP/1.1\nHost: h")).unwrap();
    let body = call.rewrite_body(br#"{"Model": 1, "a": {"model": 1.10}, "mode\u006c": 2}"#).unwrap().unwrap();
    assert_eq!(body, br#"{"model":"m/1","a":{"model": 1.10}}"#);
    for body in ["", "[]", "{} {}", "\u{1f}"] {
        assert_eq!(call.rewrite_body(body.as_bytes()), Err(crate::InferenceError::InvalidBody));
    }
}

#[tokio::test]
async fn an_endpoints_own_version_replaces_v1() {
    for (base, path, expected) in [
        ("", "/v1/chat/completions", "/v1/chat/completions"),
        ("/v1beta/openai/", "/v1/chat/completions", "/v1beta/openai/chat/completions"),
        ("/api/paas/v4", "/v1/chat/completions", "/api/paas/v4/chat/completions"),
        ("/vllm", "/v1/chat/completions", "/vllm/v1/chat/completions"),
        ("/v2/anthropic", "/v1/messages", "/v2/anthropic/v1/messages"),
        ("/v1", "/v1/messages/count_tokens?beta=true", "/v1/messages/count_tokens"),
    ] {
        let config = format!(
            "[[inference.route]]\nname = 'r'\nmodel = 'm'\nendpoint = 'https://m.test{base}'\n\
             protocols = ['openai_chat_completions', 'anthropic_messages']"
        );
        let rig = Start { config, ..Start::with("") }.load().await;
        let request = parse(&format!("POST {path} HTTP/1.1\nHost: inference.local"));
        assert_eq!(
            rig.credentials.route_inference(&request).unwrap().upstream_head(&request, true).unwrap().target.as_str(),
            expected
        );
    }
}
