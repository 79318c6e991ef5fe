//! This module validates the `upstream_*` keys of `[network]`, which configure a corporate HTTP
//! proxy.

use std::path::Path;

use toml::Spanned;
use weir_credentials::{FileCheck, read_secret_file};
use weir_limits::credentials::PROXY_LOGIN_BYTES;
use weir_limits::{Limits, Settings};
use weir_net::UpstreamProxy;
use weir_policy::Diagnostic;

use super::document::{NetworkSection, NoProxyList};
use super::file::OperatorFile;
use crate::error::BoxError;

/// Returns the configured proxy without its login, or `None` if no proxy is configured.
pub(super) fn parse(
    network: &NetworkSection,
    file: &OperatorFile,
) -> Result<Option<UpstreamProxy>, Diagnostic> {
    let Some(url) = &network.upstream_proxy else {
        let dependent_keys = [
            network
                .upstream_proxy_auth_allow_insecure
                .as_ref()
                .map(Spanned::span),
            network
                .upstream_proxy_connect_by_hostname
                .as_ref()
                .map(Spanned::span),
            network.upstream_proxy_auth_file.as_ref().map(Spanned::span),
            network.upstream_no_proxy.as_ref().map(Spanned::span),
        ];
        return match dependent_keys.into_iter().flatten().next() {
            Some(span) => Err(file.error(span, "this needs `upstream_proxy`")),
            None => Ok(None),
        };
    };

    let mut proxy = UpstreamProxy::new(url.get_ref())
        .map_err(|error| file.error(url.span(), format_args!("`upstream_proxy`: {error}")))?;
    if let Some(no_proxy) = &network.upstream_no_proxy {
        let list = match no_proxy.get_ref() {
            NoProxyList::CommaSeparated(list) => list.clone(),
            NoProxyList::List(entries) => entries.join(","),
        };
        proxy
            .add_no_proxy(&list)
            .map_err(|error| file.error(no_proxy.span(), error))?;
    }
    if network
        .upstream_proxy_connect_by_hostname
        .as_ref()
        .is_some_and(|flag| *flag.get_ref())
    {
        proxy.connect_by_name();
    }

    let allow_insecure = network
        .upstream_proxy_auth_allow_insecure
        .as_ref()
        .filter(|flag| *flag.get_ref());
    match (&network.upstream_proxy_auth_file, allow_insecure) {
        (None, Some(flag)) => Err(file.error(flag.span(), "this needs `upstream_proxy_auth_file`")),
        (Some(auth_file), None) => {
            let error = file.error(
                auth_file.span(),
                "the login would cross the network to the proxy unencrypted",
            );
            Err(error.with_help("accept that with `upstream_proxy_auth_allow_insecure = true`"))
        }
        (None, None) | (Some(_), Some(_)) => Ok(Some(proxy)),
    }
}

/// Reads `USER:PASSWORD` from `path`, after `check_file` has accepted the file, and sets it as the
/// proxy's login.
pub(super) fn load_login(
    proxy: &mut UpstreamProxy,
    path: &Path,
    settings: &Settings,
    check_file: FileCheck<'_>,
) -> Result<(), BoxError> {
    check_file(path)?;
    let login = read_secret_file(path, PROXY_LOGIN_BYTES, &Limits::new(settings))?;
    proxy.set_basic_auth(&login)?;
    Ok(())
}
