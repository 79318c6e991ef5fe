//! The upgrade: the two peers may agree only on what the relay between them can read.

use tungstenite::handshake::derive_accept_key;

use crate::http::Fields;

const EXTENSIONS: &str = "Sec-WebSocket-Extensions";
const PROTOCOL: &str = "Sec-WebSocket-Protocol";
const DEFLATE: &[u8] = b"permessage-deflate";
/// With it each message inflates alone, so a session holds no window between messages.
const CLIENT_NO_CONTEXT_TAKEOVER: &[u8] = b"client_no_context_takeover";
const DEFLATE_PARAMETERS: [&[u8]; 4] =
    [CLIENT_NO_CONTEXT_TAKEOVER, b"server_no_context_takeover", b"client_max_window_bits", b"server_max_window_bits"];

/// What a client asked for, as the server was told it.
#[derive(Debug)]
pub struct UpgradeOffer {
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

impl UpgradeOffer {
    /// Checks the fields of an upgrade request, and removes the offers of extensions that cannot be inspected.
    pub fn from_request(request: &mut Fields) -> Result<Self, HandshakeError> {
        let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/');
        let is_key =
            |key: &&[u8]| key.strip_suffix(b"==").is_some_and(|key| key.len() == 22 && key.iter().all(is_base64));
        let key = exactly_one(request.get_all("Sec-WebSocket-Key")).filter(is_key);
        let key = key.filter(|_| exactly_one(request.get_all("Sec-WebSocket-Version")) == Some(b"13"));
        let accept_key = derive_accept_key(key.ok_or(HandshakeError::Request)?);

        let offers: Vec<_> = request.list(EXTENSIONS).filter(|offer| is_deflate(offer)).collect();
        let deflate = !offers.is_empty();
        if !deflate {
            request.remove(EXTENSIONS);
        } else if offers.len() < request.list(EXTENSIONS).count() {
            let kept = offers.join(&b", "[..]);
            request.set(EXTENSIONS, &kept).map_err(|_| HandshakeError::Request)?;
        }
        Ok(Self { accept_key, deflate })
    }

    /// Checks the fields of the 101 that answers `request`. Gives whether the client may compress, in which case
    /// the 101 is made to ask it to compress each message by itself.
    pub fn check_response(&self, request: &Fields, response: &mut Fields) -> Result<bool, HandshakeError> {
        if exactly_one(response.get_all("Sec-WebSocket-Accept")) != Some(self.accept_key.as_bytes()) {
            return Err(HandshakeError::AcceptKey);
        }
        let was_offered = |chosen| request.list(PROTOCOL).any(|offered| offered == chosen);
        if response.list(PROTOCOL).next().is_some() && !exactly_one(response.list(PROTOCOL)).is_some_and(was_offered) {
            return Err(HandshakeError::Subprotocol);
        }
        if response.list(EXTENSIONS).next().is_none() {
            return Ok(false);
        }
        let agreed = exactly_one(response.list(EXTENSIONS)).filter(|agreed| self.deflate && is_deflate(agreed));
        let agreed = agreed.ok_or(HandshakeError::Extension)?;
        // RFC 7692 lets a response ask this of any client, and the server can read the result whatever it expected.
        if !parameters(agreed).any(|parameter| parameter.eq_ignore_ascii_case(CLIENT_NO_CONTEXT_TAKEOVER)) {
            let narrowed = [agreed, CLIENT_NO_CONTEXT_TAKEOVER].join(&b"; "[..]);
            response.set(EXTENSIONS, &narrowed).map_err(|_| HandshakeError::Extension)?;
        }
        Ok(true)
    }
}

/// Whether it is permessage-deflate, with no parameters but those of RFC 7692.
fn is_deflate(extension: &[u8]) -> bool {
    let is_known = |parameter: &[u8]| {
        let name = parameter.split(|byte| *byte == b'=').next().unwrap_or_default().trim_ascii();
        DEFLATE_PARAMETERS.iter().any(|known| name.eq_ignore_ascii_case(known))
    };
    parameters(extension).next().is_some_and(|name| name.eq_ignore_ascii_case(DEFLATE))
        && parameters(extension).skip(1).all(is_known)
}

fn parameters(extension: &[u8]) -> impl Iterator<Item = &[u8]> {
    extension.split(|byte| *byte == b';').map(<[u8]>::trim_ascii)
}

fn exactly_one<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
