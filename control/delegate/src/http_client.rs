//! The HTTP client for models and tool servers.

use std::error::Error;
use std::net::IpAddr;

use reqwest::redirect::Policy;
use reqwest::{Client, Url};

/// It follows no redirect, which could take a key elsewhere, and sends nothing for this machine to a proxy.
pub(crate) fn client(url: &Url) -> reqwest::Result<Client> {
    let mut builder =
        Client::builder().redirect(Policy::none()).user_agent(concat!("weir/", env!("CARGO_PKG_VERSION")));
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()) {
        builder = builder.no_proxy();
    }
    if url.scheme() == "http" {
        // Loading the system's roots takes time, and fails where there are none.
        builder = builder.tls_certs_only([]);
    }
    builder.build()
}

/// The innermost cause. It says what happened, where the outer ones give a URL, which may hold a secret.
pub(crate) fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
