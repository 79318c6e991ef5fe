//! Tests of a token grant, which exchanges a SPIFFE identity token (a JWT-SVID) for an access
//! token. The SPIFFE Workload API is a mock, on a Unix socket in the test's own directory.

use std::io::ErrorKind;

use bytes::Bytes;
use tokio::net::UnixListener;

use super::harness::{PROVIDER_TABLE, TestSetup};
use crate::{CredentialError, TokenError};

const SOCKET_NAME: &str = "workload.sock";

// These are gRPC status codes.
const OK: u16 = 0;
const PERMISSION_DENIED: u16 = 7;

// These are field numbers in SPIFFE's workload.proto.
const SVIDS_FIELD: u32 = 1;
const SVID_FIELD: u32 = 2;

/// This flag starts a gRPC message that is not compressed.
const UNCOMPRESSED: u8 = 0;

/// Returns a setup whose one credential is a token grant.
fn grant_setup() -> TestSetup {
    let mut setup =
        TestSetup::with_credential("token_grant: { token_endpoint: 'http://127.0.0.1:1/t' }");
    let socket = setup.directory.path().join(SOCKET_NAME);
    setup.config = format!(
        "{PROVIDER_TABLE}workload_api = 'unix://{}'",
        socket.display()
    );
    setup
}

/// Encodes a length-delimited protobuf field.
fn field(number: u32, value: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::bytes::encode(number, &value.to_vec(), &mut encoded);
    encoded
}

/// Answers the first call on the setup's socket with one JWT-SVID, and then with the gRPC status
/// `status`.
fn serve_svid(setup: &TestSetup, svid: &str, status: u16) {
    let listener = UnixListener::bind(setup.directory.path().join(SOCKET_NAME)).unwrap();
    let message = field(SVIDS_FIELD, &field(SVID_FIELD, svid.as_bytes()));
    let framed = [
        &[UNCOMPRESSED][..],
        &u32::try_from(message.len()).unwrap().to_be_bytes(),
        &message,
    ]
    .concat();
    tokio::spawn(async move {
        let (stream, _) = listener.accept().await.unwrap();
        let mut connection = h2::server::handshake(stream).await.unwrap();
        let (request, mut respond) = connection.accept().await.unwrap().unwrap();
        assert_eq!(request.uri().path(), "/SpiffeWorkloadAPI/FetchJWTSVID");
        assert_eq!(request.headers()["workload.spiffe.io"], "true");

        let head = http::Response::builder()
            .header("content-type", "application/grpc")
            .body(())
            .unwrap();
        let end_of_stream = false;
        let mut body = respond.send_response(head, end_of_stream).unwrap();
        body.send_data(Bytes::from(framed), end_of_stream).unwrap();
        body.send_trailers(
            [("grpc-status".parse().unwrap(), status.into())]
                .into_iter()
                .collect(),
        )
        .unwrap();
        // Accepting is what drives the connection, and so sends the response.
        connection.accept().await;
    });
}

#[tokio::test]
async fn a_jwt_svid_is_exchanged_for_the_token_that_a_request_carries() {
    let setup = grant_setup();
    serve_svid(&setup, "an.svid", OK);
    setup.issuer.queue_json(r#"{"access_token":"granted"}"#);

    let sent = setup
        .load()
        .await
        .inject("/", "Authorization: from the client")
        .await;
    assert_eq!(sent.unwrap(), "/ Authorization: Bearer granted");
    assert!(setup.issuer.forms()[0].ends_with("&client_assertion=an.svid"));
}

#[tokio::test]
async fn a_failure_of_the_workload_api_gives_a_typed_error() {
    let error_of = async |setup: &TestSetup| match setup.load().await.inject("/", "").await {
        Err(CredentialError::Token(error)) => error,
        other => panic!("{other:?}"),
    };
    // Nothing listens on this setup's socket.
    assert_eq!(
        error_of(&grant_setup()).await,
        TokenError::WorkloadApi(ErrorKind::NotFound)
    );

    for (svid, status) in [("", OK), ("an.svid", PERMISSION_DENIED)] {
        let setup = grant_setup();
        serve_svid(&setup, svid, status);
        assert_eq!(error_of(&setup).await, TokenError::NoIdentity);
    }

    let setup = grant_setup();
    // With its framing, this SVID exceeds the default limit of 64 KiB.
    serve_svid(&setup, &"x".repeat(65_536), OK);
    let error = error_of(&setup).await;
    assert!(
        matches!(error, TokenError::Limit(exceeded) if exceeded.limit().id() == "tokens.reply_bytes"),
        "{error}"
    );
}
