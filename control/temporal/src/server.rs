//! This module validates the operator file's `[temporal]` settings.

use std::sync::Arc;

use http::Uri;
use rustls::ClientConfig;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};

/// The address of a Temporal server, with the namespace and credentials to use there.
pub struct TemporalServer {
    pub(crate) origin: Uri,
    pub(crate) namespace: String,
    /// The TLS configuration, or `None` for an `http://` address.
    pub(crate) tls: Option<Arc<ClientConfig>>,
    /// The metadata that is sent with every call: the namespace, and the API key if there is one.
    pub(crate) metadata: MetadataMap,
}

/// An error in the `[temporal]` settings. It never quotes a setting, which may hold a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum ServerConfigError {
    #[error("`address` is http://HOST:PORT or https://HOST:PORT")]
    Address,
    #[error("an API key needs an https:// address")]
    ApiKeyWithoutTls,
    #[error("`namespace` is not a name")]
    Namespace,
    #[error("the API key holds control characters")]
    ApiKey,
}

impl TemporalServer {
    /// Validates the settings. `address` is `http://HOST:PORT` or `https://HOST:PORT`, and
    /// `tls_config` is called only for the latter.
    pub fn new(
        address: &str,
        namespace: &str,
        api_key: Option<&str>,
        tls_config: impl FnOnce() -> Arc<ClientConfig>,
    ) -> Result<Self, ServerConfigError> {
        let origin: Uri = address.parse().map_err(|_| ServerConfigError::Address)?;
        if origin.path() != "/" || origin.query().is_some() || address.contains('@') {
            return Err(ServerConfigError::Address);
        }
        let tls = match origin.scheme_str() {
            Some("https") => Some(tls_config()),
            Some("http") if api_key.is_some() => return Err(ServerConfigError::ApiKeyWithoutTls),
            Some("http") => None,
            _ => return Err(ServerConfigError::Address),
        };

        let mut metadata = MetadataMap::new();
        metadata.insert(
            "temporal-namespace",
            namespace
                .parse()
                .map_err(|_| ServerConfigError::Namespace)?,
        );
        if let Some(key) = api_key {
            let mut authorization: AsciiMetadataValue = format!("Bearer {key}")
                .parse()
                .map_err(|_| ServerConfigError::ApiKey)?;
            authorization.set_sensitive(true);
            metadata.insert("authorization", authorization);
        }
        Ok(Self {
            origin,
            namespace: namespace.into(),
            tls,
            metadata,
        })
    }
}
