//! Fuzz targets for `weir-middleware`: the built-in `weir/secrets`, and the responses of a
//! middleware service.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use prost::Message;
use weir_l7::Authority;
use weir_l7::http::{Fields, Framing, Method, Request};
use weir_limits::{BodyPools, Settings};
use weir_middleware::{
    BufferedPayload, Chain, ChainError, ChainErrorKind, GrpcError, MiddlewareContext,
    MiddlewareRunner, Registration, RegistrationConfig, Registry, RequestChange, ServiceConnector,
    ServiceStream, SharedPayload,
};
use weir_net::BoxedFuture;
use weir_policy::Policy;
use weir_proto::middleware::{
    Decision, HttpRequestResult, MiddlewareBinding, MiddlewareManifest,
    SupervisorMiddlewareOperation as Operation, SupervisorMiddlewarePhase as Phase,
    ValidateConfigResponse,
};

use crate::{LIMITS, block_on};

const METHODS: [&str; 4] = [
    "Describe",
    "ValidateConfig",
    "EvaluateHttpRequest",
    "EvaluateWebSocketSession",
];
const PAYLOAD_BYTES: u64 = 1024;

/// In an input to [`secrets`], this byte expands to [`FILLER`], so that the fuzzer can easily reach
/// a token's length.
const FILLER_BYTE: u8 = 1;
const FILLER: &[u8] = b"A1B2C3D4";

static DESTINATION: LazyLock<Authority> =
    LazyLock::new(|| Authority::parse("a.test", Some(443)).unwrap());
static REDACTING_CHAIN: LazyLock<Chain> = LazyLock::new(|| secrets_chain("redact"));
static DENYING_CHAIN: LazyLock<Chain> = LazyLock::new(|| secrets_chain("deny"));
static SERVICE_POLICY: LazyLock<Policy> = LazyLock::new(|| policy_with_entry("middleware: guard"));
static REGISTRATION: LazyLock<Arc<Registration>> = LazyLock::new(|| {
    let table = format!(
        "name = 'guard'\ngrpc_endpoint = 'http://guard.test:1'\n\
         allow_insecure_transport = true\ntimeout = '30s'\n\
         max_payload_bytes = {PAYLOAD_BYTES}"
    );
    let config: RegistrationConfig = toml::from_str(&table).unwrap();
    Arc::new(config.register(Path::new(""), std::iter::empty()).unwrap())
});

/// Returns a policy with one middleware entry, which has the YAML keys `keys` and selects every
/// host.
fn policy_with_entry(keys: &str) -> Policy {
    let text = format!(
        "version: 1\nnetwork_middlewares:\n  \
         stage: {{ {keys}, endpoints: {{ include: ['**'] }} }}"
    );
    Policy::parse("fuzz.yaml", text.as_bytes(), &Settings::default()).unwrap()
}

fn context(service: MockService) -> MiddlewareContext {
    MiddlewareContext {
        limits: LIMITS.clone(),
        sandbox_id: "box".into(),
        signing_key: None,
        connector: Arc::new(service),
    }
}

fn secrets_chain(mode: &str) -> Chain {
    let keys =
        format!("middleware: weir/secrets, config: {{ mode: {mode}, patterns: ['id-[0-9]+.'] }}");
    let registry = Registry::new(
        &policy_with_entry(&keys),
        &[],
        &context(MockService::default()),
    )
    .unwrap();
    registry.select(&DESTINATION.host).unwrap()
}

struct PlainPayload(Vec<u8>);

