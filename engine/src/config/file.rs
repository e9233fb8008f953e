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

/// As [`read_text`], for a file of lines, which may end in a bare carriage return.
pub(crate) fn read_lines(path: &Path) -> Result<String, ConfigError> {
    Ok(read_text(path)?.replace("\r\n", "\n").replace('\r', "\n"))
}

pub(super) fn read(path: &Path) -> Result<Layer, ConfigError> {
    parse(path, &read_lines(path)?)
}

pub(super) fn parse(path: &Path, text: &str) -> Result<Layer, ConfigError> {
    let newlines = text.match_indices('\n').map(|(at, _)| at).collect();
    let source = Source { path, newlines };
    let table = match DeTable::parse(text) {
        Ok(table) => table,
        Err(_) if is_rankfile(text) => {
            let name = path.file_name().unwrap_or_default();
            let entry = Poller {
                origin: source.at(0),
                ..Poller::rankfile(name)
            };
            return Ok(Layer {
                pollers: Some(vec![entry]),
                ..Layer::default()
            });
        }
        Err(error) => {
            let offset = error.span().map_or(0, |span| span.start);
            let line = text.split('\n').nth(source.line(offset) - 1);
            let cause = line
                .and_then(|line| unquoted(line).or_else(|| odd_space(line)))
                .unwrap_or_else(|| error.message().into());
            return Err(source
                .at(offset)
                .error(format_args!("not valid TOML: {cause}")));
        }
    };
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

/// Whether the first line that assigns anything begins as `rank 0=` does, which no TOML line can.
fn is_rankfile(text: &str) -> bool {
    let mut assignments = text
        .lines()
        .filter_map(|line| line.split('#').next()?.split_once('='));
    assignments.next().is_some_and(|(left, _)| {
        let left = left.trim().to_ascii_lowercase();
        left.strip_prefix("rank")
            .is_some_and(|rank| rank.trim().parse::<usize>().is_ok())
    })
}

/// The advice for a line such as `cpus=0-3`, which would be TOML if its value had plain quotes.
fn unquoted(line: &str) -> Option<String> {
    let (name, value) = line.split(" #").next()?.split_once('=')?;
    let (name, value) = (name.trim(), value.trim());
    let known = Layer::knows(name) || POLLER_KEYS.contains(&name);
    if !known
        || value.is_empty()
        || value.starts_with(['"', '\''])
        || DeTable::parse(line.trim()).is_ok()
    {
        return None;
    }
    // Word processors curl quotes. The job's key must stay out of logs.
    let bare = value.trim_matches(['[', ']', '“', '”', '‘', '’']);
    let shown = excerpt(if name == "key" { "..." } else { bare });
    (!bare.is_empty() && !bare.contains(['"', '\'']))
        .then(|| format!("this value needs straight quotes, as in {name} = {shown}"))
}

/// Text copied from a web page has spaces that look plain and that TOML does not take.
fn odd_space(line: &str) -> Option<String> {
    let space = line
        .chars()
        .find(|it| it.is_whitespace() && !it.is_ascii())?;
    Some(format!(
        "the line has a special space, U+{:04X}; type a plain one",
        u32::from(space)
    ))
}

struct Source<'a> {
    path: &'a Path,
    newlines: Vec<usize>,
}

impl Source<'_> {
    fn line(&self, offset: usize) -> usize {
        1 + self.newlines.partition_point(|newline| *newline < offset)
    }

    fn at(&self, offset: usize) -> Origin {
        Origin::File {
            path: self.path.to_owned(),
            line: self.line(offset),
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
        _ => poller.idle = Some(value::choice(Idle::ALL, &text)?),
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
