//! Encodes the messages that are sent to a service, and checks the limit on each of their parts.
//!
//! The config and the payload are large, so they are not copied into a protobuf struct. Protobuf
//! allows fields in any order, so the small fields are encoded first, and the large ones follow as
//! borrowed slices.

use prost::Message;
use prost_types::value::Kind;
use prost_types::{ListValue, NullValue, Struct};
use serde_json::{Map, Value};
use weir_l7::Authority;
use weir_l7::http::{Fields, Request};
use weir_limits::middleware::{CONTEXT_BYTES, HEADER_BYTES, HEADERS, TARGET_BYTES};
use weir_limits::{Exceeded, Limits};
use weir_proto::middleware::web_socket_session_event::Event;
use weir_proto::middleware::{
    HttpRequestEvaluation, HttpRequestTarget, RequestContext, SupervisorMiddlewarePhase,
    ValidateConfigRequest, WebSocketMessage, WebSocketPreflight, WebSocketSessionEvent,
};

use super::headers;
use super::random_uuid::random_uuid;

/// Middleware always runs before credentials are injected, so a service never sees a secret that
/// weir adds.
const PHASE: i32 = SupervisorMiddlewarePhase::PreCredentials as i32;

/// The numbers, from middleware.proto, of the fields that are encoded by hand.
mod field_number {
    pub(super) const VALIDATION_CONFIG: u8 = 1;
    pub(super) const REQUEST_CONFIG: u8 = 3;
    pub(super) const REQUEST_BODY: u8 = 6;
    pub(super) const PREFLIGHT_CONFIG: u8 = 7;
    pub(super) const MESSAGE_TEXT: u8 = 2;
    pub(super) const EVENT_PREFLIGHT: u8 = 1;
    pub(super) const EVENT_MESSAGE: u8 = 3;
}

/// A policy entry's `config`, encoded once as a `google.protobuf.Struct`.
pub(crate) struct EncodedConfig(Vec<u8>);

/// The description of one request or upgrade that every service in its chain is sent.
pub(crate) struct RequestMetadata {
    context: RequestContext,
    target: HttpRequestTarget,
}

/// One encoded message, in segments that are sent one after another.
pub(super) struct Envelope<'a>(Vec<Segment<'a>>);

struct Segment<'a> {
    /// Encoded fields, ending with the key and the length of the field whose value comes next.
    encoded: Vec<u8>,
    /// That value, unless it is in the following segments.
    borrowed: &'a [u8],
}

impl EncodedConfig {
    /// Encodes `config`. All of its numbers become doubles.
    pub(crate) fn new(config: &Map<String, Value>) -> Self {
        Self(to_proto_struct(config).encode_to_vec())
    }

    /// Returns the encoded size in bytes.
    pub(crate) fn size(&self) -> usize {
        self.0.len()
    }
}

fn to_proto_struct(object: &Map<String, Value>) -> Struct {
    Struct {
        fields: object
            .iter()
            .map(|(key, json)| (key.clone(), to_proto_value(json)))
            .collect(),
    }
}

fn to_proto_value(json: &Value) -> prost_types::Value {
    let kind = match json {
        Value::Null => Kind::NullValue(NullValue::NullValue.into()),
        Value::Bool(value) => Kind::BoolValue(*value),
        Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
        Value::String(text) => Kind::StringValue(text.clone()),
        Value::Array(items) => Kind::ListValue(ListValue {
            values: items.iter().map(to_proto_value).collect(),
        }),
        Value::Object(object) => Kind::StructValue(to_proto_struct(object)),
    };
    prost_types::Value { kind: Some(kind) }
}

impl RequestMetadata {
    /// Describes an HTTP request, under a new request id.
    pub(crate) fn for_request(
        sandbox_id: &str,
        destination: &Authority,
        tls: bool,
        request: &Request,
    ) -> Self {
        let mut metadata = Self::new(
            sandbox_id,
            if tls { "https" } else { "http" },
            destination,
            request,
        );
        metadata.target.query = request.target.query().unwrap_or_default().into();
        metadata
    }

