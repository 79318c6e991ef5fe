//! What a service is sent, with the bound on each part.
//!
//! Fields may come in any order, so the two large ones, config and payload, follow the rest from where they lie.

use prost::Message;
use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde_json::{Map, Value};
use weir_l7::Authority;
use weir_l7::http::Request;
use weir_limits::middleware::{CONTEXT_BYTES, HEADER_BYTES, HEADERS, TARGET_BYTES};
use weir_limits::{Exceeded, Limits};
use weir_proto::middleware::web_socket_session_event::Event;
use weir_proto::middleware::{
    HttpRequestEvaluation, HttpRequestTarget, RequestContext, SupervisorMiddlewarePhase, ValidateConfigRequest,
    WebSocketMessage, WebSocketPreflight, WebSocketSessionEvent,
};

use crate::random_uuid;
use crate::remote::headers;

const PHASE: i32 = SupervisorMiddlewarePhase::PreCredentials as i32;

/// An entry's `config`, as an encoded `Struct`.
pub(crate) struct Config(Vec<u8>);

/// What every stage is told of one request or upgrade.
pub(crate) struct Subject {
    context: RequestContext,
    target: HttpRequestTarget,
}

/// One message: each run of encoded fields, which ends with the key and length of the bytes beside it.
pub(crate) struct Envelope<'a>(Vec<(Vec<u8>, &'a [u8])>);

impl Config {
    pub(crate) fn new(config: &Map<String, Value>) -> Self {
        Self(object(config).encode_to_vec())
    }

    pub(crate) fn size(&self) -> usize {
        self.0.len()
    }
}

fn object(map: &Map<String, Value>) -> Struct {
    Struct { fields: map.iter().map(|(key, json)| (key.clone(), value(json))).collect() }
}

fn value(json: &Value) -> prost_types::Value {
    let kind = match json {
        Value::Null => Kind::NullValue(0),
        Value::Bool(truth) => Kind::BoolValue(*truth),
        Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
        Value::String(text) => Kind::StringValue(text.clone()),
        Value::Array(items) => Kind::ListValue(ListValue { values: items.iter().map(value).collect() }),
        Value::Object(map) => Kind::StructValue(object(map)),
    };
    prost_types::Value { kind: Some(kind) }
}

impl Subject {
    pub(crate) fn new(sandbox: &str, scheme: &str, to: &Authority, request: &Request) -> Self {
        let context = RequestContext {
            request_id: random_uuid(),
            sandbox_id: sandbox.into(),
            originating_process: None,
            sandbox_name: sandbox.into(),
            workspace: "default".into(),
        };
        let path = request.target.canonical();
        let target = HttpRequestTarget {
            scheme: scheme.into(),
            host: to.host.as_str().into(),
            port: to.port.into(),
            method: request.method.as_str().into(),
            path: path.as_ref().map_or_else(|_| request.target.path(), |path| path.as_str()).into(),
            query: request.target.query().filter(|_| scheme.starts_with("http")).unwrap_or_default().into(),
        };
        Self { context, target }
    }

    fn checked(&self, limits: &Limits) -> Result<(Option<RequestContext>, Option<HttpRequestTarget>), Exceeded> {
        limits.check(CONTEXT_BYTES, self.context.encoded_len())?;
        limits.check(TARGET_BYTES, self.target.encoded_len())?;
        Ok((Some(self.context.clone()), Some(self.target.clone())))
    }
}

impl<'a> Envelope<'a> {
    pub(crate) fn validation(name: &str, config: &'a Config) -> Self {
        Self::of(&ValidateConfigRequest { config: None, middleware_name: name.into() }, 1, &config.0)
    }

