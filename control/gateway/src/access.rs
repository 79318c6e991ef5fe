//! This module reads and writes the gateway file (also called an access file), which `WEIR_GATEWAY`
//! names. The file gives a client the gateway's address, the CA to verify it with, and a token.

use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use weir_limits::process::CONFIG_BYTES;

use crate::private_file::write_private;

const FILE_VERSION: u32 = 1;

/// The contents of a gateway file. It holds a secret, so it does not implement `Debug`.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GatewayAccess {
    #[serde(default = "default_version")]
    version: u32,
    /// The gateway's `HOST:PORT`, or a comma-separated list of replicas. The client uses any one
    /// that answers.
    pub address: String,
    /// The name to expect in the gateway's certificate, if that is not the host in `address`.
    pub server_name: Option<String>,
    /// The only CA certificates that the client trusts, as PEM.
    pub ca: String,
    /// The bearer token's secret.
    pub token: String,
}

/// An error from reading a gateway file. It never quotes the file, which holds a token.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the gateway file {}: {cause}", path.display())]
pub struct AccessError {
    path: PathBuf,
    #[source]
    cause: AccessErrorKind,
}

#[derive(Debug, thiserror::Error)]
enum AccessErrorKind {
    #[error(transparent)]
    Io(io::Error),
    #[error("{0} ({limit})", limit = CONFIG_BYTES.id())]
    TooLarge(#[source] io::Error),
    #[error("it is not text")]
    NotText,
    /// The TOML parser's own error is not kept, because it displays the offending line.
    #[error("line {line}: {message}")]
    Syntax { line: usize, message: String },
    #[error("it has version {0}, which this weir does not read")]
    Version(u32),
}

fn default_version() -> u32 {
    FILE_VERSION
}

impl GatewayAccess {
    pub(crate) fn new(
        address: &str,
        server_name: Option<String>,
        ca: String,
        token: String,
    ) -> Self {
        Self {
            version: FILE_VERSION,
            address: address.into(),
            server_name,
            ca,
            token,
        }
    }

    /// Reads a gateway file, such as the `admin.toml` that `weir gateway` writes.
    pub fn read(path: &Path) -> Result<Self, AccessError> {
        Self::read_and_parse(path).map_err(|cause| AccessError {
            path: path.into(),
            cause,
        })
    }

    fn read_and_parse(path: &Path) -> Result<Self, AccessErrorKind> {
        let bytes =
            weir_files::read(path, CONFIG_BYTES.row().default).map_err(|error| {
                match error.kind() {
                    io::ErrorKind::FileTooLarge => AccessErrorKind::TooLarge(error),
                    _ => AccessErrorKind::Io(error),
                }
            })?;
        // The file name appears only in the decoding error, which is discarded.
        let file_name = "";
        let text =
            weir_policy::decode_text(file_name, &bytes).map_err(|_| AccessErrorKind::NotText)?;

        let access: Self = toml::from_str(&text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = 1 + text
                .bytes()
                .take(offset)
                .filter(|&byte| byte == b'\n')
                .count();
            AccessErrorKind::Syntax {
                line,
                message: error.message().into(),
            }
        })?;
        if access.version != FILE_VERSION {
            return Err(AccessErrorKind::Version(access.version));
        }
        Ok(access)
    }

    /// Returns access to the same gateways with a different token.
    pub fn with_token(&self, token: &str) -> Self {
        Self {
            token: token.into(),
            ..self.clone()
        }
    }

    /// Returns the text of the gateway file.
    pub fn to_toml(&self) -> String {
        // A JSON string is also a TOML basic string.
        let line = |key: &str, value: &str| format!("{key} = {}\n", serde_json::Value::from(value));
        let mut text = format!("version = {FILE_VERSION}\n");
        text += &line("address", &self.address);
        if let Some(server_name) = &self.server_name {
            text += &line("server_name", server_name);
        }
        text += &line("token", &self.token);
        text += &line("ca", &self.ca);
        text
    }

    /// Writes the gateway file to `path` atomically, readable only by its owner.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        write_private(path, self.to_toml().as_bytes())
    }
}
