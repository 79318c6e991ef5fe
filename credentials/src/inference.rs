//! inference.local: which route serves a request, and what is sent there.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use weir_l7::http::{Fields, Request};
use weir_l7::{Authority, Url};
use weir_secrets::SecretSource;
use zeroize::Zeroizing;

use crate::credentials::Credentials;
use crate::error::{CredentialError, SetupError};
use crate::placeholder;
use crate::redact::Redactor;
use crate::secret::{Echo, Secret};
use crate::source::SourceReader;

/// The name under which the sandbox finds the operator's models, on port 443.
pub const INFERENCE_HOST: &str = "inference.local";

/// Whether this is where that name is served.
pub fn is_inference(to: &weir_l7::Authority) -> bool {
    to.port == 443 && to.host.as_str() == INFERENCE_HOST
}

const ANTHROPIC: &str = "anthropic_messages";
const BEDROCK: &str = "aws_bedrock_invoke";
const DISCOVERY: &str = "model_discovery";
/// Each protocol, its path, and whether it is a generation, which may stream.
const PROTOCOLS: [(&str, &str, bool); 8] = [
    ("openai_chat_completions", "/v1/chat/completions", true),
    ("openai_completions", "/v1/completions", true),
    ("openai_responses", "/v1/responses", true),
    (ANTHROPIC, "/v1/messages", true),
    (ANTHROPIC, "/v1/messages/count_tokens", false),
    ("openai_embeddings", "/v1/embeddings", false),
    (DISCOVERY, "/v1/models", false),
    (BEDROCK, "/model/", false),
];

/// The `[inference]` table of the operator file.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct InferenceConfig {
    route: Vec<RouteConfig>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RouteConfig {
    name: String,
    endpoint: String,
    model: String,
    protocols: Vec<String>,
    provider_type: Option<String>,
    api_key: Option<SecretSource>,
}

pub(crate) struct Route {
    url: Url,
    model: String,
    protocols: Vec<String>,
    kind: Option<String>,
    pub(crate) key: Option<Secret>,
    /// Whether it has an `api_key`. If that could not be read, there is no `key` and no call is made.
    needs_key: bool,
}

/// One request to inference.local, and the route that it takes.
pub struct InferenceCall<'a> {
    route: &'a Route,
    protocol: &'static str,
    path: String,
    generates: bool,
}

/// Why inference.local does not serve a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum InferenceError {
    #[error("inference.local has no routes")]
    NoRoutes,
    #[error("inference.local does not serve this method and path")]
    UnsupportedPath,
    #[error("no route of inference.local has the protocol `{0}`")]
    UnsupportedProtocol(&'static str),
    #[error("the body is not a plain JSON object, so the route's model cannot be set")]
    InvalidBody,
}

impl InferenceConfig {
    /// Whether it has no routes.
    pub fn is_empty(&self) -> bool {
        self.route.is_empty()
    }

    /// A key that cannot be read is no error here, and is added to `failures`.
    pub(crate) fn load(
        &self,
        sources: &mut SourceReader<'_>,
        failures: &mut Vec<SetupError>,
    ) -> Result<Vec<Route>, SetupError> {
        let mut routes = Vec::new();
        // OpenShell keeps a route of this name for its own use.
        for config in self.route.iter().filter(|config| config.name != "sandbox-system") {
            let named = |error| SetupError::Route(config.name.clone(), Box::new(error));
            routes.push(config.load(sources).map_err(named)?);
            failures.extend(sources.failures.drain(..).map(named));
        }
        Ok(routes)
    }
}

