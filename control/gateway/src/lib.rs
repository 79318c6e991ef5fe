//! The optional control plane, its client, and a supervisor's link to it.
//!
//! A [`Gateway`] keeps nothing that its store does not, so any number can serve one fleet. An [`GatewayAccess`] is the file
//! that leads to one, and a [`Client`] makes its calls. A supervisor joins as a [`FleetMember`], and then runs a [`GatewayLink`],
//! which takes revisions and sends status and logs without ever being waited for.

mod access;
mod client;
mod link;
mod server;
#[cfg(test)]
mod tests;
mod tls;

/// `weir.gateway.v1`.
#[expect(missing_docs, reason = "gateway.proto is the documentation")]
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/weir.gateway.v1.rs"));
}

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

pub use access::{AccessError, GatewayAccess};
pub use client::{AuthenticatedChannel, CallError, Client};
pub use link::{FleetMember, GatewayLink, JoinError, PolicyRevision};
pub use server::{Gateway, check_name};
pub use tls::{IdentityError, ServerIdentity};
pub use tonic::Code;
use weir_backend::Workload;
use weir_limits::lock;

/// How often a supervisor reports when nothing has changed. After three missed, it is listed as unreachable.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);

impl From<proto::Workload> for Workload {
    fn from(proto::Workload { image, environment, cpu, memory, gpus, driver_config }: proto::Workload) -> Self {
        Self { image, environment, cpu, memory, gpus, driver_config }
    }
}

impl std::fmt::Display for proto::RevisionId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{}:{}", if self.own { "sandbox" } else { "workspace" }, self.version))
    }
}

/// Milliseconds since 1970.
fn now_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis().try_into().unwrap_or(u64::MAX))
}

fn sha256_hex(bytes: &[u8]) -> String {
    weir_text::hex(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref())
}

fn truncate(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// Replaces a file whole, for its owner alone.
fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    weir_files::replace(path, bytes, 0o600)
}
