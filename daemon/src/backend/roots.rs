//! The certificates that weir adds to a workload's trust store.

use weir_net::CertificateAuthority;

use crate::daemon::Daemon;

/// Returns, in PEM, the roots that a workload must trust in addition to the system's.
///
/// They are the supervisor's CA, and then the operator's extra roots, which clients meet wherever weir does not terminate TLS.
pub fn added_roots(ca: &CertificateAuthority, daemon: &Daemon) -> String {
    ca.certificate_pem() + &weir_native::certificates_pem(&daemon.loaded.config.trust.extra_roots())
}
