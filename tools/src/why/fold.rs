//! One line for all the ranks that do the same.

use std::collections::HashMap;
use std::hash::Hash;

use super::scene::Scene;
use crate::text::counted;

/// Ranks that differ in more ways than this get one line, with an example.
const MOST_VARIANTS: usize = 4;
const MOST_LINES: usize = 16;

/// What one node does: `verb before PEER after`.
#[derive(Clone, Debug, Default)]
pub struct Line {
    pub node: usize,
    /// For one, and for several.
    pub verb: [&'static str; 2],
    pub before: String,
    /// The peer's node, and its name.
    pub peer: Option<(usize, String)>,
    pub after: String,
    /// What follows the verb, with nothing that differs from rank to rank.
    pub gist: String,
}

impl Line {
    pub fn new(node: usize, verb: [&'static str; 2], text: impl Into<String>) -> Line {
        let text = text.into();
        Line {
            node,
            verb,
            gist: text.clone(),
            before: text,
            ..Line::default()
        }
    }

    fn with_peer(&self, peer: &str) -> String {
        format!("{}{peer}{}", self.before, self.after)
    }

    /// All that follows the verb.
    pub fn rest(&self) -> String {
        self.with_peer(self.peer.as_ref().map_or("", |it| &it.1))
    }

    /// The same, with the peer as an offset round the ring of `size` ranks.
    fn relative(&self, scene: &Scene, size: i64) -> String {
        let rank = |node: usize| scene.nodes[node].rank.map(i64::from);
        match rank(self.node).zip(self.peer.as_ref().and_then(|it| rank(it.0))) {
            Some((own, theirs)) => {
                let offset = (theirs - own + size / 2).rem_euclid(size) - size / 2;
                self.with_peer(&format!(
                    "its own rank {} {}",
                    if offset < 0 { '-' } else { '+' },
                    offset.abs()
                ))
            }
            None => self.rest(),
        }
    }
}

/// Groups by a key, in the order of first appearance.
pub fn groups<T, K: Clone + Eq + Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<(K, Vec<T>)>::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert_with_key(|key| {
            groups.push((key.clone(), Vec::new()));
            groups.len() - 1
        });
        groups[place].1.push(item);
    }
    groups
}

pub fn fold(scene: &Scene, lines: &[Line]) -> Vec<String> {
    let size =
        (scene.nodes.iter().filter_map(|it| it.rank).max()).map_or(1, |it| i64::from(it) + 1);
    let nodes = |lines: &[&Line]| Vec::from_iter(lines.iter().map(|it| it.node));
    let mut folded = Vec::new();
    for ((verb, gist), alike) in groups(lines, |it| (it.verb, &it.gist)) {
        let exact = groups(alike.iter().copied(), |it| it.rest());
        let relative = groups(alike.iter().copied(), |it| it.relative(scene, size));
        if exact.len() <= MOST_VARIANTS {
            folded.extend(
                exact
                    .iter()
                    .map(|(rest, same)| scene.sentence(&nodes(same), verb, rest)),
            );
        } else if relative.len() <= MOST_VARIANTS {
            folded.extend(relative.iter().map(|(rest, same)| match same[..] {
                [one] => scene.sentence(&[one.node], verb, &one.rest()),
                _ => format!("each of {} {} {rest}", scene.names(&nodes(same)), verb[0]),
            }));
        } else {
            let example = scene.sentence(&[alike[0].node], verb, &alike[0].rest());
            folded.push(format!(
                "{}; for example, {example}",
                scene.sentence(&nodes(&alike), verb, gist)
            ));
        }
    }
    shorten(folded, MOST_LINES)
}

pub fn shorten(mut lines: Vec<String>, most: usize) -> Vec<String> {
    if lines.len() > most {
        let more = lines.split_off(most - 1).len();
        lines.push(format!(
            "and {}; --json has every rank",
            counted(more, "more line")
        ));
    }
    lines
}
