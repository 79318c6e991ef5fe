//! This module implements `weir proxy --capture`, in which a firewall redirects a workload's DNS
//! and TCP to the proxy.
//!
//! The proxy answers each DNS query with a *fake IP*, from which it recovers the name when the
//! workload connects. The workload keeps running when the proxy restarts, so the CA and the fake
//! IPs are saved.

use std::convert::Infallible;
use std::fs::DirBuilder;
use std::io::{self, Write};
use std::net::{SocketAddr, SocketAddrV4};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use tokio::net::{TcpSocket, UdpSocket};
use weir_daemon::runtime::listen;
use weir_daemon::{Daemon, files};
use weir_limits::Limits;
use weir_limits::process::CONFIG_BYTES;
use weir_net::CertificateAuthority;
use weir_supervisor::Supervisor;

use crate::error::CliError;
use crate::output::note;

/// The name of the CA. It is fixed, because a saved key is useful only under the name that it was
/// created with.
const CA_NAME: &str = "sidecar";
/// The file in which the table of fake IPs is saved. Released versions use this name.
const FAKE_IP_FILE: &str = "stand-ins";

/// The bound sockets for redirected traffic, and the directory for the state that survives a
/// restart.
pub(super) struct Capture {
    address: SocketAddr,
    tcp: TcpSocket,
    udp: std::net::UdpSocket,
    /// The directory with the CA's key and the fake IP table. The workload must never be able to
    /// read it.
    private_dir: PathBuf,
}

impl Capture {
    /// Binds the port for both TCP and UDP, and creates the private directory.
    pub(super) fn bind(
        address: SocketAddrV4,
        state_dir: &Path,
        daemon: &mut Daemon,
    ) -> Result<Self, CliError> {
        let tcp = daemon.bind(address.into())?;
        let address = tcp.local_addr().unwrap_or(address.into());
        let udp = std::net::UdpSocket::bind(address)
            .and_then(|udp| udp.set_nonblocking(true).map(|()| udp));
        let udp = udp.map_err(CliError::cannot(format!("listen on {address}")))?;

        let private_dir = state_dir.join("sidecar");
        let created = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&private_dir);
        created.map_err(CliError::cannot(format!("make {}", private_dir.display())))?;
        Ok(Self {
            address,
            tcp,
            udp,
            private_dir,
        })
    }

    /// Returns the CA from the previous start, because a running workload does not reload its
    /// trusted roots.
    ///
    /// At the first start, it creates a CA and saves the key.
    pub(super) fn load_or_create_ca(
        &self,
        limits: &Limits,
    ) -> Result<CertificateAuthority, CliError> {
        let key_file = self.private_dir.join("ca.key");
        if key_file.exists() {
            let key = files::read(&key_file, CONFIG_BYTES)?;
            return CertificateAuthority::restore(CA_NAME, &String::from_utf8_lossy(&key), limits)
                .map_err(CliError::cannot(format!(
                    "use {} (remove it for a new CA)",
                    key_file.display()
                )));
        }

        let ca = CertificateAuthority::new(CA_NAME, limits).map_err(CliError::new)?;
        let save_key = || -> io::Result<()> {
            let mut temp_file = tempfile::NamedTempFile::new_in(&self.private_dir)?;
            temp_file.write_all(ca.key_pem().as_bytes())?;
            temp_file.as_file().sync_all()?;
            temp_file
                .persist_noclobber(&key_file)
                .map_err(|failed| failed.error)?;
            Ok(())
        };
        save_key().map_err(CliError::cannot(format!("write {}", key_file.display())))?;
        Ok(ca)
    }

    /// Starts listening, and returns the future that serves the redirected traffic.
    pub(super) fn start(
        self,
        supervisor: &Supervisor,
    ) -> Result<impl Future<Output = Infallible>, CliError> {
        let table_file = self.private_dir.join(FAKE_IP_FILE);
        supervisor
            .persist_fake_ips(&table_file)
            .map_err(CliError::cannot(format!("use {}", table_file.display())))?;
        let udp = UdpSocket::from_std(self.udp).map_err(CliError::cannot("listen"))?;
        let tcp = listen(self.tcp)?;
        note(format_args!("capturing on {}", self.address));
        Ok(async move { supervisor.serve_redirected(udp, tcp).await })
    }
}
