//! Settings, and the places that they come from.

mod error;
mod file;
mod interfaces;
mod key;
mod poller;
mod settings;
#[cfg(test)]
mod tests;
mod value;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

pub(crate) use error::{Origin, closest, excerpt};
pub(crate) use file::read_lines;
use file::read_text;
pub(crate) use interfaces::Interfaces;
use key::KeySource;
pub use poller::Poller;
pub(crate) use poller::{Format, slurm_list};
use settings::Layer;
pub(crate) use settings::Settings;
pub use value::{Driver, Idle, ZeroCopy};

use crate::{ConfigError, Transport};

/// The settings of an endpoint or an engine. The default needs no file and suits most jobs.
///
/// Each setting has one name: the builder method `peer_timeout` is `peer_timeout` in a file and
/// `SPINWIRE_PEER_TIMEOUT` in the environment. The first of these that gives a value wins:
///
/// 1. the builder;
/// 2. the variable;
/// 3. the file given to [`from_file`](Self::from_file), or else named by `SPINWIRE_CONFIG`;
/// 4. the fallback given to [`or`](Self::or);
/// 5. the default.
///
/// ```
/// use spinwire::{Config, Transport};
/// use std::time::Duration;
///
/// let config = Config::default()
///     .transports([Transport::Tcp])
///     .peer_timeout(Duration::from_secs(30));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    built: Layer,
    file: Option<Layer>,
    fallback: Layer,
}

impl Config {
    /// Reads a TOML file, which takes the place of the one that `SPINWIRE_CONFIG` names.
    ///
    /// An Open MPI rankfile may be given instead. It stands for one [`Poller::rankfile`] entry.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Ok(Self {
            file: Some(file::read(path.as_ref())?),
            ..Self::default()
        })
    }

    /// Takes from `fallback` what neither the builder, a variable nor the file gives.
    ///
    /// This is how a program changes a default and still lets its users override it.
    pub fn or(mut self, fallback: Config) -> Self {
        self.fallback = self
            .fallback
            .or(fallback.built)
            .or(fallback.file.unwrap_or_default())
            .or(fallback.fallback);
        self
    }

    /// Sets [`bind`](Self::bind) and [`ports`](Self::ports) to one address and port.
    pub fn listen(self, address: SocketAddr) -> Self {
        self.bind(address.ip())
            .ports(address.port()..=address.port())
    }

    /// Sets `peer_timeout` to 20 minutes and `connect_timeout` to 3, which is longer than plain TCP waits.
    /// It suits a job that ends with its first lost peer, as one under MPI does.
    pub fn patient(self) -> Self {
        let minutes = |count: u64| std::time::Duration::from_secs(60 * count);
        self.peer_timeout(minutes(20)).connect_timeout(minutes(3))
    }

    /// The job's key: a secret text that admits peers who know only this endpoint's `HOST:PORT`.
    pub fn key(mut self, text: impl Into<String>) -> Self {
        self.built.key = Some((KeySource::Text(text.into()), Origin::Builder));
        self
    }

    /// A file that holds the job's [`key`](Self::key).
    pub fn key_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.built.key = Some((KeySource::File(path.into()), Origin::Builder));
        self
    }

    /// Adds one entry to [`pollers`](Self::pollers).
    pub fn poller(mut self, poller: Poller) -> Self {
        self.built.pollers.get_or_insert_default().push(poller);
        self
    }

    /// Whether the settings, from all their sources, let an endpoint use `transport`.
    pub fn allows(&self, transport: Transport) -> Result<bool, ConfigError> {
        let named = self.resolve()?.transports;
        Ok(named.is_none_or(|named| named.contains(&transport)))
    }

    /// Whether `HOST:PORT` addresses can be used: there is a key, or [`open`](Self::open) is on.
    pub fn admits_by_port(&self) -> Result<bool, ConfigError> {
        self.resolve().map(|it| it.key.is_some() || it.open)
    }

    /// The top-level [`idle`](Self::idle), if the builder, a variable or the file gives one.
    ///
    /// A fallback is the program's choice and not the user's, so it does not count.
    pub fn named_idle(&self) -> Result<Option<Idle>, ConfigError> {
        Ok(self.named_in(std::env::vars_os())?.idle)
    }

    /// Whether the settings leave [`inspect`](Self::inspect) on. This reads no key file.
    pub fn inspects(&self) -> Result<bool, ConfigError> {
        let named = self.named_in(std::env::vars_os())?.inspect;
        Ok(named.or(self.fallback.inspect).unwrap_or(true))
    }

    /// The entries from every source. Unlike [`resolve`](Self::resolve), this reads no key file.
    pub(crate) fn entries(&self) -> Result<Vec<Poller>, ConfigError> {
        let layer = self
            .named_in(std::env::vars_os())?
            .or(self.fallback.clone());
        Ok(layer.pollers.unwrap_or_default())
    }

    pub(crate) fn resolve(&self) -> Result<Settings, ConfigError> {
        self.resolve_in(std::env::vars_os())
    }

    fn resolve_in(
        &self,
        environment: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Settings, ConfigError> {
        self.named_in(environment)?
            .or(self.fallback.clone())
            .finish()
    }

    /// What the builder, the variables and the file give.
    fn named_in(
        &self,
        environment: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Layer, ConfigError> {
        let (variables, named_file) = read_variables(environment)?;
        let file = match (&self.file, named_file) {
            (Some(file), _) => file.clone(),
            (None, Some(path)) => file::read(&path)?,
            (None, None) => Layer::default(),
        };
        Ok(self.built.clone().or(variables).or(file))
    }
}

/// Returns the settings that `SPINWIRE_*` variables give, and the file that they name.
fn read_variables(
    environment: impl Iterator<Item = (OsString, OsString)>,
) -> Result<(Layer, Option<PathBuf>), ConfigError> {
    let (mut layer, mut file) = (Layer::default(), None);
    for (variable, value) in environment {
        let variable = variable.to_string_lossy();
        let Some(name) = variable.strip_prefix("SPINWIRE_") else {
            continue;
        };
        let (name, text) = (name.to_ascii_lowercase(), value.to_string_lossy());
        // Scripts write `NAME=` to switch a setting off.
        if text.trim().is_empty() {
            continue;
        }
        let origin = Origin::Variable(variable.into_owned());
        if name == "config" {
            file = Some(PathBuf::from(text.trim()));
        } else if Layer::knows(&name) {
            layer.set(&name, &text, &origin)?;
        } else if let Some(meant) = closest(&name, &Layer::names()) {
            // Programs built on spinwire may share the prefix, so only a near miss is reported.
            let meant = meant.to_ascii_uppercase();
            crate::log::warn!("{origin} is not a setting; did you mean SPINWIRE_{meant}?");
        }
    }
    Ok((layer, file))
}