    /// Describes a WebSocket upgrade for its preflight, which does not include the query.
    pub(crate) fn for_upgrade(
        sandbox_id: &str,
        destination: &Authority,
        tls: bool,
        request: &Request,
    ) -> Self {
        Self::new(
            sandbox_id,
            if tls { "wss" } else { "ws" },
            destination,
            request,
        )
    }

    fn new(sandbox_id: &str, scheme: &str, destination: &Authority, request: &Request) -> Self {
        let context = RequestContext {
            request_id: random_uuid(),
            sandbox_id: sandbox_id.into(),
            originating_process: None,
            sandbox_name: sandbox_id.into(),
            // weir has no workspaces, so this field of the protocol is constant.
            workspace: "default".into(),
        };
        let path = match request.target.canonical() {
            Ok(canonical) => canonical.as_str().into(),
            Err(_) => request.target.path().into(),
        };
        let target = HttpRequestTarget {
            scheme: scheme.into(),
            host: destination.host.as_str().into(),
            port: destination.port.into(),
            method: request.method.as_str().into(),
            path,
            query: String::new(),
        };
        Self { context, target }
    }

    fn check_limits(&self, limits: &Limits) -> Result<(), Exceeded> {
        limits.check(CONTEXT_BYTES, self.context.encoded_len())?;
        limits.check(TARGET_BYTES, self.target.encoded_len())
    }
}

impl<'a> Envelope<'a> {
    /// Encodes a `ValidateConfigRequest` for the service called `name`.
    pub(super) fn validation(name: &str, config: &'a EncodedConfig) -> Self {
        let small_fields = ValidateConfigRequest {
            config: None,
            middleware_name: name.into(),
        };
        Self::new(&small_fields, field_number::VALIDATION_CONFIG, &config.0)
    }

    /// Encodes an `HttpRequestEvaluation` for the service called `name`.
    pub(super) fn request(
        name: &str,
        config: &'a EncodedConfig,
        metadata: &RequestMetadata,
        fields: &Fields,
        body: &'a [u8],
        limits: &Limits,
    ) -> Result<Self, Exceeded> {
        metadata.check_limits(limits)?;
        let headers = headers::visible_headers(fields);
        limits.check(HEADERS, headers.len())?;
        limits.check(HEADER_BYTES, headers.iter().map(Message::encoded_len).sum())?;

        let small_fields = HttpRequestEvaluation {
            phase: PHASE,
            context: Some(metadata.context.clone()),
            target: Some(metadata.target.clone()),
            headers,
            middleware_name: name.into(),
            ..HttpRequestEvaluation::default()
        };
        let mut envelope = Self::new(&small_fields, field_number::REQUEST_CONFIG, &config.0);
        envelope.0.push(Segment {
            encoded: field_header(field_number::REQUEST_BODY, body.len()),
            borrowed: body,
        });
        Ok(envelope)
    }

    /// Encodes the `preflight` event of a WebSocket session for the service called `name`.
    pub(super) fn preflight(
        name: &str,
        config: &'a EncodedConfig,
        metadata: &RequestMetadata,
        subprotocols: &[String],
        limits: &Limits,
    ) -> Result<Self, Exceeded> {
        metadata.check_limits(limits)?;
        let small_fields = WebSocketPreflight {
            session_id: metadata.context.request_id.clone(),
            phase: PHASE,
            context: Some(metadata.context.clone()),
            target: Some(metadata.target.clone()),
            requested_subprotocols: subprotocols.into(),
            middleware_name: name.into(),
            config: None,
        };
        Ok(
            Self::new(&small_fields, field_number::PREFLIGHT_CONFIG, &config.0)
                .into_event(field_number::EVENT_PREFLIGHT),
        )
    }

