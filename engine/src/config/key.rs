//! The job's key.

use std::fmt;
use std::path::PathBuf;

use super::{ConfigError, Origin, read_text};

/// Where the key's text is found.
#[derive(Clone)]
pub(super) enum KeySource {
    Text(String),
    File(PathBuf),
}

impl KeySource {
    /// The bytes that the handshake proves knowledge of.
    pub(super) fn derive(self, origin: &Origin) -> Result<[u8; 32], ConfigError> {
        let (setting, text) = match self {
            Self::Text(text) => ("key", text),
            Self::File(path) => ("key_file", read_text(&path)?),
        };
        let reason = match text.trim() {
            "" => "the key is empty",
            // Decoding maps all bad bytes to one character, which would make distinct keys equal.
            text if text.contains(char::REPLACEMENT_CHARACTER) => "the key is not text",
            text => return Ok(blake3::derive_key("spinwire job key v1", text.as_bytes())),
        };
        let remedy = "make one with `head -c 32 /dev/urandom | base64`";
        Err(origin.invalid(setting, format!("{reason}; {remedy}")))
    }
}

impl fmt::Debug for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(_) => f.write_str("Text(hidden)"),
            Self::File(path) => f.debug_tuple("File").field(path).finish(),
        }
    }
}
