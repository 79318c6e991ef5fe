//! Tests of AWS SigV4: known signatures, the choice of payload hash and region, and where the keys
//! may be used.

use std::time::{Duration, UNIX_EPOCH};

use weir_l7::http::Request;
use weir_limits::Limits;
use weir_policy::{SigningMode, SigningRules};

use super::harness::{TO_BE_SIGNED, TestHarness, TestSetup, get, parse_request};
use crate::sigv4::region;
use crate::{CredentialError, SigningError};

const BUCKET: &str = "examplebucket.s3.amazonaws.com";
/// The time of the examples in Amazon's S3 reference, 2013-05-24T00:00:00Z.
const EXAMPLE_TIME: Duration = Duration::from_secs(1_369_353_600);

/// Returns a setup for the `aws-s3` profile, with the keys of the examples in Amazon's S3
/// reference.
fn example_setup() -> TestSetup {
    let variables = vec![
        ("AWS_ACCESS_KEY_ID", "AKIAIOSFODNN7EXAMPLE".into()),
        (
            "AWS_SECRET_ACCESS_KEY",
            "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY".into(),
        ),
    ];
    TestSetup {
        config: String::new(),
        provider_args: vec!["aws-s3".into()],
        variables,
        ..TestSetup::default()
    }
}

fn rules(mode: SigningMode) -> SigningRules<'static> {
    SigningRules {
        mode,
        service: "s3",
        region: Some("us-east-1"),
    }
}

/// Signs a request to the bucket as the supervisor would. `line` is the method and the target.
async fn sign(
    harness: &TestHarness,
    mode: SigningMode,
    line: &str,
    fields: &str,
    body: &str,
) -> Result<Request, CredentialError> {
    let request = parse_request(&format!("{line} HTTP/1.1\nHost: {BUCKET}\n{fields}"));
    let scope = harness.scope(BUCKET, &request);
    let signer = scope.signer(&request, rules(mode))?.unwrap();
    let mut sent = scope.inject_head(&request, TO_BE_SIGNED).await?.unwrap();
    signer.sign(
        &mut sent,
        body.as_bytes(),
        UNIX_EPOCH + EXAMPLE_TIME,
        &Limits::default(),
    )?;
    Ok(sent)
}

#[tokio::test]
async fn signatures_agree_with_amazons_examples() {
    // weir discards the client's own signature and does not sign `User-Agent`, so these headers
    // leave Amazon's result unchanged.
    let client_signature = "Authorization: AWS4-HMAC-SHA256 \
         Credential=openshell:resolve:env:v1_AWS_ACCESS_KEY_ID/x\nUser-Agent: x";
    let put = "Date: Fri, 24 May 2013 00:00:00 GMT\n\
               x-amz-storage-class: REDUCED_REDUNDANCY\nContent-Length: 21";
    for (line, fields, body, signature) in [
        (
            "GET /test.txt",
            "Range: bytes=0-9",
            "",
            "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41",
        ),
        (
            "PUT /test$file.text",
            put,
            "Welcome to Amazon S3.",
            "98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd",
        ),
        (
            "GET /?lifecycle",
            client_signature,
            "",
            "fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543",
        ),
        (
            "GET /?prefix=J&max-keys=2",
            "",
            "",
            "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7",
        ),
    ] {
        let sent = sign(
            &example_setup().load().await,
            SigningMode::FollowClient,
            line,
            fields,
            body,
        )
        .await
        .unwrap();
        let value = str::from_utf8(sent.fields.get("authorization").unwrap()).unwrap();
        assert!(value.starts_with(
            "AWS4-HMAC-SHA256 \
                 Credential=AKIAIOSFODNN7EXAMPLE/20130524/us-east-1/s3/aws4_request, "
        ));
        assert!(value.ends_with(signature), "{line}: {value}");
    }
    // An S3 path is an object's key, so its dots and doubled slashes stay.
    let key = sign(
        &example_setup().load().await,
        SigningMode::NoBody,
        "GET /a//../b%20c%2Fd",
        "",
        "",
    )
    .await
    .unwrap();
    assert_eq!(key.target.as_str(), "/a//../b%20c%2Fd");
}

