//! The upgrade: the two peers may agree only on what the relay between them can read.

use tungstenite::handshake::derive_accept_key;

use crate::http::Fields;

const EXTENSIONS: &str = "Sec-WebSocket-Extensions";
const PROTOCOL: &str = "Sec-WebSocket-Protocol";
const DEFLATE: &[u8] = b"permessage-deflate";
/// With it each message inflates alone, so a session holds no window between messages.
const CLIENT_FORGETS: &[u8] = b"client_no_context_takeover";
const SERVER_FORGETS: &[u8] = b"server_no_context_takeover";

/// What a client asked for, as the server was told it.
#[derive(Debug)]
pub struct Offer {
    accept_key: String,
    deflate: bool,
}

/// Why an upgrade is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum HandshakeError {
    #[error("a WebSocket upgrade needs one Sec-WebSocket-Key of 16 bytes, and Sec-WebSocket-Version 13")]
    Request,
    #[error("Sec-WebSocket-Accept does not answer the client's key")]
    AcceptKey,
    #[error("Sec-WebSocket-Protocol names a subprotocol that was not offered")]
    Subprotocol,
    #[error("Sec-WebSocket-Extensions names an extension or terms that were not offered")]
    Extension,
}

impl Offer {
    /// Checks the fields of an upgrade request, and removes every extension offer but one that can be inspected.
    pub fn narrow(request: &mut Fields) -> Result<Self, HandshakeError> {
        let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/');
        let is_key =
            |key: &&[u8]| key.strip_suffix(b"==").is_some_and(|key| key.len() == 22 && key.iter().all(is_base64));
        let key = only(request.all("Sec-WebSocket-Key")).filter(is_key);
        let key = key.filter(|_| only(request.all("Sec-WebSocket-Version")) == Some(b"13"));
        let accept_key = derive_accept_key(key.ok_or(HandshakeError::Request)?);

        let offer = request.list(EXTENSIONS).find(|offer| is_deflate(offer, |_| false)).map(|offer| {
            let mut kept = vec![DEFLATE, CLIENT_FORGETS];
            kept.extend(terms(offer).any(|term| term.eq_ignore_ascii_case(SERVER_FORGETS)).then_some(SERVER_FORGETS));
            kept.join(&b"; "[..])
        });
        match &offer {
            Some(offer) => request.set(EXTENSIONS, offer).map_err(|_| HandshakeError::Request)?,
            None => request.remove(EXTENSIONS),
        }
        Ok(Self { accept_key, deflate: offer.is_some() })
    }

    /// Checks the fields of the 101 that answers `request`. Gives whether the client may compress.
    pub fn check(&self, request: &Fields, response: &Fields) -> Result<bool, HandshakeError> {
        if only(response.all("Sec-WebSocket-Accept")) != Some(self.accept_key.as_bytes()) {
            return Err(HandshakeError::AcceptKey);
        }
        let was_offered = |chosen| request.list(PROTOCOL).any(|offered| offered == chosen);
        if response.list(PROTOCOL).next().is_some() && !only(response.list(PROTOCOL)).is_some_and(was_offered) {
            return Err(HandshakeError::Subprotocol);
        }
        if response.list(EXTENSIONS).next().is_none() {
            return Ok(false);
        }
        // A server may narrow its own window unasked, and common ones do. Its frames are not inflated here.
        let own_window = |term: &[u8]| term.starts_with(b"server_max_window_bits=");
        let agreed = self.deflate && only(response.list(EXTENSIONS)).is_some_and(|terms| is_deflate(terms, own_window));
        agreed.then_some(true).ok_or(HandshakeError::Extension)
    }
}

/// Is it permessage-deflate in which the client forgets, with no term but the server's forgetting and `also`?
fn is_deflate(extension: &[u8], also: impl Fn(&[u8]) -> bool) -> bool {
    let parameters = || terms(extension).skip(1);
    let forgets = |term: &[u8]| [CLIENT_FORGETS, SERVER_FORGETS].iter().any(|known| term.eq_ignore_ascii_case(known));
    terms(extension).next().is_some_and(|name| name.eq_ignore_ascii_case(DEFLATE))
        && parameters().any(|term| term.eq_ignore_ascii_case(CLIENT_FORGETS))
        && parameters().all(|term| forgets(term) || also(term))
}

fn terms(extension: &[u8]) -> impl Iterator<Item = &[u8]> {
    extension.split(|byte| *byte == b';').map(<[u8]>::trim_ascii)
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
