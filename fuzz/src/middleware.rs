//! The built-in `weir/secrets`, and what a middleware service answers.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use prost::Message;
use weir_l7::Authority;
use weir_l7::http::{Fields, Framing, Method, Request};
use weir_limits::{BodyPools, Settings};
use weir_middleware::{
    BufferedPayload, Chain, ChainError, ChainErrorKind, GrpcError, MiddlewareContext, MiddlewareRunner, Registration,
    RegistrationConfig, Registry, RequestChange, ServiceConnector, ServiceStream, SharedPayload,
};
use weir_net::BoxedFuture;
use weir_policy::Policy;
use weir_proto::middleware::{
    Decision, HttpRequestResult, MiddlewareBinding, MiddlewareManifest, SupervisorMiddlewareOperation as Operation,
    SupervisorMiddlewarePhase as Phase, ValidateConfigResponse,
};

use crate::{LIMITS, block_on};

const METHODS: [&str; 4] = ["Describe", "ValidateConfig", "EvaluateHttpRequest", "EvaluateWebSocketSession"];
const PAYLOAD_BYTES: u64 = 1024;

/// In an input to `secrets`, this byte stands for eight characters of a token, so that whole tokens are within reach.
const FILLER: (u8, &[u8]) = (1, b"A1B2C3D4");

static TO: LazyLock<Authority> = LazyLock::new(|| Authority::parse("a.test", Some(443)).unwrap());
static REDACT: LazyLock<Chain> = LazyLock::new(|| builtin("redact"));
static DENY: LazyLock<Chain> = LazyLock::new(|| builtin("deny"));
static REMOTE: LazyLock<Policy> = LazyLock::new(|| policy("middleware: guard"));
static GUARD: LazyLock<Arc<Registration>> = LazyLock::new(|| {
    let keys =
        "name = 'guard'\ngrpc_endpoint = 'http://guard.test:1'\nallow_insecure_transport = true\ntimeout = '30s'";
    let section: RegistrationConfig = toml::from_str(&format!("{keys}\nmax_payload_bytes = {PAYLOAD_BYTES}")).unwrap();
    Arc::new(section.register(Path::new(""), [].into_iter()).unwrap())
});

fn policy(stage: &str) -> Policy {
    let text = format!("version: 1\nnetwork_middlewares:\n  stage: {{ {stage}, endpoints: {{ include: ['**'] }} }}");
    Policy::parse("fuzz.yaml", text.as_bytes(), &Settings::default()).unwrap()
}

fn environment(service: Service) -> MiddlewareContext {
    MiddlewareContext {
        limits: LIMITS.clone(),
        sandbox_id: "box".into(),
        signing_key: None,
        connector: Arc::new(service),
    }
}

fn builtin(mode: &str) -> Chain {
    let policy = policy(&format!("middleware: weir/secrets, config: {{ mode: {mode}, patterns: ['id-[0-9]+.'] }}"));
    Registry::new(&policy, &[], &environment(Service::default())).unwrap().select(&TO.host).unwrap()
}

struct Held(Vec<u8>);

impl BufferedPayload for Held {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// The fields and the body with which a POST goes on.
async fn pass(chain: &Chain, field: (&str, &str), body: &[u8]) -> Result<(Fields, Vec<u8>), ChainError> {
    let (mut fields, target) = (Fields::default(), weir_l7::Target::parse("/".into(), &LIMITS).unwrap());
    fields.append(field.0, field.1.as_bytes()).unwrap();
    let mut request = Request::new(Method::parse("POST").unwrap(), target, fields, Framing::Length(body.len() as u64));
    let (runner, held): (_, SharedPayload) =
        (MiddlewareRunner::new(&LIMITS, &BodyPools::new(&LIMITS)), Arc::new(Held(body.into())));
    let change =
        chain.evaluate_request(&runner, &TO, true, &request).next_change(&mut request, &held, &mut Vec::new()).await?;
    let body = if let Some(RequestChange::Body(replacement)) = change { replacement } else { body.into() };
    assert_eq!(request.framing, Framing::Length(body.len() as u64));
    Ok((request.fields, body))
}

pub(crate) fn secrets(input: &[u8]) {
    let scan = |chain: &Chain, coding, body: &[u8]| {
        block_on(pass(chain, ("Content-Encoding", coding), body)).map(|(_, body)| body)
    };
    // Whatever is not a whole stream is refused, and no decoder panics.
    for (coding, magic) in [("gzip", &b"\x1f\x8b"[..]), ("zstd", b"\x28\xb5\x2f\xfd")] {
        if input.starts_with(magic) {
            let _ = scan(&REDACT, coding, input);
        }
    }

    let pieces = input.chunks(1).map(|byte| if byte[0] == FILLER.0 { FILLER.1 } else { byte });
    let body = pieces.collect::<Vec<_>>().concat();
    let redacted = scan(&REDACT, "identity", &body).unwrap();
    match scan(&DENY, "identity", &body) {
        Ok(passed) => assert!(passed == body && redacted == body),
        Err(stop) => assert!(matches!(stop.kind, ChainErrorKind::Denied)),
    }
    if str::from_utf8(&body).is_ok() && !body.contains(&0) {
        assert!(str::from_utf8(&redacted).is_ok());
    } else {
        assert_eq!(redacted.len(), body.len());
    }

    // Nothing around a token hides it.
    let token = [b"ghp_", &b"z9Y8".repeat(9)[..]].concat();
    let count = |bytes: &[u8]| bytes.windows(token.len()).filter(|window| *window == token).count();
    let (before, after) = body.split_at(body.len() / 2);
    let planted = scan(&REDACT, "identity", &[before, b" ", &token, after].concat()).unwrap();
    assert!(count(&planted) <= count(&body));

    // Nor does compression. It is slow, so only what holds a secret is tried.
    if redacted != body {
        let (mut encoder, mut decoded) =
            (flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()), vec![]);
        encoder.write_all(&body).unwrap();
        let sent = scan(&REDACT, "gzip", &encoder.finish().unwrap()).unwrap();
        flate2::read::GzDecoder::new(&sent[..]).read_to_end(&mut decoded).unwrap();
        assert_eq!(decoded, redacted);
    }
}

