//! The corporate proxy's keys of `[network]`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use weir_credentials::read_secret_file;
use weir_limits::credentials::PROXY_LOGIN_BYTES;
use weir_limits::{Limits, Settings};
use weir_net::UpstreamProxy;
use weir_policy::Diagnostic;

use super::{NetworkSection, Text};

/// As `NO_PROXY` is written, or as a list.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "`upstream_no_proxy` is a string with commas, or a list of strings")]
pub(super) enum Bypass {
    Joined(String),
    Listed(Vec<String>),
}

impl NetworkSection {
    /// The proxy, if there is one. The file that its login is in goes to `secret_files`.
    pub(super) fn proxy(
        &self,
        file: &Text<'_>,
        settings: &Settings,
        secret_files: &mut Vec<PathBuf>,
    ) -> Result<Option<UpstreamProxy>, Diagnostic> {
        let (login, insecure) = (&self.upstream_proxy_auth_file, &self.upstream_proxy_auth_allow_insecure);
        let (bypass, by_name) = (&self.upstream_no_proxy, &self.upstream_proxy_connect_by_hostname);
        let Some(url) = &self.upstream_proxy else {
            let flags = [insecure, by_name].into_iter().flatten().map(|flag| flag.span());
            let mut given = flags.chain(login.iter().map(|it| it.span())).chain(bypass.iter().map(|it| it.span()));
            return given.next().map_or(Ok(None), |span| Err(file.error(span, "this needs `upstream_proxy`")));
        };
        let invalid = |error| file.error(url.span(), format_args!("`upstream_proxy`: {error}"));
        let mut proxy = UpstreamProxy::new(url.get_ref()).map_err(invalid)?;
        if let Some(bypass) = bypass {
            let list = match bypass.get_ref() {
                Bypass::Joined(list) => list.clone(),
                Bypass::Listed(entries) => entries.join(","),
            };
            proxy.bypass(&list).map_err(|error| file.error(bypass.span(), error))?;
        }
        if by_name.as_ref().is_some_and(|by_name| *by_name.get_ref()) {
            proxy.connect_by_name();
        }
        match (login, insecure.as_ref().filter(|insecure| *insecure.get_ref())) {
            (None, None) => {}
            (None, Some(insecure)) => return Err(file.error(insecure.span(), "this needs `upstream_proxy_auth_file`")),
            (Some(login), None) => {
                let error = file.error(login.span(), "the login would cross the network to the proxy unencrypted");
                return Err(error.help("accept that with `upstream_proxy_auth_allow_insecure = true`"));
            }
            (Some(login), Some(_)) => {
                let path = file.directory.join(login.get_ref());
                let unusable =
                    |error: String| file.error(login.span(), format!("cannot use {}: {error}", path.display()));
                let line = read_secret_file(&path, PROXY_LOGIN_BYTES, &Limits::new(settings));
                let line = line.map_err(|error| unusable(error.to_string()))?;
                proxy.log_in(&line).map_err(|error| unusable(error.to_string()))?;
                secret_files.push(path);
            }
        }
        Ok(Some(proxy))
    }
}
