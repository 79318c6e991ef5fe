//! The certificates that weir adds to a workload's trust store.

use weir_net::CertificateAuthority;

use crate::daemon::Daemon;

/// Returns, in PEM, the root certificates that a workload must trust in addition to the system's.
///
/// The first is the supervisor's CA, which signs the certificates that clients see where weir
/// terminates TLS. The rest are the operator file's `extra_ca`, which clients need where weir
/// passes TLS through.
pub fn root_certificates_pem(ca: &CertificateAuthority, daemon: &Daemon) -> String {
    ca.certificate_pem() + &weir_native::certificates_pem(&daemon.loaded.config.trust.extra_roots())
}