impl RouteConfig {
    fn load(&self, sources: &mut SourceReader<'_>) -> Result<Route, SetupError> {
        let url = Url::parse(self.endpoint.as_bytes(), sources.setup.limits).ok();
        let url = url.filter(|url| self.endpoint.starts_with("http") && url.target.query().is_none());
        let protocols: Vec<_> = self.protocols.iter().map(|name| name.trim().to_ascii_lowercase()).collect();
        let mut known = Vec::from(PROTOCOLS.map(|(name, ..)| name));
        known.dedup();
        if protocols.is_empty() || protocols.iter().any(|name| !known.contains(&name.as_str())) {
            return Err(SetupError::Protocols(known.join(", ")));
        }
        if self.model.is_empty() || (protocols.iter().any(|name| name == BEDROCK) && self.model.starts_with('.')) {
            return Err(SetupError::Model);
        }
        let url = url.ok_or(SetupError::Endpoint)?;
        let key = self.api_key.as_ref().and_then(|source| sources.read(source));
        let kind = self.provider_type.as_ref().map(|kind| kind.to_ascii_lowercase());
        Ok(Route { url, model: self.model.clone(), protocols, kind, key, needs_key: self.api_key.is_some() })
    }
}

impl Credentials {
    /// Whether inference.local has anywhere to send a request.
    pub fn has_inference_routes(&self) -> bool {
        !self.routes.is_empty()
    }

    /// The first route that has the request's protocol.
    pub fn route_inference(&self, request: &Request) -> Result<InferenceCall<'_>, InferenceError> {
        self.has_inference_routes().then_some(()).ok_or(InferenceError::NoRoutes)?;
        let canonical = request.target.canonical().map_err(|_| InferenceError::UnsupportedPath)?;
        let (method, path) = (request.method.as_str(), canonical.as_str());
        let serves = |&(protocol, start, _): &(&str, &str, bool)| match (protocol, path.strip_prefix(start)) {
            (DISCOVERY, Some(rest)) => method == "GET" && (rest.is_empty() || rest.starts_with('/')),
            (BEDROCK, Some(rest)) => {
                method == "POST" && rest.strip_suffix("/invoke").is_some_and(|id| !id.contains('/'))
            }
            (_, rest) => method == "POST" && rest == Some(""),
        };
        let (protocol, _, generates) = PROTOCOLS.into_iter().find(serves).ok_or(InferenceError::UnsupportedPath)?;
        let route = self.routes.iter().find(|route| route.protocols.iter().any(|own| own == protocol));
        let route = route.ok_or(InferenceError::UnsupportedProtocol(protocol))?;

        let base = route.url.target.path().trim_end_matches('/');
        let path = match path.strip_prefix("/v1") {
            _ if protocol == BEDROCK => {
                format!("{base}/model/{}/invoke", crate::escape::encode(route.model.as_bytes(), b":"))
            }
            Some(rest) if has_version(base, protocol) => format!("{base}{rest}"),
            _ => format!("{base}{path}"),
        };
        Ok(InferenceCall { route, protocol, path, generates })
    }
}

/// Whether an endpoint's path has a version of its own, which takes the place of the request's `/v1`. OpenAI's clients
/// are given a base with any version, such as `/v1beta/openai` or `/api/paas/v4`, and Anthropic's add `/v1` themselves.
fn has_version(base: &str, protocol: &str) -> bool {
    if protocol == ANTHROPIC {
        return base.starts_with("/v1/") || base.ends_with("/v1");
    }
    base.split('/').any(|segment| matches!(segment.as_bytes(), [b'v', b'0'..=b'9', ..]))
}

