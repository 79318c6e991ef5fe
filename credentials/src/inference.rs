//! Inference routing: `https://inference.local` stands for the operator's models, so the sandbox
//! needs no API key.
//!
//! A request's method and path select a [`protocol`], and the first [`route`] that has that
//! protocol serves it. [`InferenceCall`] then rewrites the request with the route's host, path,
//! [`model`] and key.

mod model;
mod protocol;
pub(crate) mod route;

use percent_encoding::AsciiSet;
use weir_l7::Authority;
use weir_l7::http::{Fields, Request};
use zeroize::Zeroizing;

use self::protocol::{ANTHROPIC_MESSAGES, ApiEndpoint, BEDROCK_INVOKE, MODEL_DISCOVERY};
use self::route::{ApiKey, InferenceRoute};
use crate::error::{CredentialError, InferenceError};
use crate::escape;
use crate::host_header::host_header;
use crate::placeholder::contains_placeholder;
use crate::redact::Redactor;
use crate::redact::pattern::RedactionPattern;

/// The host name at which the sandbox reaches the operator's models, on port 443.
pub const INFERENCE_HOST: &str = "inference.local";

/// The client's headers that are forwarded to every kind of model server.
const COMMON_HEADERS: [&str; 3] = ["content-type", "accept", "user-agent"];
/// The `anthropic-version` that is sent if the client gives none.
const DEFAULT_ANTHROPIC_VERSION: &[u8] = b"2023-06-01";
/// The characters to escape in a Bedrock model's id, which may contain a colon.
const BEDROCK_MODEL_ID: &AsciiSet = &escape::COMPONENT.remove(b':');

/// Returns whether `destination` is inference.local.
pub fn is_inference(destination: &Authority) -> bool {
    destination.port == 443 && destination.host.as_str() == INFERENCE_HOST
}

/// One request to inference.local, together with the route that serves it.
pub struct InferenceCall<'a> {
    route: &'a InferenceRoute,
    endpoint: &'static ApiEndpoint,
    upstream_path: String,
}

impl<'a> InferenceCall<'a> {
    /// Selects the first of `routes` that has the protocol of `request`.
    pub(crate) fn new(
        routes: &'a [InferenceRoute],
        request: &Request,
    ) -> Result<Self, InferenceError> {
        if routes.is_empty() {
            return Err(InferenceError::NoRoutes);
        }
        let path = request
            .target
            .canonical()
            .map_err(|_| InferenceError::UnsupportedPath)?;
        let endpoint = ApiEndpoint::find(request.method.as_str(), path.as_str())
            .ok_or(InferenceError::UnsupportedPath)?;
        let Some(route) = routes.iter().find(|route| route.serves(endpoint.protocol)) else {
            return Err(InferenceError::UnsupportedProtocol(endpoint.protocol));
        };
        Ok(Self {
            route,
            endpoint,
            upstream_path: upstream_path(route, endpoint.protocol, path.as_str()),
        })
    }

    /// Returns the model server's host and port, and whether it is reached over TLS.
    pub fn upstream(&self) -> (&Authority, bool) {
        (&self.route.url.authority, self.route.url.tls)
    }

    /// Returns whether the model generates text, so that the response may stream for as long as it
    /// makes progress.
    pub fn may_stream(&self) -> bool {
        self.endpoint.may_stream
    }

