//! This module builds the HTTP clients for the model and for tool servers, from the operator file's
//! `[network]` section.
//!
//! A client trusts the operator's extra CAs, and goes through the corporate proxy. A name that the
//! operator has *pinned* to a fixed IP address resolves to that address. Other names go to weir's
//! own resolver, so a client works in a statically linked binary.

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{HeaderValue, InvalidHeaderValue};
use reqwest::{Client, ClientBuilder, Proxy, Url, redirect};
use weir_l7::Host;
use weir_limits::{Exceeded, Limits};
use weir_net::{DestinationError, NetworkConfig, ServiceResolver, UpstreamProxy};

const USER_AGENT: &str = concat!("weir/", env!("CARGO_PKG_VERSION"));

/// A factory for HTTP clients that follow one network configuration. Clones share the
/// configuration.
#[derive(Clone)]
pub(crate) struct HttpClientFactory {
    network: Arc<NetworkConfig>,
    resolver: ServiceResolver,
    limits: Limits,
}

/// An error from building a client.
#[derive(Debug, thiserror::Error)]
pub(crate) enum HttpClientError {
    #[error(transparent)]
    Build(#[from] reqwest::Error),
    #[error(transparent)]
    ProxyLogin(#[from] InvalidHeaderValue),
    #[error(transparent)]
    Limit(#[from] Exceeded),
}

impl HttpClientFactory {
    pub(crate) fn new(network: NetworkConfig, limits: &Limits) -> Self {
        Self {
            network: Arc::new(network),
            resolver: ServiceResolver::new(limits),
            limits: limits.clone(),
        }
    }

    /// Builds a client for the server at `url`. It follows no redirect, because a redirect could
    /// take an API key to another server.
    pub(crate) async fn client_for(&self, url: &Url) -> Result<Client, HttpClientError> {
        let builder = Client::builder()
            .redirect(redirect::Policy::none())
            .user_agent(USER_AGENT)
            .dns_resolver(self.clone());
        let builder = self.configure_proxy(builder, url).await?;
        let builder = self.configure_tls(builder, url).await?;
        Ok(builder.build()?)
    }

    /// Chooses the corporate proxy, a direct connection, or reqwest's default, which is to follow
    /// `HTTPS_PROXY` and the related variables.
    async fn configure_proxy(
        &self,
        builder: ClientBuilder,
        url: &Url,
    ) -> Result<ClientBuilder, HttpClientError> {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let Some(proxy) = &self.network.proxy else {
            return Ok(if self.is_loopback(host) {
                builder.no_proxy()
            } else {
                builder
            });
        };

        // The no-proxy list may name address ranges. A name that does not resolve here may still
        // resolve at the proxy.
        let addresses = self.lookup(host).await.unwrap_or_default();
        if proxy.is_exempt(
            host,
            url.port_or_known_default().unwrap_or_default(),
            &addresses,
        ) {
            return Ok(builder.no_proxy());
        }
        Ok(builder.proxy(to_reqwest_proxy(proxy)?))
    }

    async fn configure_tls(
        &self,
        builder: ClientBuilder,
        url: &Url,
    ) -> Result<ClientBuilder, HttpClientError> {
        if url.scheme() == "http" {
            // Plain HTTP needs no roots. Loading the system's takes time, and fails on a system
            // that has none.
            return Ok(builder.tls_certs_only([]));
        }
        let trust = self.network.trust.clone();
        let config = self
            .limits
            .file_workers()
            .run("trusted roots", move || trust.client_config())
            .await?;
        let mut config = Arc::unwrap_or_clone(config);
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(builder.tls_backend_preconfigured(config))
    }

    /// Returns whether `host` is known to be on this machine without a DNS lookup.
    fn is_loopback(&self, host: &str) -> bool {
        let address = self.pinned_address(host).or_else(|| host.parse().ok());
        host == "localhost" || address.is_some_and(|address| address.is_loopback())
    }

    fn pinned_address(&self, host: &str) -> Option<IpAddr> {
        self.network.pins.get(&Host::parse(host).ok()?).copied()
    }

    async fn lookup(&self, host: &str) -> Result<Vec<IpAddr>, DestinationError> {
        match self.pinned_address(host) {
            Some(address) => Ok(vec![address]),
            None => self.resolver.resolve(host).await,
        }
    }
}

impl Resolve for HttpClientFactory {
    fn resolve(&self, name: Name) -> Resolving {
        let factory = self.clone();
        Box::pin(async move {
            let addresses = factory.lookup(name.as_str()).await?;
            // reqwest replaces port 0 with the URL's port.
            let addresses: Addrs = Box::new(addresses.into_iter().map(|ip| SocketAddr::new(ip, 0)));
            Ok(addresses)
        })
    }
}

fn to_reqwest_proxy(upstream: &UpstreamProxy) -> Result<Proxy, HttpClientError> {
    let proxy = Proxy::all(upstream.url())?;
    let Some(authorization) = upstream.authorization() else {
        return Ok(proxy);
    };
    let mut value = HeaderValue::from_str(authorization)?;
    value.set_sensitive(true);
    Ok(proxy.custom_http_auth(value))
}

/// Returns the message of an error's innermost cause. That says what happened, whereas reqwest's
/// outer errors give the URL, which may hold a secret.
pub(crate) fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