impl InferenceCall<'_> {
    /// Where it goes, and whether with TLS.
    pub fn upstream(&self) -> (&Authority, bool) {
        (&self.route.url.authority, self.route.url.tls)
    }

    /// Whether the reply may stream for as long as it moves.
    pub fn may_stream(&self) -> bool {
        self.generates
    }

    /// The head that goes upstream. `protected` says that it has TLS, or stays on a private network.
    pub fn upstream_head(&self, request: &Request, protected: bool) -> Result<Request, CredentialError> {
        let usual = if self.protocol == ANTHROPIC { "anthropic" } else { "openai" };
        let kind = self.route.kind.as_deref().unwrap_or(usual);
        let own: &[&str] = match kind {
            "openai" => &["openai-organization", "x-model-id"],
            "nvidia" | "deepinfra" => &["x-model-id"],
            "anthropic" => &["anthropic-version", "anthropic-beta"],
            _ => &[],
        };
        let is_kept = |name: &str| {
            ["content-type", "accept", "user-agent"].iter().chain(own).any(|kept| kept.eq_ignore_ascii_case(name))
        };
        let mut fields = Fields::default();
        let mut add =
            |name: &str, value: &[u8]| fields.append(name, value).map_err(|_| CredentialError::InvalidSubstitution);
        add("Host", host_field(&self.route.url).as_bytes())?;
        add("Accept-Encoding", b"identity")?;
        for (name, value) in
            request.fields.iter().filter(|(name, value)| is_kept(name) && !placeholder::is_marked(value))
        {
            add(name, value)?;
        }
        if kind == "anthropic" && request.fields.get("anthropic-version").is_none() {
            add("anthropic-version", b"2023-06-01")?;
        }
        match (self.route.key.as_ref().map(Secret::expose), kind) {
            (_, "aws-bedrock") => {}
            (None, _) if self.route.needs_key => return Err(CredentialError::UnreadableSecret),
            (None, _) => {}
            _ if !protected => return Err(CredentialError::Cleartext),
            (Some(key), "anthropic") => add("x-api-key", key.as_bytes())?,
            (Some(key), _) => add("Authorization", &Zeroizing::new([b"Bearer ", key.as_bytes()].concat()))?,
        }
        Ok(Request::new(request.method.clone(), self.route.url.target.with_path(&self.path), fields, request.framing))
    }

    /// The most that [`InferenceCall::body`] holds beside a body of `length`.
    pub fn scratch_bytes(&self, length: usize) -> usize {
        length + r#""model":"","#.len() + 6 * self.route.model.len()
    }

    /// The body with the route's model in place of the client's, for the protocols that have it there.
    pub fn rewrite_body(&self, rewrite_body: &[u8]) -> Result<Option<Vec<u8>>, InferenceError> {
        if [BEDROCK, DISCOVERY].contains(&self.protocol) {
            return Ok(None);
        }
        let mut out = Vec::with_capacity(self.scratch_bytes(rewrite_body.len()));
        out.extend_from_slice(br#"{"model":"#);
        let mut reader = serde_json::Deserializer::from_slice(rewrite_body);
        let copied = serde_json::to_writer(&mut out, &self.route.model)
            .and_then(|()| reader.deserialize_map(AllButModel(&mut out)))
            .and_then(|()| reader.end());
        copied.map_err(|_| InferenceError::InvalidBody)?;
        out.push(b'}');
        Ok(Some(out))
    }

    /// What takes the route's key out of the reply.
    pub fn redactor(&self) -> Option<Redactor> {
        let echo = Echo { secret: self.route.key.clone()?, shown_as: placeholder::of("INFERENCE_KEY").into() };
        Some(Redactor::new(vec![echo], false))
    }
}

/// Copies an object's members as they were written. Some servers fold the case of keys.
struct AllButModel<'a>(&'a mut Vec<u8>);

impl<'de> Visitor<'de> for AllButModel<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            // A longer key is not `model` however it is escaped, and is not worth a copy.
            let name =
                Some(key.get()).filter(|key| key.len() <= 32).and_then(|key| serde_json::from_str::<String>(key).ok());
            if !name.is_some_and(|name| name.eq_ignore_ascii_case("model")) {
                [",", key.get(), ":", value.get()].iter().for_each(|part| self.0.extend_from_slice(part.as_bytes()));
            }
        }
        Ok(())
    }
}

pub(crate) fn host_field(url: &Url) -> String {
    let is_usual = url.authority.port == weir_l7::default_port(url.tls);
    if is_usual { url.authority.host.to_string() } else { url.authority.to_string() }
}
