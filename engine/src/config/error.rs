//! What can be wrong with a configuration, and where.

use std::fmt;
use std::path::PathBuf;

use crate::ConfigError;

/// Where a setting was given.
#[derive(Clone, Debug, Default)]
pub(crate) enum Origin {
    /// A method of [`Config`](crate::Config), or the default.
    #[default]
    Builder,
    /// The environment variable of this name.
    Variable(String),
    /// A line of a file, counted from 1.
    File { path: PathBuf, line: usize },
}

impl Origin {
    /// Interprets a path given here: one in a file is relative to that file.
    pub(crate) fn locate(&self, path: &str) -> PathBuf {
        match self {
            Self::File { path: file, .. } => file.with_file_name("").join(path.trim()),
            _ => PathBuf::from(path.trim()),
        }
    }

    /// Refers back to this place from a message that has already named the file.
    pub(crate) fn mention(&self) -> String {
        match self {
            Self::File { line, .. } => format!("on line {line}"),
            _ => format!("in {self}"),
        }
    }

    pub(super) fn error(&self, reason: impl fmt::Display) -> ConfigError {
        ConfigError(format!("{self}: {reason}"))
    }

    /// A setting has a value that it cannot take, at least on this machine.
    pub(crate) fn invalid(&self, setting: &str, reason: impl fmt::Display) -> ConfigError {
        self.error(format_args!("{setting}: {reason}"))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builder => f.write_str("configuration"),
            Self::Variable(name) => f.write_str(name),
            Self::File { path, line } => write!(f, "{}, line {line}", path.display()),
        }
    }
}

/// Quotes a user's text for a one-line message, cut short if it is long.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The name of which `typed` is most likely a misspelling.
pub(crate) fn closest<'a>(typed: &str, names: &[&'a str]) -> Option<&'a str> {
    let typed = typed.to_ascii_lowercase();
    names
        .iter()
        .filter(|name| name.len().abs_diff(typed.len()) <= 2)
        .map(|name| (strsim::osa_distance(&typed, name), *name))
        .filter(|(distance, name)| *distance <= if name.len() > 5 { 2 } else { 1 })
        .min()
        .map(|(_, name)| name)
}
