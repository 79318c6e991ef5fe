//! The routes of inference.local, validated and loaded from the operator file's
//! `[[inference.route]]` tables.

use weir_l7::Url;

use super::protocol::{self, BEDROCK_INVOKE};
use crate::config::{InferenceConfig, RouteConfig};
use crate::error::SetupError;
use crate::secret::Secret;
use crate::source::SourceReader;

/// OpenShell, whose configuration weir can read, reserves this route for its own use. It is never
/// offered to the sandbox.
const RESERVED_ROUTE_NAME: &str = "sandbox-system";

/// A model server, with the model and the key to use there.
pub(crate) struct InferenceRoute {
    pub(super) url: Url,
    pub(super) model: String,
    /// The kind of server, in lower case. It decides which headers are forwarded and how the key is
    /// sent.
    pub(super) provider_type: Option<String>,
    pub(super) key: ApiKey,
    protocols: Vec<String>,
}

/// The state of a route's `api_key`.
pub(super) enum ApiKey {
    /// The route has no `api_key`.
    NotNeeded,
    Loaded(Secret),
    /// The key could not be read, so the route's requests are rejected.
    Unreadable,
}

/// Loads every route. A key that cannot be read is not an error here, and is added to `failures`.
pub(crate) fn load_routes(
    config: &InferenceConfig,
    sources: &mut SourceReader<'_>,
    failures: &mut Vec<SetupError>,
) -> Result<Vec<InferenceRoute>, SetupError> {
    let mut routes = Vec::new();
    for route in config
        .route
        .iter()
        .filter(|route| route.name != RESERVED_ROUTE_NAME)
    {
        let with_name = |error: SetupError| error.for_route(&route.name);
        routes.push(InferenceRoute::load(route, sources).map_err(with_name)?);
        failures.extend(sources.failures.drain(..).map(with_name));
    }
    Ok(routes)
}

impl InferenceRoute {
    fn load(config: &RouteConfig, sources: &mut SourceReader<'_>) -> Result<Self, SetupError> {
        let protocols: Vec<_> = config
            .protocols
            .iter()
            .map(|name| name.trim().to_ascii_lowercase())
            .collect();
        let known = protocol::names();
        if protocols.is_empty() || protocols.iter().any(|name| !known.contains(&name.as_str())) {
            return Err(SetupError::InvalidProtocols {
                known: known.join(", "),
            });
        }

        // Bedrock's model goes into the path, where it must not be a dot segment.
        let is_in_path = protocols.iter().any(|name| name == BEDROCK_INVOKE);
        if config.model.is_empty() || (is_in_path && config.model.starts_with('.')) {
            return Err(SetupError::InvalidModel);
        }

        let url = Url::parse(config.endpoint.as_bytes(), sources.inputs.limits)
            .map_err(|_| SetupError::InvalidEndpoint)?;
        // The URL parser also accepts ws:// and wss://, which the prefix rules out.
        if !config.endpoint.starts_with("http") || url.target.query().is_some() {
            return Err(SetupError::InvalidEndpoint);
        }

        let key = match &config.api_key {
            Some(source) => sources
                .read(source)
                .map_or(ApiKey::Unreadable, ApiKey::Loaded),
            None => ApiKey::NotNeeded,
        };
        let provider_type = config.provider_type.as_deref().map(str::to_ascii_lowercase);
        Ok(Self {
            url,
            model: config.model.clone(),
            provider_type,
            key,
            protocols,
        })
    }

    /// Returns whether `protocol` is among the route's `protocols`.
    pub(super) fn serves(&self, protocol: &str) -> bool {
        self.protocols.iter().any(|name| name == protocol)
    }

    /// Returns the route's key, if it has one that could be read.
    pub(crate) fn api_key(&self) -> Option<&Secret> {
        match &self.key {
            ApiKey::Loaded(key) => Some(key),
            ApiKey::NotNeeded | ApiKey::Unreadable => None,
        }
    }
}
