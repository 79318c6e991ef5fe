//! This machine's own way of resolving names: /etc/hosts and then /etc/resolv.conf, both followed as they change.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;
use weir_l7::Host;
use weir_l7::dns::{DnsReply, RecordType, SpecialUse};
use weir_limits::egress::{RESOLVER_FILE_BYTES, RESOLVER_FILE_CHECK};
use weir_limits::{Deadline, Limits};

use super::name_servers::{NameServers, QueryOutcome};
use super::{DnsLookup, ResolvedAddresses};
use crate::address::DestinationError;
use crate::dial::BoxedFuture;
use crate::lock;

const HOSTS: &str = "/etc/hosts";
const RESOLV_CONF: &str = "/etc/resolv.conf";
/// How long an answer that no server gave is cached. A change to the files ends it sooner.
const LOCAL_TTL: Duration = Duration::from_secs(3600);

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
    files: Option<Result<Arc<ResolverFiles>, DestinationError>>,
    last_checked: Option<Instant>,
    /// How often the files have been read.
    version: u64,
}

/// What the two files said when they were last read.
struct ResolverFiles {
    stamps: [Option<Stamp>; 2],
    /// Sorted by name.
    hosts: Vec<(Box<str>, IpAddr)>,
    servers: NameServers,
}

/// What tells one content of a file from the next.
#[derive(PartialEq)]
struct Stamp {
    device: u64,
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl SystemLookup {
    pub(crate) fn new(limits: &Limits) -> Self {
        let (hosts_path, resolv_conf_path) = (HOSTS.into(), RESOLV_CONF.into());
        Self { limits: limits.clone(), hosts_path, resolv_conf_path, state: Arc::default() }
    }

    fn files(&self) -> Option<Arc<ResolverFiles>> {
        lock(&self.state).files.clone()?.ok()
    }

    /// Reads the files again if either has changed. It blocks, so it runs on a file worker.
    fn reload(&self) {
        let stamps = [Stamp::of(&self.hosts_path), Stamp::of(&self.resolv_conf_path)];
        if self.files().is_some_and(|files| files.stamps == stamps) {
            return;
        }
        let files = self.read(stamps).map(Arc::new);
        let mut state = lock(&self.state);
        state.files = Some(files);
        state.version += 1;
    }

    fn read(&self, stamps: [Option<Stamp>; 2]) -> Result<ResolverFiles, DestinationError> {
        let hosts = parse_hosts(&read_if_present(&self.hosts_path, HOSTS)?);
        let servers = NameServers::parse(&read_if_present(&self.resolv_conf_path, RESOLV_CONF)?);
        Ok(ResolverFiles { stamps, hosts, servers })
    }
}

impl DnsLookup for SystemLookup {
    fn lookup<'a>(&'a self, host: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>> {
        Box::pin(async move {
            let files = self.files()?;
            let mut answer = ResolvedAddresses { addresses: files.hosts_addresses(host), ttl: LOCAL_TTL };
            match SpecialUse::of(host) {
                _ if !answer.addresses.is_empty() => {}
                Some(SpecialUse::Loopback) => {
                    answer.addresses = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
                }
                Some(SpecialUse::Nonexistent) => return None,
                None => {
                    let outcome = files.servers.search(host, RecordType::A, &self.limits).await;
                    let QueryOutcome::Found { records, ttl } = outcome else { return None };
                    answer = ResolvedAddresses {
                        addresses: records.iter().filter_map(|data| data.ip_addr()).collect(),
                        ttl,
                    };
                }
            }
            answer.addresses.sort_by_key(IpAddr::is_ipv6);
            Some(answer)
        })
    }