#[tokio::test]
async fn the_mode_and_the_clients_header_select_the_payload_hash() {
    // These are the SHA-256 of an empty body and of another one, and the two markers of an unsigned
    // body.
    const EMPTY: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    const OTHER: &str = "44ce7dd67c959e0d3524ffac1771dfbba87d2b6b4b4e99e42034a8b803f8b072";
    const UNSIGNED: &str = "UNSIGNED-PAYLOAD";
    const STREAMED: &str = "STREAMING-UNSIGNED-PAYLOAD-TRAILER";
    let harness = example_setup().load().await;
    let content_sha256 = |content_sha256| format!("x-amz-content-sha256: {content_sha256}");
    // `Body` always hashes the body itself, which here is empty, and so rejects a chunked one.
    // `FollowClient` takes the client's hash or marker if it is valid, which `0000` is not. Chunks
    // that the client signed are always rejected, since it had only placeholders to sign with.
    let chunked = Err(SigningError::Chunked);
    let signed_chunks = Err(SigningError::SignedChunks);
    // Each case has the client's header, and the hash that is signed under `FollowClient`, `Body`
    // and `NoBody`.
    for (fields, expected) in [
        (String::new(), [Ok(EMPTY), Ok(EMPTY), Ok(UNSIGNED)]),
        (
            "Transfer-Encoding: chunked".into(),
            [Ok(UNSIGNED), chunked, Ok(UNSIGNED)],
        ),
        (content_sha256("0000"), [Ok(EMPTY), Ok(EMPTY), Ok(UNSIGNED)]),
        (content_sha256(OTHER), [Ok(OTHER), Ok(EMPTY), Ok(UNSIGNED)]),
        (
            content_sha256(UNSIGNED),
            [Ok(UNSIGNED), Ok(EMPTY), Ok(UNSIGNED)],
        ),
        (
            content_sha256(STREAMED),
            [Ok(STREAMED), chunked, Ok(STREAMED)],
        ),
        (
            content_sha256("STREAMING-AWS4-HMAC-SHA256-PAYLOAD"),
            [signed_chunks; 3],
        ),
    ] {
        for (mode, expected) in [
            SigningMode::FollowClient,
            SigningMode::Body,
            SigningMode::NoBody,
        ]
        .into_iter()
        .zip(expected)
        {
            let sent = sign(&harness, mode, "PUT /k", &fields, "").await;
            let payload =
                sent.map(|sent| sent.fields.get("x-amz-content-sha256").unwrap().to_vec());
            assert_eq!(
                payload,
                expected.map(Vec::from).map_err(CredentialError::from),
                "{mode:?} {fields}"
            );
        }
    }
}

#[tokio::test]
async fn aws_keys_only_sign_and_only_where_they_are_bound() {
    let harness = example_setup().load().await;
    let rules = rules(SigningMode::Body);
    // S3 would store this header with the object, from where the client could read the key back.
    let stored = "x-amz-meta-a: openshell:resolve:env:v1_AWS_SECRET_ACCESS_KEY";
    assert_eq!(
        sign(&harness, SigningMode::Body, "PUT /k", stored, "").await,
        Err(CredentialError::SigningKeyOnly)
    );
    let plain = get("/", "");
    // A presigned URL was authorized by someone else, so it gets no signer.
    let presigned = get("/k?X-Amz-Signature=1", "");
    assert_eq!(
        harness.scope("a.test", &plain).signer(&plain, rules).err(),
        Some(CredentialError::NotBound)
    );
    assert!(
        harness
            .scope(BUCKET, &presigned)
            .signer(&presigned, rules)
            .unwrap()
            .is_none()
    );
    let keyless = TestSetup::default().load().await;
    assert_eq!(
        keyless.scope("a.test", &plain).signer(&plain, rules).err(),
        Some(SigningError::NoKeys.into())
    );
}

