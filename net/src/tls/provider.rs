//! This module chooses the cryptography and the protocol versions that both sides of TLS use.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::{ConfigBuilder, ConfigSide, WantsVerifier, WantsVersions};

/// Returns the aws-lc-rs provider. It is passed explicitly, so nothing depends on a process-wide
/// default.
pub(crate) fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Enables TLS 1.2 and 1.3 on a client or server configuration.
pub(super) fn with_default_versions<S: ConfigSide>(
    builder: ConfigBuilder<S, WantsVersions>,
) -> ConfigBuilder<S, WantsVerifier> {
    builder
        .with_safe_default_protocol_versions()
        .expect("the provider has cipher suites for the default versions")
}
