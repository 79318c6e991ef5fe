//! Answers the host's calls, in the guest's init. Each call arrives on its own stream of the
//! channel, which is the multiplexed serial port. A call to run a command is relayed to the agent,
//! weir's unprivileged process in the guest.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::mount::MountFlags;
use rustix::time::{ClockId, Timespec};
use tokio::net::{TcpStream, UnixStream};
use weir_limits::{Limits, lock};
use weir_native::trust::{decode_bundle, java_store};
use weir_native::well_known::{JAVA_TRUST_STORE, TRUST_BUNDLE};

use super::agent::AGENT_SOCKET;
use super::relay::{relay, relay_tcp};
use super::trees::GuestTrees;
use super::{generated, root};
use crate::account::GuestAccount;
use crate::blocking::BlockingStream;
use crate::channel::{Channel, ChannelStream};
use crate::message::{self, CallOutcome, HostCall};
use crate::tree::{self, Baseline, TreeListing};

/// Serves every [`HostCall`]. It outlives each channel, so its state survives a suspension.
pub(super) struct CallHandler {
    account: GuestAccount,
    /// The root certificates that the image trusts, in PEM.
    system_roots: Vec<u8>,
    trees: Mutex<GuestTrees>,
    limits: Limits,
}

impl CallHandler {
    pub(super) fn new(
        account: &GuestAccount,
        system_roots: Vec<u8>,
        limits: &Limits,
    ) -> CallHandler {
        CallHandler {
            account: account.clone(),
            system_roots,
            trees: Mutex::default(),
            limits: limits.clone(),
        }
    }

    /// Starts a task for each call, and returns when the channel has closed.
    pub(super) async fn serve(self: &Arc<Self>, channel: &Channel) {
        while let Some((stream, header)) = channel.accept().await {
            let handler = Arc::clone(self);
            match serde_json::from_slice(&header) {
                Ok(HostCall::Agent) => {
                    tokio::spawn(async move { handler.relay_to_agent(stream).await });
                }
                Ok(HostCall::Connect(port)) => {
                    tokio::spawn(async move { handler.relay_to_port(port, stream).await });
                }
                Ok(call) => {
                    tokio::task::spawn_blocking(move || handler.answer(call, stream));
                }
                Err(_) => stream.abort(),
            }
        }
    }

    async fn relay_to_agent(&self, stream: ChannelStream) -> io::Result<()> {
        let mut agent = UnixStream::connect(AGENT_SOCKET).await?;
        let (reader, writer) = agent.split();
        relay(stream, reader, writer, &self.limits).await
    }

    async fn relay_to_port(&self, port: u16, stream: ChannelStream) -> io::Result<()> {
        // Some servers that are told to listen on `localhost` bind only ::1.
        let addresses: [SocketAddr; 2] = [
            (Ipv4Addr::LOCALHOST, port).into(),
            (Ipv6Addr::LOCALHOST, port).into(),
        ];
        let server = TcpStream::connect(&addresses[..])
            .await
            .inspect_err(|_| stream.abort())?;
        server.set_nodelay(true)?;
        relay_tcp(stream, server, &self.limits).await
    }