    pub(crate) fn request(
        (name, config): (&str, &'a Config),
        subject: &Subject,
        (request, body): (&Request, &'a [u8]),
        limits: &Limits,
    ) -> Result<Self, Exceeded> {
        let (context, target) = subject.checked(limits)?;
        let headers = headers::visible(&request.fields);
        limits.check(HEADERS, headers.len())?;
        limits.check(HEADER_BYTES, headers.iter().map(Message::encoded_len).sum())?;
        let middleware_name = name.into();
        let rest = HttpRequestEvaluation { phase: PHASE, context, target, headers, middleware_name, ..<_>::default() };
        let mut envelope = Self::of(&rest, 3, &config.0);
        envelope.0.push((opening(6, body.len()), body));
        Ok(envelope)
    }

    pub(crate) fn preflight(
        (name, config): (&str, &'a Config),
        subject: &Subject,
        subprotocols: &[String],
        limits: &Limits,
    ) -> Result<Self, Exceeded> {
        let (context, target) = subject.checked(limits)?;
        let rest = WebSocketPreflight {
            session_id: subject.context.request_id.clone(),
            phase: PHASE,
            context,
            target,
            requested_subprotocols: subprotocols.into(),
            middleware_name: name.into(),
            config: None,
        };
        Ok(Self::of(&rest, 7, &config.0).into_event(1))
    }

    pub(crate) fn message(sequence: u64, text: &'a [u8]) -> Self {
        Self::of(&WebSocketMessage { sequence, payload: None }, 2, text).into_event(3)
    }

    /// `rest`, and then `bytes` as its field `number`.
    fn of(rest: &impl Message, number: u8, bytes: &'a [u8]) -> Self {
        Self(vec![([rest.encode_to_vec(), opening(number, bytes.len())].concat(), bytes)])
    }

    fn into_event(mut self, number: u8) -> Self {
        let length = self.parts().iter().map(|part| part.len()).sum();
        self.0.insert(0, (opening(number, length), &[]));
        self
    }

    pub(crate) fn parts(&self) -> Vec<&[u8]> {
        self.0.iter().flat_map(|(fields, bytes)| [fields, *bytes]).collect()
    }
}

/// The key and the length of a field whose number is below 16.
pub(crate) fn opening(number: u8, length: usize) -> Vec<u8> {
    let mut opening = vec![number << 3 | 2];
    // A vector always has room.
    let _ = prost::encode_length_delimiter(length, &mut opening);
    opening
}

/// An event with no large part.
pub(crate) fn event(event: Event) -> Vec<u8> {
    WebSocketSessionEvent { event: Some(event) }.encode_to_vec()
}

#[cfg(test)]
mod tests {
    use weir_l7::Url;
    use weir_l7::http::{Fields, Framing, Method};

    use super::*;

    /// No head that weir accepts is large enough for most of these, so they are tried here.
    #[test]
    fn each_part_of_a_request_is_bounded() {
        let (limits, config) = (Limits::default(), Config::new(&Map::new()));
        let url = Url::parse(b"http://a/", &limits).unwrap();
        let limit_hit = |change: &dyn Fn(&mut Subject, &mut Fields)| {
            let mut request =
                Request::new(Method::parse("GET").unwrap(), url.target.clone(), Fields::default(), Framing::None);
            let mut subject = Subject { context: <_>::default(), target: <_>::default() };
            change(&mut subject, &mut request.fields);
            Envelope::request(("m", &config), &subject, (&request, b""), &limits).err().map(Exceeded::limit)
        };
        for past in [0, 1] {
            let expected = |limit| (past == 1).then_some(limit);
            let text = |length: usize| "x".repeat(length + past);
            assert_eq!(limit_hit(&|to, _| to.context.workspace = text(4096 - 3)), expected(CONTEXT_BYTES));
            assert_eq!(limit_hit(&|to, _| to.target.query = text(32_768 - 4)), expected(TARGET_BYTES));
            let long = |_: &mut Subject, fields: &mut Fields| fields.append("a", text(65_536 - 7).as_bytes()).unwrap();
            assert_eq!(limit_hit(&long), expected(HEADER_BYTES));
            let many = |_: &mut Subject, fields: &mut Fields| {
                (0..128 + past).map(|_| "a").chain(["cookie"]).for_each(|name| fields.append(name, b"").unwrap());
            };
            assert_eq!(limit_hit(&many), expected(HEADERS));
        }
    }
}
