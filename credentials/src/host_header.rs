//! The `Host` header of the requests that this crate builds, to token endpoints and to models.

use weir_l7::Url;

/// Returns the value of `Host` for `url`, without the port if it is the scheme's default.
pub(crate) fn host_header(url: &Url) -> String {
    if url.authority.port == weir_l7::default_port(url.tls) {
        url.authority.host.to_string()
    } else {
        url.authority.to_string()
    }
}