    /// Performs a call that may block, and sends its answer.
    fn answer(&self, call: HostCall, stream: ChannelStream) -> io::Result<()> {
        let stream = &mut BlockingStream::new(stream, &self.limits);
        let outcome = match call {
            // These calls have answers of their own.
            HostCall::Resolve(path) => return message::send(stream, &fs::canonicalize(path).ok()),
            HostCall::Repositories(path) => {
                return message::send(
                    stream,
                    &lock(&self.trees).new_repositories_in(path.as_ref()),
                );
            }
            HostCall::Changes(tree) => {
                return self.send_entries(tree.as_ref(), stream, |baseline, current, stream| {
                    baseline.send_changes(&current, stream)
                });
            }
            HostCall::Directory { tree, directory } => {
                return self.send_entries(tree.as_ref(), stream, |baseline, current, stream| {
                    baseline.send_directory(current, directory.as_ref(), stream)
                });
            }

            // `serve` relays these, and never passes them here.
            HostCall::Agent | HostCall::Connect(_) => Err(message::malformed()),
            HostCall::Trust(pem) => self.add_trusted_roots(&pem),
            HostCall::TrustBundle => message::receive(stream, &self.limits)
                .and_then(|pem: String| self.add_trusted_roots(&pem)),
            HostCall::SetClock(now) => set_clock(now),
            HostCall::Sync => {
                rustix::fs::sync();
                Ok(())
            }
            HostCall::CreateFile => message::receive(stream, &self.limits)
                .and_then(|file| generated::create(file, &self.account)),
            HostCall::MakeDirectory(path) => {
                root::create_user_directory(path.as_ref(), self.account.owner())
            }
            HostCall::MakeReadOnly(path) => make_read_only(path.as_ref()),
            HostCall::Unpack(path) => lock(&self.trees).unpack(
                path.as_ref(),
                &mut *stream,
                self.account.owner(),
                &self.limits,
            ),
            HostCall::Substitute(path) => tree::unpack(
                path.as_ref(),
                &mut *stream,
                self.account.owner(),
                &self.limits,
            ),
            HostCall::TakeBaseline(path) => {
                lock(&self.trees).take_baseline(path.as_ref(), &self.limits)
            }
            HostCall::SaveBaselines => lock(&self.trees).save_baselines(),
        };
        send_outcome(stream, outcome)
    }

    /// Kills the user's processes and scans `tree`. If that succeeds, the outcome is followed by
    /// the entries that `send` writes.
    fn send_entries(
        &self,
        tree: &Path,
        stream: &mut BlockingStream,
        send: impl FnOnce(&Baseline, TreeListing, &mut BlockingStream) -> io::Result<()>,
    ) -> io::Result<()> {
        match lock(&self.trees).stop_and_scan(tree, &self.limits) {
            Ok((baseline, current)) => {
                send_outcome(stream, Ok(()))?;
                send(baseline, current, stream)
            }
            Err(error) => send_outcome(stream, Err(error)),
        }
    }

    /// Makes the guest trust the image's roots and the certificates in `pem`.
    fn add_trusted_roots(&self, pem: &str) -> io::Result<()> {
        // The bundle is overwritten in place, because it is bind-mounted over the system's. It is
        // not truncated first, because a program may be reading it.
        let mut bundle_file = File::options().write(true).open(TRUST_BUNDLE)?;
        // Java's store needs no update after a resume, because the CA keeps its name and its key.
        if !Path::new(JAVA_TRUST_STORE).exists() {
            fs::write(
                JAVA_TRUST_STORE,
                java_store(decode_bundle(&self.system_roots), pem)?,
            )?;
        }
        let bundle = [&self.system_roots, &b"\n"[..], pem.as_bytes()].concat();
        bundle_file.write_all(&bundle)?;
        bundle_file.set_len(bundle.len() as u64)
    }
}

fn send_outcome(stream: &mut BlockingStream, outcome: io::Result<()>) -> io::Result<()> {
    message::send::<CallOutcome>(stream, &outcome.map_err(|error| error.to_string()))
}

fn set_clock(now: SystemTime) -> io::Result<()> {
    let since_epoch = now.duration_since(UNIX_EPOCH).map_err(io::Error::other)?;
    let time = Timespec {
        tv_sec: since_epoch.as_secs().cast_signed(),
        tv_nsec: since_epoch.subsec_nanos().into(),
    };
    Ok(rustix::time::clock_settime(ClockId::Realtime, time)?)
}

/// Mounts `path` read-only, so that a program sees its write fail. This is only a courtesy: the
/// host rejects such changes itself.
fn make_read_only(path: &Path) -> io::Result<()> {
    if path.exists() {
        rustix::mount::mount_bind(path, path)?;
        rustix::mount::mount_remount(path, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}