#[tokio::test]
async fn the_clients_region_is_used_when_the_host_names_none() {
    let harness = example_setup().load().await;
    let rules = SigningRules {
        region: None,
        ..rules(SigningMode::NoBody)
    };
    // The host's region wins over the client's. If the client's is not a valid name, S3's global
    // host stands for us-east-1.
    for (host, client_region, expected) in [
        (BUCKET, "eu-west-1", "eu-west-1"),
        (BUCKET, "x, SignedHeaders=host", "us-east-1"),
        ("b.s3.eu-north-1.amazonaws.com", "us-east-1", "eu-north-1"),
    ] {
        let fields = format!(
            "Authorization: AWS4-HMAC-SHA256 \
             Credential=a/20130524/{client_region}/s3/aws4_request, S=1"
        );
        let mut request = get("/", &fields);
        let signer = harness
            .scope(host, &request)
            .signer(&request, rules)
            .unwrap()
            .unwrap();
        signer
            .sign(&mut request, b"", UNIX_EPOCH, &Limits::default())
            .unwrap();
        let value = str::from_utf8(request.fields.get("authorization").unwrap()).unwrap();
        assert!(
            value.contains(&format!("/19700101/{expected}/s3/")),
            "{value}"
        );
    }
}

#[tokio::test]
async fn nothing_is_signed_when_the_session_token_is_unreadable() {
    let config = "[[provider]]\nname = 'p'\nprofile = 'aws-s3'\n\
                  credentials = { key_id.env = 'KEY', secret_key.env = 'KEY', session.file = 'gone' }";
    let harness = TestSetup {
        config: config.into(),
        ..TestSetup::default()
    }
    .reload()
    .await;
    assert_eq!(
        sign(&harness, SigningMode::NoBody, "GET /", "", "").await,
        Err(CredentialError::UnreadableSecret)
    );
}

#[test]
fn a_region_is_read_from_a_host_name() {
    for (host, expected) in [
        ("b.s3.eu-west-1.amazonaws.com", Some("eu-west-1")),
        ("s3.dualstack.us-east-2.amazonaws.com", Some("us-east-2")),
        ("s3.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
        ("sts.amazonaws.com", None),
        ("b.s3.amazonaws.com", None),
        // A region counts only if it follows the name of a service.
        ("us-east-1.amazonaws.com", None),
    ] {
        assert_eq!(region::from_host(host), expected);
    }
}

#[tokio::test]
async fn the_signing_date_accounts_for_leap_years() {
    let harness = example_setup().load().await;
    // 2000 is a leap year, and 2100 is not.
    for (seconds, expected) in [
        (951_868_799, "20000229T235959Z"),
        (4_107_542_400, "21000301T000000Z"),
    ] {
        let mut request = get("/", "");
        let signer = harness
            .scope(BUCKET, &request)
            .signer(&request, rules(SigningMode::NoBody))
            .unwrap()
            .unwrap();
        signer
            .sign(
                &mut request,
                b"",
                UNIX_EPOCH + Duration::from_secs(seconds),
                &Limits::default(),
            )
            .unwrap();
        assert_eq!(request.fields.get("x-amz-date"), Some(expected.as_bytes()));
    }
}

/// The signature was computed separately, over the canonical path `/b/c%2520d%3Ce%3E/`, the query
/// `a=1%202&b=` and the header `x-note:one two,three`.
#[tokio::test]
async fn other_services_sign_the_path_normalized_and_encoded_twice() {
    let mut setup = example_setup();
    setup
        .variables
        .push(("AWS_SESSION_TOKEN", "session".into()));
    let rules = SigningRules {
        service: "execute-api",
        ..rules(SigningMode::Body)
    };
    let mut request = get(
        "/a/../b//c%20d<e>/?b&a=1+2",
        "X-Note: one \t two\nX-Note: three",
    );

    let signer = setup
        .load()
        .await
        .scope(BUCKET, &request)
        .signer(&request, rules)
        .unwrap()
        .unwrap();
    signer
        .sign(
            &mut request,
            b"",
            UNIX_EPOCH + EXAMPLE_TIME,
            &Limits::default(),
        )
        .unwrap();

    // Only the signature uses the normalized path. The target keeps its own, with the query encoded
    // as it was signed.
    assert_eq!(request.target.as_str(), "/a/../b//c%20d<e>/?b&a=1%202");
    assert_eq!(
        request.fields.get("x-amz-security-token"),
        Some(&b"session"[..])
    );
    let authorization = str::from_utf8(request.fields.get("authorization").unwrap()).unwrap();
    assert!(
        authorization.ends_with("4107be0e462406e9688be039a151e11890662fb6a9b3c61f4e690fee6627c9e4"),
        "{authorization}"
    );
}
