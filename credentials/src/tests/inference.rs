//! Tests of routing and rewriting requests to inference.local.

use super::harness::{PROTECTED, SECRET, TestSetup, parse_request};
use crate::{CredentialError, InferenceError};

#[tokio::test]
async fn an_inference_call_uses_the_routes_path_model_and_key() {
    let route = |endpoint: &str, protocols: &str| {
        format!(
            "[[inference.route]]\nname = 'r'\nmodel = 'm/1'\n\
             endpoint = '{endpoint}'\nprotocols = {protocols}\napi_key.env = 'KEY'\n"
        )
    };
    // A request goes to the first route that lists its protocol. Names of protocols ignore case, so
    // `/v1/responses` goes to o.test.
    let config = route(
        "https://o.test/api/v1/",
        "['OpenAI_responses', 'model_discovery']",
    ) + &route(
        "http://a.test:81",
        "['anthropic_messages', 'openai_responses', 'aws_bedrock_invoke']",
    );
    let harness = TestSetup {
        config,
        ..TestSetup::default()
    }
    .load()
    .await;

    // This returns the head that goes upstream, with `|` for each line break.
    let upstream_head = |line: &str| {
        let request = parse_request(&format!(
            "{line} HTTP/1.1\nHost: inference.local\n\
             Authorization: x\nCookie: c\nAccept: */*"
        ));
        let mut head = Vec::new();
        harness
            .credentials
            .route_inference(&request)?
            .upstream_head(&request, PROTECTED)?
            .encode(&mut head);
        Ok::<_, CredentialError>(
            String::from_utf8(head)
                .unwrap()
                .replace("\r\n", "|")
                .replace("Accept-Encoding: identity|", ""),
        )
    };
    // Of the client's headers, only a few known ones such as `Accept` are forwarded, and its query
    // is dropped. The route's key goes in the header that the protocol expects.
    let openai = format!("HTTP/1.1|Host: o.test|Accept: */*|Authorization: Bearer {SECRET}||");
    assert_eq!(
        upstream_head("POST /v1/responses?q"),
        Ok(format!("POST /api/v1/responses {openai}"))
    );
    assert_eq!(
        upstream_head("GET /v1/models/x"),
        Ok(format!("GET /api/v1/models/x {openai}"))
    );
    let anthropic = format!(
        "HTTP/1.1|Host: a.test:81|Accept: */*|\
         anthropic-version: 2023-06-01|x-api-key: {SECRET}||"
    );
    assert_eq!(
        upstream_head("POST /v1/messages"),
        Ok(format!("POST /v1/messages {anthropic}"))
    );
    // Bedrock has the model in the path, where the route's `m/1` replaces the client's.
    assert!(
        upstream_head("POST /model/from-the-client/invoke")
            .unwrap()
            .starts_with("POST /model/m%2F1/invoke ")
    );
    assert_eq!(
        upstream_head("POST /v1/embeddings"),
        Err(InferenceError::UnsupportedProtocol("openai_embeddings").into())
    );
    // A path is matched whole, after `..` is resolved, and only with its protocol's one method.
    for line in [
        "GET /v1/models/../files",
        "GET /v1/responses",
        "DELETE /v1/models/x",
        "GET /v1/modelsx",
    ] {
        assert_eq!(
            upstream_head(line),
            Err(InferenceError::UnsupportedPath.into()),
            "{line}"
        );
    }

    let call = harness
        .credentials
        .route_inference(&parse_request("POST /v1/responses HTTP/1.1\nHost: h"))
        .unwrap();
    // Every top-level key that a server could read as `model` is removed, whatever its case or
    // escapes. Other members are copied byte for byte.
    let body = call
        .rewrite_body(br#"{"Model": 1, "a": {"model": 1.10}, "mode\u006c": 2}"#)
        .unwrap()
        .unwrap();
    assert_eq!(body, br#"{"model":"m/1","a":{"model": 1.10}}"#);
    // The body must be exactly one JSON object.
    for body in ["", "[]", "{} {}", "\u{1f}"] {
        assert_eq!(
            call.rewrite_body(body.as_bytes()),
            Err(InferenceError::InvalidBody)
        );
    }
}

#[tokio::test]
async fn an_endpoints_own_version_replaces_v1() {
    // For OpenAI's protocols, any segment of `v` and a digit is a version. For Anthropic's, only
    // `/v1` is, because Anthropic's clients add `/v1` to any base.
    for (base, path, expected) in [
        ("", "/v1/chat/completions", "/v1/chat/completions"),
        (
            "/v1beta/openai/",
            "/v1/chat/completions",
            "/v1beta/openai/chat/completions",
        ),
        (
            "/api/paas/v4",
            "/v1/chat/completions",
            "/api/paas/v4/chat/completions",
        ),
        ("/vllm", "/v1/chat/completions", "/vllm/v1/chat/completions"),
        ("/v2/anthropic", "/v1/messages", "/v2/anthropic/v1/messages"),
        (
            "/v1",
            "/v1/messages/count_tokens?beta=true",
            "/v1/messages/count_tokens",
        ),
    ] {
        let config = format!(
            "[[inference.route]]\nname = 'r'\nmodel = 'm'\n\
             endpoint = 'https://m.test{base}'\n\
             protocols = ['openai_chat_completions', 'anthropic_messages']"
        );
        let harness = TestSetup {
            config,
            ..TestSetup::default()
        }
        .load()
        .await;
        let request = parse_request(&format!("POST {path} HTTP/1.1\nHost: inference.local"));
        let call = harness.credentials.route_inference(&request).unwrap();
        assert_eq!(
            call.upstream_head(&request, PROTECTED)
                .unwrap()
                .target
                .as_str(),
            expected
        );
    }
}
