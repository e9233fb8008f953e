//! The TOML file. Each value is turned into the text that its variable would hold, so that the
//! two are read by the same code.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::settings::Layer;
use super::{ConfigError, Format, Idle, Origin, Poller, closest, excerpt, value};

/// Room for a rankfile of 100,000 ranks.
const MAX_FILE_BYTES: u64 = 4 << 20;

const POLLER_KEYS: &[&str] = &[
    "cpus",
    "mask",
    "hwloc",
    "near",
    "rankfile",
    "slurm",
    "count",
    "local_rank",
    "idle",
];

/// Reads a text file of bounded size.
pub(crate) fn read_text(path: &Path) -> Result<String, ConfigError> {
    let unreadable = |reason| ConfigError(format!("cannot read {}: {reason}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| unreadable(error.to_string()))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES >> 20;
        return Err(unreadable(format!("it is larger than {limit} MiB")));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub(super) fn read(path: &Path) -> Result<Layer, ConfigError> {
    parse(path, &read_text(path)?)
}

pub(super) fn parse(path: &Path, text: &str) -> Result<Layer, ConfigError> {
    let newlines = text.match_indices('\n').map(|(at, _)| at).collect();
    let source = Source { path, newlines };
    let table = DeTable::parse(text).map_err(|error| {
        let origin = source.at(error.span().map_or(0, |span| span.start));
        origin.error(format_args!("not valid TOML: {}", error.message()))
    })?;
    let mut layer = Layer::default();
    for (key, value) in table.get_ref() {
        let (name, origin) = (key.get_ref().as_ref(), source.at(key.span().start));
        if matches!(name, "poller" | "pollers") && layer.pollers.is_some() {
            return Err(origin.invalid(name, "give either pollers or [[poller]], not both"));
        }
        if name == "poller" {
            layer.pollers = Some(source.pollers(value)?);
            continue;
        }
        let is_table = |value: &Spanned<DeValue<'_>>| value.get_ref().is_table();
        if name == "pollers" && elements(value).iter().any(is_table) {
            return Err(origin.invalid(name, "an entry is headed [[poller]], with no s"));
        }
        if !Layer::knows(name) {
            return Err(misplaced(name, origin, false));
        }
        let text = spell(value).map_err(|reason| origin.invalid(name, reason))?;
        layer.set(name, &text, &origin)?;
    }
    Ok(layer)
}

struct Source<'a> {
    path: &'a Path,
    newlines: Vec<usize>,
}

impl Source<'_> {
    fn at(&self, offset: usize) -> Origin {
        Origin::File {
            path: self.path.to_owned(),
            line: 1 + self.newlines.partition_point(|newline| *newline < offset),
        }
    }

    fn pollers(&self, value: &Spanned<DeValue<'_>>) -> Result<Vec<Poller>, ConfigError> {
        let entries = elements(value).iter().map(|entry| {
            let origin = self.at(entry.span().start);
            match entry.get_ref() {
                DeValue::Table(table) => self.poller(table, origin),
                _ => Err(origin.invalid("poller", "write each entry under a [[poller]] heading")),
            }
        });
        entries.collect()
    }

    fn poller(&self, table: &DeTable<'_>, heading: Origin) -> Result<Poller, ConfigError> {
        let mut poller = Poller {
            origin: heading,
            ..Poller::auto()
        };
        for (key, value) in table {
            let (name, origin) = (key.get_ref().as_ref(), self.at(key.span().start));
            if !POLLER_KEYS.contains(&name) {
                return Err(misplaced(name, origin, true));
            }
            set_poller_key(&mut poller, name, value, &origin)
                .map_err(|reason| origin.invalid(name, reason))?;
        }
        Ok(poller)
    }
}

fn set_poller_key(
    poller: &mut Poller,
    name: &str,
    value: &Spanned<DeValue<'_>>,
    origin: &Origin,
) -> Result<(), String> {
    let text = match (name, value.get_ref()) {
        ("mask", DeValue::Integer(mask)) if mask.radix() == 16 => mask.as_str().to_owned(),
        ("mask", DeValue::Integer(_)) => return Err("write it in hexadecimal, as in 0xf0".into()),
        _ => spell(value)?,
    };
    match (name, Format::from_key(name)) {
        (_, Some(_)) if poller.format != Format::Auto => {
            let other = poller.format.key();
            return Err(format!(
                "this entry already has {other}; start another [[poller]]"
            ));
        }
        (_, Some(format)) => {
            (poller.format, poller.text, poller.origin) = (format, text, origin.clone());
        }
        ("count", _) => poller.count = Some(value::number(&text)?),
        ("local_rank", _) => poller.local_rank = Some(value::number(&text)?),
        _ => poller.idle = Some(Idle::from_text(&text)?),
    }
    Ok(())
}

/// An array's elements, or a lone value as if it were an array of one.
fn elements<'a, 'i>(value: &'a Spanned<DeValue<'i>>) -> &'a [Spanned<DeValue<'i>>] {
    match value.get_ref() {
        DeValue::Array(array) => array,
        _ => std::slice::from_ref(value),
    }
}

fn spell(value: &Spanned<DeValue<'_>>) -> Result<String, String> {
    let words = elements(value).iter().map(|item| match item.get_ref() {
        DeValue::String(text) => Ok(text.trim().to_owned()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(|error| error.to_string()),
        DeValue::Float(number) => Ok(number.to_string()),
        DeValue::Boolean(on) => Ok(on.to_string()),
        other => Err(format!("a TOML {} does not fit here", other.type_str())),
    });
    Ok(words.collect::<Result<Vec<_>, _>>()?.join(","))
}

/// The error for a key that has no meaning where it stands.
fn misplaced(key: &str, origin: Origin, in_poller: bool) -> ConfigError {
    let mut top_level = Layer::names();
    top_level.push("poller");
    let (here, elsewhere, move_it) = match in_poller {
        true => (
            POLLER_KEYS,
            &top_level[..],
            "move it above the first [[poller]]",
        ),
        false => (
            &top_level[..],
            POLLER_KEYS,
            "move it under a [[poller]] heading",
        ),
    };
    let allowed = here.join(", ");
    let advice = match closest(key, here) {
        _ if elsewhere.contains(&key) => move_it.to_owned(),
        Some(meant) => format!("did you mean {meant}? The keys here are {allowed}"),
        None => format!("the keys here are {allowed}"),
    };
    origin.error(format_args!("unknown key {}; {advice}", excerpt(key)))
}
