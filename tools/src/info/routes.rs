//! The route table: how an operation of each size moves its bytes.

use std::io::{self, Write};

use serde_json::{Value, json};
use spinwire::{Config, Endpoint, RouteRule};

const WORDS: &str = "\
An eager route sends the bytes at once, and a rendezvous waits for the matching receive.
  credit           The receiver has room to keep the message. Ample credit is twice that.
  no stream ahead  No large transfer is waiting for the link.
  below Applied    The send need not wait for its match, as MPI_Ssend must.
  not injected     The caller does not need its memory back at once.
";

/// Empty if no endpoint opens with these settings, which the findings then explain.
pub fn rules() -> Vec<RouteRule> {
    Endpoint::open(Config::default().listen(([127, 0, 0, 1], 0).into()))
        .map_or_else(|_| Vec::new(), |endpoint| endpoint.routes())
}

fn longest(rule: &RouteRule) -> Option<usize> {
    Some(*rule.sizes.end()).filter(|&end| end < usize::MAX)
}

pub fn to_json(rules: &[RouteRule]) -> Value {
    let row = |rule: &RouteRule| {
        json!({
            "transport": rule.transport.to_string(),
            "route": rule.route.to_string(),
            "min_bytes": rule.sizes.start(),
            "max_bytes": longest(rule),
            "condition": rule.condition,
        })
    };
    rules.iter().map(row).collect()
}

fn size(bytes: usize) -> String {
    match bytes {
        1.. if bytes.is_multiple_of(1 << 10) => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

pub fn print(out: &mut impl Write, rules: &[RouteRule]) -> io::Result<()> {
    for table in rules.chunk_by(|one, next| one.transport == next.transport) {
        let transport = table[0].transport;
        writeln!(
            out,
            "\nRoutes over {transport}. An operation takes the first of its kind that fits."
        )?;
        for rule in table {
            let sizes = match (rule.sizes.start().checked_sub(1), longest(rule)) {
                (None, None) => "any size".to_owned(),
                (None, Some(most)) => format!("up to {}", size(most)),
                (Some(past), None) => format!("past {}", size(past)),
                (Some(past), Some(most)) => format!("{} to {}", size(past), size(most)),
            };
            let line = format!("  {:<18} {sizes:<18} {}", rule.route, rule.condition);
            writeln!(out, "{}", line.trim_end())?;
        }
    }
    if !rules.is_empty() {
        write!(out, "\n{WORDS}")?;
    }
    Ok(())
}