impl BufferedPayload for PlainPayload {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Runs a POST with one header through `chain`, and returns the headers and the body that would be
/// forwarded.
async fn evaluate(
    chain: &Chain,
    name: &str,
    value: &str,
    body: &[u8],
) -> Result<(Fields, Vec<u8>), ChainError> {
    let mut fields = Fields::default();
    fields.append(name, value.as_bytes()).unwrap();
    let target = weir_l7::Target::parse("/".into(), &LIMITS).unwrap();
    let mut request = Request::new(
        Method::parse("POST").unwrap(),
        target,
        fields,
        Framing::Length(body.len() as u64),
    );
    let payload: SharedPayload = Arc::new(PlainPayload(body.into()));

    let runner = MiddlewareRunner::new(&LIMITS, &BodyPools::new(&LIMITS));
    let mut evaluation = chain.evaluate_request(&runner, &DESTINATION, true, &request);
    let forwarded = match evaluation
        .next_change(&mut request, &payload, &mut Vec::new())
        .await?
    {
        Some(RequestChange::Body(replacement)) => replacement,
        Some(RequestChange::Fields) | None => body.into(),
    };
    assert_eq!(request.framing, Framing::Length(forwarded.len() as u64));
    Ok((request.fields, forwarded))
}

/// Returns the body that `chain` forwards for a body with this `Content-Encoding`.
fn scan(chain: &Chain, coding: &str, body: &[u8]) -> Result<Vec<u8>, ChainError> {
    let (_fields, forwarded) = block_on(evaluate(chain, "Content-Encoding", coding, body))?;
    Ok(forwarded)
}

/// Treats the input as a request body for `weir/secrets`.
pub(crate) fn secrets(input: &[u8]) {
    // No decoder may panic, whatever follows its magic number.
    for (coding, magic) in [("gzip", &b"\x1f\x8b"[..]), ("zstd", b"\x28\xb5\x2f\xfd")] {
        if input.starts_with(magic) {
            let _ = scan(&REDACTING_CHAIN, coding, input);
        }
    }

    // The two modes agree on whether there is a secret. Text stays text, and anything else keeps
    // its length.
    let pieces = input
        .chunks(1)
        .map(|byte| if byte == [FILLER_BYTE] { FILLER } else { byte });
    let body = pieces.collect::<Vec<_>>().concat();
    let redacted = scan(&REDACTING_CHAIN, "identity", &body).unwrap();
    match scan(&DENYING_CHAIN, "identity", &body) {
        Ok(forwarded) => assert!(forwarded == body && redacted == body),
        Err(error) => assert_eq!(error.kind, ChainErrorKind::Denied),
    }
    if str::from_utf8(&body).is_ok() && !body.contains(&0) {
        assert!(str::from_utf8(&redacted).is_ok());
    } else {
        assert_eq!(redacted.len(), body.len());
    }

    // A token that is inserted into the body is redacted, whatever surrounds it.
    let token = [b"ghp_", &b"z9Y8".repeat(9)[..]].concat();
    let count_tokens = |bytes: &[u8]| {
        bytes
            .windows(token.len())
            .filter(|window| *window == token)
            .count()
    };
    let (before, after) = body.split_at(body.len() / 2);
    let forwarded = scan(
        &REDACTING_CHAIN,
        "identity",
        &[before, b" ", &token, after].concat(),
    )
    .unwrap();
    assert!(count_tokens(&forwarded) <= count_tokens(&body));

    // Compression does not change the result. It is slow, so only a body that contains a secret is
    // tried.
    if redacted != body {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&body).unwrap();
        let forwarded = scan(&REDACTING_CHAIN, "gzip", &encoder.finish().unwrap()).unwrap();
        let mut decoded = Vec::new();
        flate2::read::GzDecoder::new(&forwarded[..])
            .read_to_end(&mut decoded)
            .unwrap();
        assert_eq!(decoded, redacted);
    }
}

/// Treats the input as a service's response. The first byte selects a method, and the rest is the
/// response to it. For a WebSocket session, that is a whole stream of messages, each with its gRPC
/// prefix.
pub(crate) fn reply(input: &[u8]) {
    let Some((selector, response)) = input.split_first() else {
        return;
    };
    let method = METHODS[usize::from(*selector) % METHODS.len()];
    let context = context(MockService {
        method,
        response: Bytes::copy_from_slice(response),
    });
    if method == "EvaluateHttpRequest" {
        assert_request_follows_result(&context, response);
    } else {
        assert_check_output_is_printable(&context);
    }
}

/// Runs `weir middleware check`, which calls every method, and asserts that its output has no
/// control characters.
fn assert_check_output_is_printable(context: &MiddlewareContext) {
    let entries = [&SERVICE_POLICY.middlewares()[0]];
    for step in block_on(weir_middleware::check_service(
        &REGISTRATION,
        &entries,
        SERVICE_POLICY.settings(),
        context,
    )) {
        let text = step.outcome.unwrap_or_else(|error| error.to_string());
        assert!(
            !text.contains(|character: char| character.is_control() && character != '\n'),
            "{text:?}"
        );
    }
}

