//! This module resolves names as the host is configured to: through /etc/hosts, and then through
//! the name servers in /etc/resolv.conf. Both files are read again when they change.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;
use weir_files::FileStamp;
use weir_l7::Host;
use weir_l7::dns::{DnsReply, RecordType, SpecialUse};
use weir_limits::egress::{RESOLVER_FILE_BYTES, RESOLVER_FILE_CHECK};
use weir_limits::{Deadline, Limits, lock};

use super::hosts::HostsFile;
use super::lookup::{DnsLookup, ResolvedAddresses};
use super::name_servers::{NameServers, QueryOutcome};
use crate::dial::BoxedFuture;
use crate::error::DestinationError;

const HOSTS: &str = "/etc/hosts";
const RESOLV_CONF: &str = "/etc/resolv.conf";
/// An answer that came from no name server is cached for this long, or until one of the files
/// changes.
const LOCAL_TTL: Duration = Duration::from_secs(3600);

/// The [`DnsLookup`] that follows the host's configuration. Clones share their state.
///
/// The files are first read when a name is looked up, which a short run may never do.
#[derive(Clone)]
pub(crate) struct SystemLookup {
    limits: Limits,
    hosts_path: PathBuf,
    resolv_conf_path: PathBuf,
    state: Arc<Mutex<ReloadState>>,
}

#[derive(Default)]
struct ReloadState {
    /// The result of the latest read, or `None` before the first.
    files: Option<Result<Arc<ResolverFiles>, DestinationError>>,
    last_checked: Option<Instant>,
    /// The number of times that the files have been read.
    version: u64,
}

/// The contents of the two files when they were last read.
struct ResolverFiles {
    /// The stamps of the hosts file and of resolv.conf, or `None` for a file that is missing.
    stamps: [Option<FileStamp>; 2],
    hosts: HostsFile,
    servers: NameServers,
}

impl SystemLookup {
    /// Creates a lookup that reads the system's files.
    pub(crate) fn new(limits: &Limits) -> Self {
        Self::with_paths(HOSTS.into(), RESOLV_CONF.into(), limits)
    }

    /// Creates a lookup that reads the two files from other paths.
    pub(super) fn with_paths(
        hosts_path: PathBuf,
        resolv_conf_path: PathBuf,
        limits: &Limits,
    ) -> Self {
        Self {
            limits: limits.clone(),
            hosts_path,
            resolv_conf_path,
            state: Arc::default(),
        }
    }

    /// Returns the contents of the files, or `None` if they have not been read successfully.
    fn files(&self) -> Option<Arc<ResolverFiles>> {
        match &lock(&self.state).files {
            Some(Ok(files)) => Some(Arc::clone(files)),
            _ => None,
        }
    }

    /// Returns whether it is time to check the files for changes, and if so, records that they are
    /// being checked.
    fn start_check_if_due(&self) -> bool {
        let interval = self.limits.time(RESOLVER_FILE_CHECK);
        let mut state = lock(&self.state);
        let is_due = state
            .last_checked
            .is_none_or(|last_checked| last_checked.elapsed() >= interval);
        if is_due {
            state.last_checked = Some(Instant::now());
        }
        is_due
    }

    /// Reads the files again if either has changed. This blocks, so it runs on a file worker.
    fn reload(&self) {
        let stamps = [
            FileStamp::of(&self.hosts_path).ok(),
            FileStamp::of(&self.resolv_conf_path).ok(),
        ];
        if self.files().is_some_and(|files| files.stamps == stamps) {
            return;
        }
        let files = self.read(stamps).map(Arc::new);
        let mut state = lock(&self.state);
        state.files = Some(files);
        state.version += 1;
    }

    fn read(&self, stamps: [Option<FileStamp>; 2]) -> Result<ResolverFiles, DestinationError> {
        let hosts = HostsFile::parse(&read_if_present(&self.hosts_path, HOSTS)?);
        let servers = NameServers::parse(&read_if_present(&self.resolv_conf_path, RESOLV_CONF)?);
        Ok(ResolverFiles {
            stamps,
            hosts,
            servers,
        })
    }

    async fn find_addresses(&self, host: &Host) -> Option<ResolvedAddresses> {
        let files = self.files()?;
        let addresses = files.hosts.addresses(host);
        if !addresses.is_empty() {
            return Some(ResolvedAddresses {
                addresses,
                ttl: LOCAL_TTL,
            });
        }

        match SpecialUse::of(host) {
            Some(SpecialUse::Loopback) => {
                let addresses = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
                Some(ResolvedAddresses {
                    addresses,
                    ttl: LOCAL_TTL,
                })
            }
            Some(SpecialUse::Nonexistent) => None,
            None => {
                let outcome = files
                    .servers
                    .search(host, RecordType::A, &self.limits)
                    .await;
                let QueryOutcome::Found { records, ttl } = outcome else {
                    return None;
                };
                let addresses = records.iter().filter_map(|data| data.ip_addr()).collect();
                Some(ResolvedAddresses { addresses, ttl })
            }
        }
    }
}

impl DnsLookup for SystemLookup {
    fn lookup<'a>(&'a self, host: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>> {
        Box::pin(async move {
            let mut resolved = self.find_addresses(host).await?;
            // IPv4 is tried first.
            resolved.addresses.sort_by_key(IpAddr::is_ipv6);
            Some(resolved)
        })
    }

    fn records<'a>(&'a self, name: &'a Host, record_type: RecordType) -> BoxedFuture<'a, DnsReply> {
        Box::pin(async move {
            let Some(files) = self.files() else {
                return DnsReply::ServerFailure;
            };
            match files.servers.search(name, record_type, &self.limits).await {
                QueryOutcome::Found { records, .. } => DnsReply::Records(records),
                QueryOutcome::NoData => DnsReply::EMPTY,
                QueryOutcome::NoSuchName => DnsReply::NoSuchName,
                QueryOutcome::Failed | QueryOutcome::NoResponse => DnsReply::ServerFailure,
            }
        })
    }

    fn refresh(&self) -> BoxedFuture<'_, Result<u64, DestinationError>> {
        Box::pin(async move {
            let is_due = self.start_check_if_due();
            let is_loaded = lock(&self.state).files.is_some();
            if is_due || !is_loaded {
                let system = self.clone();
                let reload = self
                    .limits
                    .file_workers()
                    .run(RESOLV_CONF, move || system.reload());
                if is_loaded {
                    // If a stalled disk keeps the workers busy, the previous contents are good
                    // enough.
                    let _ = Deadline::total(&self.limits, RESOLVER_FILE_CHECK)
                        .run(reload)
                        .await;
                } else {
                    reload.await?;
                }
            }

            let state = lock(&self.state);
            match &state.files {
                Some(Err(error)) => Err(*error),
                _ => Ok(state.version),
            }
        })
    }

    fn search_domains(&self) -> Arc<[Host]> {
        self.files()
            .map(|files| Arc::clone(&files.servers.search_domains))
            .unwrap_or_default()
    }
}

/// Reads a file. As in the C library, one that is missing or that this user may not read counts as
/// empty.
fn read_if_present(path: &Path, name: &'static str) -> Result<Vec<u8>, DestinationError> {
    match weir_files::read(path, RESOLVER_FILE_BYTES.row().default) {
        Ok(bytes) => Ok(bytes),
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::PermissionDenied
            ) =>
        {
            Ok(Vec::new())
        }
        Err(error) => Err(DestinationError::ResolverFile(name, error.kind())),
    }
}
