//! `weir proxy --capture`: what a sidecar serves, shares with its workload, and keeps across its own restarts.

use std::convert::Infallible;
use std::fs::DirBuilder;
use std::io::{self, Write};
use std::net::{SocketAddr, SocketAddrV4};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use tokio::net::{TcpSocket, UdpSocket};
use weir_daemon::runtime::listen;
use weir_daemon::{Daemon, environment};
use weir_limits::Limits;
use weir_limits::process::CONFIG_BYTES;
use weir_net::CertificateAuthority;
use weir_supervisor::Supervisor;

use crate::error::CliError;
use crate::output::note;

/// A kept key is of use only under the name that it had.
const CA_NAME: &str = "sidecar";

pub(super) struct Capture {
    address: SocketAddr,
    tcp: TcpSocket,
    udp: std::net::UdpSocket,
    /// What the workload goes on relying on when the sidecar restarts, and must never read.
    private_dir: PathBuf,
}

impl Capture {
    /// Takes the port, for both TCP and UDP.
    pub(super) fn bind(address: SocketAddrV4, state_dir: &Path, daemon: &mut Daemon) -> Result<Self, CliError> {
        let tcp = daemon.bind(address.into())?;
        let address = tcp.local_addr().unwrap_or(address.into());
        let udp = std::net::UdpSocket::bind(address).and_then(|udp| udp.set_nonblocking(true).map(|()| udp));
        let udp = udp.map_err(CliError::cannot(format!("listen on {address}")))?;
        let private_dir = state_dir.join("sidecar");
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&private_dir);
        created.map_err(CliError::cannot(format!("make {}", private_dir.display())))?;
        Ok(Self { address, tcp, udp, private_dir })
    }

    /// The CA of the last start, since a running workload does not read its roots again.
    pub(super) fn ca(&self, limits: &Limits) -> Result<CertificateAuthority, CliError> {
        let file = self.private_dir.join("ca.key");
        if file.exists() {
            let action = format!("use {} (remove it for a new CA)", file.display());
            let key = weir_daemon::files::read(&file, CONFIG_BYTES)?;
            return CertificateAuthority::restore(CA_NAME, &String::from_utf8_lossy(&key), limits)
                .map_err(CliError::cannot(action));
        }
        let ca = CertificateAuthority::new(CA_NAME, limits).map_err(CliError::new)?;
        let save = || -> io::Result<()> {
            let mut draft = tempfile::NamedTempFile::new_in(&self.private_dir)?;
            draft.write_all(ca.key_pem().as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist_noclobber(&file).map(drop).map_err(|failed| failed.error)
        };
        save().map_err(CliError::cannot(format!("write {}", file.display())))?;
        Ok(ca)
    }

    /// Listens, and gives the work of serving.
    pub(super) fn start(self, supervisor: &Supervisor) -> Result<impl Future<Output = Infallible>, CliError> {
        let table_file = self.private_dir.join("stand-ins");
        supervisor.persist_fake_ips(&table_file).map_err(CliError::cannot(format!("use {}", table_file.display())))?;
        let (udp, tcp) = (UdpSocket::from_std(self.udp).map_err(CliError::cannot("listen"))?, listen(self.tcp)?);
        note(format_args!("capturing on {}", self.address));
        Ok(async move { supervisor.serve_redirected(udp, tcp).await })
    }
}

/// Writes the system's roots with `added_roots`, and gives the lines of `env` that point clients at them.
pub(super) fn share_trust(share_dir: &Path, added_roots: &str) -> Result<String, CliError> {
    let file =
        std::path::absolute(share_dir.join("ca-bundle.pem")).map_err(CliError::cannot("find the working directory"))?;
    let roots = weir_native::system_roots();
    super::publish(&file, &format!("{}\n{added_roots}", String::from_utf8_lossy(&roots)))?;
    let line = |name: &str| environment::shell_assignment(name, &file.display().to_string());
    Ok(weir_native::TRUST_VARIABLES.map(line).concat())
}
