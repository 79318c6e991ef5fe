//! The sandbox's name server. It answers every name with a stand-in, and never asks anyone else.

use std::io;
use std::path::Path;

use tokio::net::{TcpListener, UdpSocket};
use weir_credentials::INFERENCE_HOST;
use weir_limits::Deadline;
use weir_limits::egress::{OPENING, QUERY_BYTES};
use weir_net::{Reader, Wire};

use crate::listen::Door;
use crate::{Session, Shared, Supervisor};

impl Supervisor {
    /// Serves DNS to the sandbox.
    pub async fn serve_dns(&self, udp: UdpSocket, tcp: TcpListener) -> ! {
        tokio::select! {
            never = self.serve_datagrams(&udp) => never,
            never = self.accept_from(async || Ok((tcp.accept().await?.0, Door::Dns))) => never,
        }
    }

    /// Gives each name in `file` the address that it had, and adds every new one, so that a client's cached address
    /// still means its name after a restart. Only for a supervisor that has answered no query yet.
    pub fn keep_stand_ins(&self, file: &Path) -> io::Result<()> {
        self.0.stand_ins.keep_in(file)
    }

    /// The answer to one DNS message, or `None` if it deserves none.
    pub(crate) fn answer_dns(&self, query: &[u8]) -> Option<Vec<u8>> {
        self.0.answer(query)
    }

    pub(crate) async fn serve_datagrams(&self, socket: &UdpSocket) -> ! {
        let mut query = vec![0; self.0.limits.size(QUERY_BYTES) + 1];
        loop {
            let (length, client) = self.0.accepted(async || socket.recv_from(&mut query).await).await;
            if let Some(answer) = self.answer_dns(&query[..length]) {
                // An answer that does not fit the socket's buffer is lost like any datagram, and asked for again.
                let _ = socket.try_send_to(&answer, client);
            }
        }
    }
}

/// DNS over TCP: each message has its length in front.
pub(crate) async fn serve_stream(session: &Session, mut wire: Wire) -> Option<()> {
    let shared = &*session.shared;
    loop {
        let deadline = Deadline::total(&shared.limits, OPENING);
        let prefix = deadline.run(exactly(&mut wire.reader, 2)).await.ok()??;
        let length = usize::from(u16::from_be_bytes([prefix[0], prefix[1]]));
        shared.limits.check(QUERY_BYTES, length).ok()?;
        let message = deadline.run(exactly(&mut wire.reader, 2 + length)).await.ok()??;
        let answer = shared.answer(&message[2..])?;
        wire.reader.consume(2 + length);
        wire.writer.write(&u16::try_from(answer.len()).ok()?.to_be_bytes(), &answer).await.ok()?;
        deadline.run(wire.writer.flush()).await.ok()?.ok()?;
    }
}

async fn exactly(reader: &mut Reader, length: usize) -> Option<&[u8]> {
    while reader.bytes().len() < length {
        reader.fill().await.ok().filter(|more| *more)?;
    }
    reader.bytes().get(..length)
}

impl Shared {
    fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        weir_l7::dns::answer(query, &self.limits, |host| {
            match self.generation().policy.names(host) || host.as_str() == INFERENCE_HOST {
                true => self.stand_ins.kept(host),
                false => Some(self.stand_ins.denied(host)),
            }
        })
    }
}