    fn records<'a>(&'a self, name: &'a Host, record_type: RecordType) -> BoxedFuture<'a, DnsReply> {
        Box::pin(async move {
            let Some(files) = self.files() else { return DnsReply::ServerFailure };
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
            let (is_loaded, is_due) = {
                let mut state = lock(&self.state);
                let interval = self.limits.time(RESOLVER_FILE_CHECK);
                let is_due = state.last_checked.is_none_or(|last_checked| last_checked.elapsed() >= interval);
                if is_due {
                    state.last_checked = Some(Instant::now());
                }
                (state.files.is_some(), is_due)
            };
            if is_due || !is_loaded {
                let system = self.clone();
                let reload = self.limits.file_workers().run(RESOLV_CONF, move || system.reload());
                if is_loaded {
                    // While the workers are busy with a stalled disk, the last reading will do.
                    let _ = Deadline::total(&self.limits, RESOLVER_FILE_CHECK).run(reload).await;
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
        self.files().map(|files| Arc::clone(&files.servers.search)).unwrap_or_default()
    }
}

impl ResolverFiles {
    fn hosts_addresses(&self, host: &Host) -> Vec<IpAddr> {
        let first = self.hosts.partition_point(|(name, _)| **name < *host.as_str());
        let matching = self.hosts[first..].iter().take_while(|(name, _)| **name == *host.as_str());
        matching.map(|(_, address)| *address).collect()
    }
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let found = path.metadata().ok()?;
        Some(Self {
            device: found.dev(),
            inode: found.ino(),
            size: found.size(),
            changed: (found.ctime(), found.ctime_nsec()),
        })
    }
}

/// As in the C library, a file that is missing or closed to this user counts as empty.
fn read_if_present(path: &Path, name: &'static str) -> Result<Vec<u8>, DestinationError> {
    match weir_files::read(path, RESOLVER_FILE_BYTES.row().default) {
        Ok(bytes) => Ok(bytes),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(Vec::new()),
        Err(error) => Err(DestinationError::ResolverFile(name, error.kind())),
    }
}

/// Reads hosts(5). hickory's reader keeps about a kilobyte for each name, and block lists have 100,000 of them.
fn parse_hosts(bytes: &[u8]) -> Vec<(Box<str>, IpAddr)> {
    let mut hosts = Vec::new();
    for line in String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        if let Some(Ok(address)) = words.next().map(str::parse::<IpAddr>) {
            hosts.extend(words.map(|name| (Box::from(name.trim_end_matches('.').to_ascii_lowercase()), address)));
        }
    }
    hosts.sort_by(|(a, _): &(Box<str>, _), (b, _)| a.cmp(b));
    hosts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resolve::Resolver;

    fn resolver(hosts: &Path) -> Resolver {
        let limits = Limits::default();
        let system = SystemLookup {
            hosts_path: hosts.into(),
            resolv_conf_path: "/dev/null".into(),
            ..SystemLookup::new(&limits)
        };
        Resolver::new(Box::new(system), &limits)
    }

    async fn resolve(resolver: &Resolver, name: &str) -> String {
        match resolver.resolve(&Host::parse(name).unwrap()).await {
            Ok(addresses) => format!("{addresses:?}"),
            Err(error) => error.to_string(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_changed_hosts_file_is_reloaded() {
        let hosts = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&hosts, "2001:db8::1 a.test\n192.0.2.1 b.test A.test # 192.0.2.9 a.test\nbad line\n").unwrap();
        let resolver = resolver(hosts.path());
        assert_eq!(resolve(&resolver, "a.test").await, "[192.0.2.1, 2001:db8::1]");
        std::fs::write(&hosts, "192.0.2.2 a.test\n").unwrap();
        for (milliseconds, expected) in [(99, "[192.0.2.1, 2001:db8::1]"), (1, "[192.0.2.2]")] {
            tokio::time::advance(Duration::from_millis(milliseconds)).await;
            assert_eq!(resolve(&resolver, "a.test").await, expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_resolver_file_is_read_within_its_bound() {
        let hosts = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&hosts, "192.0.2.1 a.test\n#").unwrap();
        hosts.as_file().set_len(16 << 20).unwrap();
        assert_eq!(resolve(&resolver(hosts.path()), "a.test").await, "[192.0.2.1]");
        hosts.as_file().set_len((16 << 20) + 1).unwrap();
        for path in [hosts.path(), "/dev/zero".as_ref()] {
            assert_eq!(resolve(&resolver(path), "a.test").await, "/etc/hosts cannot be read: file too large");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn names_with_a_special_use_need_no_server() {
        let resolver = resolver("/dev/null".as_ref());
        assert_eq!(resolve(&resolver, "app.localhost").await, "[127.0.0.1, ::1]");
        assert_eq!(resolve(&resolver, "app.invalid").await, "the name does not resolve");
    }
}