    /// Returns the head to send to the model server. `is_protected` says that the connection has
    /// TLS or stays on a private network.
    ///
    /// The client's credentials are never forwarded: the route's key is sent instead.
    pub fn upstream_head(
        &self,
        request: &Request,
        is_protected: bool,
    ) -> Result<Request, CredentialError> {
        let provider_type = self.provider_type();
        let mut fields = Fields::default();
        let mut append = |name: &str, value: &[u8]| {
            fields
                .append(name, value)
                .map_err(|_| CredentialError::InvalidSubstitution)
        };

        append("Host", host_header(&self.route.url).as_bytes())?;
        append("Accept-Encoding", b"identity")?;
        for (name, value) in request.fields.iter() {
            if is_forwarded_header(name, provider_type) && !contains_placeholder(value) {
                append(name, value)?;
            }
        }
        if provider_type == "anthropic" && request.fields.get("anthropic-version").is_none() {
            append("anthropic-version", DEFAULT_ANTHROPIC_VERSION)?;
        }

        match (&self.route.key, provider_type) {
            // A Bedrock route sends no key, even if it has one.
            (_, "aws-bedrock") | (ApiKey::NotNeeded, _) => {}
            (ApiKey::Unreadable, _) => return Err(CredentialError::UnreadableSecret),
            (ApiKey::Loaded(_), _) if !is_protected => return Err(CredentialError::Cleartext),
            (ApiKey::Loaded(key), "anthropic") => append("x-api-key", key.expose().as_bytes())?,
            (ApiKey::Loaded(key), _) => {
                append(
                    "Authorization",
                    Zeroizing::new(["Bearer ", key.expose()].concat()).as_bytes(),
                )?;
            }
        }

        let target = self.route.url.target.with_path(&self.upstream_path);
        Ok(Request::new(
            request.method.clone(),
            target,
            fields,
            request.framing,
        ))
    }

    /// Returns the most memory that [`InferenceCall::rewrite_body`] allocates for a body of
    /// `body_length` bytes.
    pub fn scratch_bytes(&self, body_length: usize) -> usize {
        model::max_rewritten_length(body_length, &self.route.model)
    }

    /// Returns `body` with the route's model instead of the client's, or `None` if the protocol has
    /// no model in its body.
    pub fn rewrite_body(&self, body: &[u8]) -> Result<Option<Vec<u8>>, InferenceError> {
        if [BEDROCK_INVOKE, MODEL_DISCOVERY].contains(&self.endpoint.protocol) {
            return Ok(None);
        }
        model::set_model(body, &self.route.model)
            .map(Some)
            .map_err(|_| InferenceError::InvalidBody)
    }

    /// Returns a redactor that removes the route's key from the response, or `None` if the route
    /// has no key.
    pub fn redactor(&self) -> Option<Redactor> {
        let pattern =
            RedactionPattern::for_variable(self.route.api_key()?.clone(), "INFERENCE_KEY");
        let is_object_store = false;
        Some(Redactor::new(vec![pattern], is_object_store))
    }

    /// Returns the route's `provider_type`, or else the usual one for the protocol.
    fn provider_type(&self) -> &str {
        match &self.route.provider_type {
            Some(provider_type) => provider_type,
            None if self.endpoint.protocol == ANTHROPIC_MESSAGES => "anthropic",
            None => "openai",
        }
    }
}

fn is_forwarded_header(name: &str, provider_type: &str) -> bool {
    let provider_headers: &[&str] = match provider_type {
        "openai" => &["openai-organization", "x-model-id"],
        "nvidia" | "deepinfra" => &["x-model-id"],
        "anthropic" => &["anthropic-version", "anthropic-beta"],
        _ => &[],
    };
    COMMON_HEADERS
        .iter()
        .chain(provider_headers)
        .any(|forwarded| forwarded.eq_ignore_ascii_case(name))
}

/// Joins the path of the route's URL with the path that the client requested.
fn upstream_path(route: &InferenceRoute, protocol: &str, request_path: &str) -> String {
    let base = route.url.target.path().trim_end_matches('/');
    if protocol == BEDROCK_INVOKE {
        return format!(
            "{base}/model/{}/invoke",
            escape::percent_encode(route.model.as_bytes(), BEDROCK_MODEL_ID)
        );
    }
    match request_path.strip_prefix("/v1") {
        Some(unversioned) if has_version(base, protocol) => format!("{base}{unversioned}"),
        _ => format!("{base}{request_path}"),
    }
}

/// Returns whether a route's base path has a version of its own, which replaces the request's
/// `/v1`.
///
/// OpenAI's clients are given a base with any version, such as `/v1beta/openai` or `/api/paas/v4`.
/// Anthropic's clients add `/v1` themselves.
fn has_version(base: &str, protocol: &str) -> bool {
    if protocol == ANTHROPIC_MESSAGES {
        return base.starts_with("/v1/") || base.ends_with("/v1");
    }
    base.split('/')
        .any(|segment| matches!(segment.as_bytes(), [b'v', b'0'..=b'9', ..]))
}
