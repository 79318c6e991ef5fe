//! Answering the host's calls.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::mount::MountFlags;
use tokio::net::{TcpStream, UnixStream};
use weir_limits::Limits;

use super::trees::Trees;
use super::{AGENT_SOCKET, egress, fixtures, root};
use crate::channel::Channel;
use crate::message::{self, Call, Done, GuestAccount};
use crate::patient::BlockingStream;
use crate::{ChannelStream, lock, tree};
use weir_native::trust::{decode_bundle, java_store};
use weir_native::well_known::{JAVA_TRUST_STORE, TRUST_BUNDLE};

pub(super) struct Calls {
    account: GuestAccount,
    /// Those that the image trusts.
    roots: Vec<u8>,
    trees: Mutex<Trees>,
    limits: Limits,
}

impl Calls {
    pub(super) fn new(account: &GuestAccount, roots: Vec<u8>, limits: &Limits) -> Calls {
        Calls { account: account.clone(), roots, trees: Mutex::default(), limits: limits.clone() }
    }

    /// Returns when the channel has ended.
    pub(super) async fn serve(self: &Arc<Self>, channel: &Channel) {
        while let Some((stream, note)) = channel.accept().await {
            let calls = Arc::clone(self);
            match serde_json::from_slice(&note) {
                Ok(Call::Agent) => drop(tokio::spawn(async move { calls.pass_to_agent(stream).await })),
                Ok(Call::Connect(port)) => drop(tokio::spawn(async move { calls.pass_to_port(port, stream).await })),
                Ok(call) => drop(tokio::task::spawn_blocking(move || calls.answer(call, stream))),
                Err(_) => stream.abort(),
            }
        }
    }

    async fn pass_to_agent(&self, stream: ChannelStream) -> io::Result<()> {
        egress::relay(stream, UnixStream::connect(AGENT_SOCKET).await?.split(), &self.limits).await
    }

    /// ::1 is all that some servers take `localhost` to mean.
    async fn pass_to_port(&self, port: u16, stream: ChannelStream) -> io::Result<()> {
        let addresses: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
        let mut server = TcpStream::connect(&addresses[..]).await.inspect_err(|_| stream.abort())?;
        server.set_nodelay(true)?;
        egress::relay(stream, server.split(), &self.limits).await.or_else(|_| server.set_zero_linger())
    }

    fn answer(&self, call: Call, stream: ChannelStream) -> io::Result<()> {
        let stream = &mut BlockingStream::new(stream, &self.limits);
        let outcome = match call {
            Call::Agent | Call::Connect(_) => Err(message::malformed()),
            Call::Resolve(path) => return message::send(stream, &fs::canonicalize(path).ok()),
            Call::Repositories(path) => return message::send(stream, &lock(&self.trees).others_in(path.as_ref())),
            Call::Changes(name) => match lock(&self.trees).finish(name.as_ref(), &self.limits) {
                Ok((baseline, now)) => {
                    message::send::<Done>(stream, &Ok(()))?;
                    return baseline.send_changes(&now, stream);
                }
                Err(error) => Err(error),
            },
            Call::Directory { tree, directory } => match lock(&self.trees).finish(tree.as_ref(), &self.limits) {
                Ok((baseline, now)) => {
                    message::send::<Done>(stream, &Ok(()))?;
                    return baseline.send_directory(now, directory.as_ref(), stream);
                }
                Err(error) => Err(error),
            },
            Call::Trust(ca) => self.trust(&ca),
            Call::TrustBundle => message::receive(stream, &self.limits).and_then(|pem: String| self.trust(&pem)),
            Call::SetClock(now) => set_clock(now),
            Call::Sync => {
                rustix::fs::sync();
                Ok(())
            }
            Call::Furnish => message::receive(stream, &self.limits).and_then(|it| fixtures::make(it, &self.account)),
            Call::MakeDirectory(path) => root::make_directory(path.as_ref(), &self.account),
            Call::Freeze(path) => freeze(path.as_ref()),
            Call::Unpack(name) => lock(&self.trees).unpack(name.as_ref(), &mut *stream, &self.account, &self.limits),
            Call::Substitute(path) => {
                tree::unpack(path.as_ref(), &mut *stream, (self.account.uid, self.account.gid), &self.limits)
            }
            Call::Survey(name) => lock(&self.trees).take_baseline(name.as_ref(), &self.limits),
            Call::Begin => lock(&self.trees).begin(),
        };
        message::send::<Done>(stream, &outcome.map_err(|error| error.to_string()))
    }

    /// In place, as the file is mounted over the system's, and never shorter than the roots, as it may be being read.
    fn trust(&self, ca: &str) -> io::Result<()> {
        let (mut file, bundle) =
            (File::options().write(true).open(TRUST_BUNDLE)?, [&self.roots, &b"\n"[..], ca.as_bytes()].concat());
        // A resumed guest's CA has the name and the key that it had.
        if !Path::new(JAVA_TRUST_STORE).exists() {
            fs::write(JAVA_TRUST_STORE, java_store(decode_bundle(&self.roots), ca)?)?;
        }
        file.write_all(&bundle)?;
        file.set_len(bundle.len() as u64)
    }
}

fn set_clock(now: SystemTime) -> io::Result<()> {
    let since = now.duration_since(UNIX_EPOCH).map_err(io::Error::other)?;
    let now = rustix::time::Timespec { tv_sec: since.as_secs().cast_signed(), tv_nsec: since.subsec_nanos().into() };
    Ok(rustix::time::clock_settime(rustix::time::ClockId::Realtime, now)?)
}

/// So that a write fails where the program can see it. The host does not count on it.
fn freeze(path: &Path) -> io::Result<()> {
    if path.exists() {
        rustix::mount::mount_bind(path, path)?;
        rustix::mount::mount_remount(path, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}