/// The first byte picks a method, and the rest is the service's answer to it. For a WebSocket that is a whole stream of
/// messages, each with its gRPC prefix.
pub(crate) fn reply(input: &[u8]) {
    let Some((choice, answer)) = input.split_first() else { return };
    let method = METHODS[usize::from(*choice) % METHODS.len()];
    let environment = environment(Service { method, answer: Bytes::copy_from_slice(answer) });
    if method != "EvaluateHttpRequest" {
        let entries = [&REMOTE.middlewares()[0]];
        for step in block_on(weir_middleware::check_service(&GUARD, &entries, REMOTE.settings(), &environment)) {
            let (Ok(text) | Err(text)) = step.outcome;
            assert!(!text.contains(|character: char| character.is_control() && character != '\n'), "{text:?}");
        }
        return;
    }
    let outcome = block_on(async {
        let registry = Registry::new(&REMOTE, &[Arc::clone(&GUARD)], &environment).unwrap();
        pass(&registry.select(&TO.host).unwrap(), ("Authorization", "Bearer a"), b"body").await
    });
    let result = HttpRequestResult::decode(answer);
    match outcome {
        Err(stop) => {
            assert!(!stop.to_string().contains(char::is_control));
            assert!(
                !matches!(stop.kind, ChainErrorKind::Denied) || !result.is_ok_and(|it| it.decision() != Decision::Deny)
            );
        }
        Ok((fields, body)) => {
            let result = result.unwrap();
            assert_eq!(result.decision(), Decision::Allow);
            assert_eq!(body, if result.has_body { &result.body[..] } else { b"body" });
            let others = fields.iter().filter(|(name, _)| !name.starts_with("x-openshell-middleware-"));
            assert_eq!(others.collect::<Vec<_>>(), [("Authorization", &b"Bearer a"[..])]);
            assert!(fields.iter().all(|(_, value)| !value.iter().any(|byte| b"\0\r\n".contains(byte))));
        }
    }
}

/// A gRPC server in memory, which gives `answer` to one method and plays along with the others.
#[derive(Clone, Default)]
struct Service {
    method: &'static str,
    answer: Bytes,
}

impl ServiceConnector for Service {
    fn connect<'a>(&'a self, _: &'a Authority) -> BoxedFuture<'a, Result<Box<dyn ServiceStream>, GrpcError>> {
        let ((near, far), service) = (tokio::io::duplex(1 << 16), self.clone());
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(far).await?;
            while let Some((request, response)) = connection.accept().await.transpose()? {
                tokio::spawn(service.clone().serve(request, response));
            }
            Ok::<_, h2::Error>(())
        });
        Box::pin(async { Ok(Box::new(near) as _) })
    }
}

impl Service {
    async fn serve(
        self,
        request: http::Request<h2::RecvStream>,
        mut response: h2::server::SendResponse<Bytes>,
    ) -> Result<(), h2::Error> {
        let head = http::Response::builder().header("content-type", "application/grpc").body(()).unwrap();
        let mut stream = response.send_response(head, false)?;
        stream.send_data(self.stream_for(request.uri().path().rsplit('/').next().unwrap()), false)?;
        stream.send_trailers([("grpc-status".parse().unwrap(), 0.into())].into_iter().collect())?;
        let mut body = request.into_body();
        while let Some(data) = body.data().await.transpose()? {
            body.flow_control().release_capacity(data.len())?;
        }
        Ok(())
    }

    fn stream_for(&self, method: &str) -> Bytes {
        let binding = |operation: Operation| MiddlewareBinding {
            operation: operation.into(),
            phase: Phase::PreCredentials.into(),
            max_payload_bytes: PAYLOAD_BYTES,
            timeout: String::new(),
        };
        let message = match method {
            "EvaluateWebSocketSession" if method == self.method => return self.answer.clone(),
            _ if method == self.method => self.answer.to_vec(),
            "Describe" => {
                let bindings = [Operation::HttpRequest, Operation::WebsocketMessage].map(binding).into();
                MiddlewareManifest { name: "guard".into(), bindings, ..Default::default() }.encode_to_vec()
            }
            "ValidateConfig" => ValidateConfigResponse { valid: true, ..Default::default() }.encode_to_vec(),
            _ => HttpRequestResult { decision: Decision::Allow.into(), ..Default::default() }.encode_to_vec(),
        };
        [&[0][..], &u32::try_from(message.len()).unwrap().to_be_bytes(), &message].concat().into()
    }
}