    /// Encodes the `message` event for one text message.
    pub(super) fn message(sequence: u64, text: &'a [u8]) -> Self {
        let small_fields = WebSocketMessage {
            sequence,
            payload: None,
        };
        Self::new(&small_fields, field_number::MESSAGE_TEXT, text)
            .into_event(field_number::EVENT_MESSAGE)
    }

    /// Encodes `small_fields`, followed by `large_value` as the field `large_field`.
    fn new(small_fields: &impl Message, large_field: u8, large_value: &'a [u8]) -> Self {
        let encoded = [
            small_fields.encode_to_vec(),
            field_header(large_field, large_value.len()),
        ]
        .concat();
        Self(vec![Segment {
            encoded,
            borrowed: large_value,
        }])
    }

    /// Nests this message in a `WebSocketSessionEvent`, as the field `event_field`.
    fn into_event(mut self, event_field: u8) -> Self {
        let length = self
            .0
            .iter()
            .map(|segment| segment.encoded.len() + segment.borrowed.len())
            .sum();
        self.0.insert(
            0,
            Segment {
                encoded: field_header(event_field, length),
                borrowed: &[],
            },
        );
        self
    }

    /// Returns the slices whose concatenation is the message.
    pub(super) fn parts(&self) -> Vec<&[u8]> {
        self.0
            .iter()
            .flat_map(|segment| [&segment.encoded, segment.borrowed])
            .collect()
    }
}

/// Encodes the key and the length of a length-delimited field. `number` must be below 16, so that
/// the key is one byte.
pub(super) fn field_header(number: u8, length: usize) -> Vec<u8> {
    const LENGTH_DELIMITED: u8 = 2;
    let mut header = vec![number << 3 | LENGTH_DELIMITED];
    // Writing to a vector cannot fail.
    let _ = prost::encode_length_delimiter(length, &mut header);
    header
}

/// Encodes a session event that has no large field.
pub(crate) fn encode_event(event: Event) -> Vec<u8> {
    WebSocketSessionEvent { event: Some(event) }.encode_to_vec()
}

#[cfg(test)]
mod tests {
    use weir_limits::Limit;

    use super::*;

    /// Returns the limit that is exceeded by an empty request once `change` has been applied to it.
    fn exceeded_limit(change: impl FnOnce(&mut RequestMetadata, &mut Fields)) -> Option<Limit> {
        let mut metadata = RequestMetadata {
            context: RequestContext::default(),
            target: HttpRequestTarget::default(),
        };
        let mut fields = Fields::default();
        change(&mut metadata, &mut fields);
        let config = EncodedConfig::new(&Map::new());
        Envelope::request("m", &config, &metadata, &fields, b"", &Limits::default())
            .err()
            .map(Exceeded::limit)
    }

    /// No head that weir accepts is large enough to reach most of these limits, so they are tested
    /// here.
    #[test]
    fn each_part_of_a_request_is_bounded() {
        for excess in [0, 1] {
            let expected = |limit| if excess == 0 { None } else { Some(limit) };
            // Each length below is the limit, less the bytes of protobuf keys and lengths.
            let text = |length: usize| "x".repeat(length + excess);

            let large_context =
                exceeded_limit(|metadata, _| metadata.context.workspace = text(4096 - 3));
            assert_eq!(large_context, expected(CONTEXT_BYTES));

            let large_target =
                exceeded_limit(|metadata, _| metadata.target.query = text(32_768 - 4));
            assert_eq!(large_target, expected(TARGET_BYTES));

            let large_header = exceeded_limit(|_, fields| {
                fields.append("a", text(65_536 - 7).as_bytes()).unwrap()
            });
            assert_eq!(large_header, expected(HEADER_BYTES));

            let many_headers = exceeded_limit(|_, fields| {
                for _ in 0..128 + excess {
                    fields.append("a", b"").unwrap();
                }
                // A protected header is not sent, and so does not count.
                fields.append("cookie", b"").unwrap();
            });
            assert_eq!(many_headers, expected(HEADERS));
        }
    }
}