/// Asserts that a request's outcome agrees with prost's own decoding of `response`, and that its
/// protected header survives.
fn assert_request_follows_result(context: &MiddlewareContext, response: &[u8]) {
    let outcome = block_on(async {
        let registry =
            Registry::new(&SERVICE_POLICY, &[Arc::clone(&REGISTRATION)], context).unwrap();
        evaluate(
            &registry.select(&DESTINATION.host).unwrap(),
            "Authorization",
            "Bearer a",
            b"body",
        )
        .await
    });
    let decoded = HttpRequestResult::decode(response);
    match outcome {
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control));
            if let (ChainErrorKind::Denied, Ok(result)) = (error.kind, decoded) {
                assert_eq!(result.decision(), Decision::Deny);
            }
        }
        Ok((fields, body)) => {
            let result = decoded.unwrap();
            assert_eq!(result.decision(), Decision::Allow);
            assert_eq!(
                body,
                if result.has_body {
                    &result.body[..]
                } else {
                    b"body"
                }
            );
            let others = fields
                .iter()
                .filter(|(name, _)| !name.starts_with("x-openshell-middleware-"));
            assert_eq!(
                others.collect::<Vec<_>>(),
                [("Authorization", &b"Bearer a"[..])]
            );
            assert!(
                fields
                    .iter()
                    .all(|(_, value)| !value.iter().any(|byte| b"\0\r\n".contains(byte)))
            );
        }
    }
}

/// A gRPC server in memory, which sends `response` for one method and a valid response for the
/// others.
#[derive(Clone, Default)]
struct MockService {
    method: &'static str,
    response: Bytes,
}

impl ServiceConnector for MockService {
    fn connect<'a>(
        &'a self,
        _: &'a Authority,
    ) -> BoxedFuture<'a, Result<Box<dyn ServiceStream>, GrpcError>> {
        let (client, server) = tokio::io::duplex(1 << 16);
        let service = self.clone();
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(server).await?;
            while let Some((request, response)) = connection.accept().await.transpose()? {
                tokio::spawn(service.clone().serve(request, response));
            }
            Ok::<_, h2::Error>(())
        });
        Box::pin(async { Ok(Box::new(client) as _) })
    }
}

impl MockService {
    async fn serve(
        self,
        request: http::Request<h2::RecvStream>,
        mut response: h2::server::SendResponse<Bytes>,
    ) -> Result<(), h2::Error> {
        let head = http::Response::builder()
            .header("content-type", "application/grpc")
            .body(())
            .unwrap();
        let mut stream = response.send_response(head, false)?;
        stream.send_data(
            self.response_body(request.uri().path().rsplit('/').next().unwrap()),
            false,
        )?;
        stream.send_trailers(
            [("grpc-status".parse().unwrap(), 0.into())]
                .into_iter()
                .collect(),
        )?;

        let mut body = request.into_body();
        while let Some(data) = body.data().await.transpose()? {
            body.flow_control().release_capacity(data.len())?;
        }
        Ok(())
    }

    /// Returns the HTTP/2 body of the response to `method`, including the gRPC prefix.
    fn response_body(&self, method: &str) -> Bytes {
        let binding = |operation: Operation| MiddlewareBinding {
            operation: operation.into(),
            phase: Phase::PreCredentials.into(),
            max_payload_bytes: PAYLOAD_BYTES,
            timeout: String::new(),
        };
        let message = match method {
            "EvaluateWebSocketSession" if method == self.method => return self.response.clone(),
            _ if method == self.method => self.response.to_vec(),
            "Describe" => {
                let bindings = [Operation::HttpRequest, Operation::WebsocketMessage]
                    .map(binding)
                    .into();
                MiddlewareManifest {
                    name: "guard".into(),
                    bindings,
                    ..Default::default()
                }
                .encode_to_vec()
            }
            "ValidateConfig" => ValidateConfigResponse {
                valid: true,
                ..Default::default()
            }
            .encode_to_vec(),
            _ => HttpRequestResult {
                decision: Decision::Allow.into(),
                ..Default::default()
            }
            .encode_to_vec(),
        };
        [
            &[0][..],
            &u32::try_from(message.len()).unwrap().to_be_bytes(),
            &message,
        ]
        .concat()
        .into()
    }
}
