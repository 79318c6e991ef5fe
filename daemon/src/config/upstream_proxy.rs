//! The corporate proxy's keys of `[network]`.

use schemars::JsonSchema;
use serde::Deserialize;
use weir_credentials::{FileCheck, read_secret_file};
use weir_limits::Limits;
use weir_limits::credentials::PROXY_LOGIN_BYTES;
use weir_net::UpstreamProxy;
use weir_policy::Diagnostic;

use super::{NetworkSection, OperatorConfig, OperatorFile};

/// As `NO_PROXY` is written, or as a list.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "`upstream_no_proxy` is a string with commas, or a list of strings")]
pub(super) enum Bypass {
    Joined(String),
    Listed(Vec<String>),
}

impl OperatorConfig {
    /// The proxy, if there is one. If its login cannot be read, it is used without one.
    pub(super) fn upstream_proxy(
        &mut self,
        network: &NetworkSection,
        file: &OperatorFile,
        check: FileCheck<'_>,
    ) -> Result<Option<UpstreamProxy>, Diagnostic> {
        let (login, insecure) = (&network.upstream_proxy_auth_file, &network.upstream_proxy_auth_allow_insecure);
        let (bypass, by_name) = (&network.upstream_no_proxy, &network.upstream_proxy_connect_by_hostname);
        let Some(url) = &network.upstream_proxy else {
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
            proxy.add_no_proxy(&list).map_err(|error| file.error(bypass.span(), error))?;
        }
        if by_name.as_ref().is_some_and(|by_name| *by_name.get_ref()) {
            proxy.connect_by_name();
        }
        match (login, insecure.as_ref().filter(|insecure| *insecure.get_ref())) {
            (None, None) => {}
            (None, Some(insecure)) => return Err(file.error(insecure.span(), "this needs `upstream_proxy_auth_file`")),
            (Some(login), None) => {
                let error = file.error(login.span(), "the login would cross the network to the proxy unencrypted");
                return Err(error.with_help("accept that with `upstream_proxy_auth_allow_insecure = true`"));
            }
            (Some(login), Some(_)) => {
                let path = file.directory().join(login.get_ref());
                let logged_in = check(&path).and_then(|()| {
                    let line = read_secret_file(&path, PROXY_LOGIN_BYTES, &Limits::new(&self.settings));
                    proxy.set_basic_auth(&line.map_err(|error| error.to_string())?).map_err(|error| error.to_string())
                });
                if let Err(cause) = logged_in {
                    self.unusable_files
                        .push(file.error(login.span(), format!("cannot use {}: {cause}", path.display())));
                }
                self.secret_files.push(path);
            }
        }
        Ok(Some(proxy))
    }
}
