//! The route table: how each send, put, get and atomic moves its bytes.
//!
//! An operation takes the first row of its kind that fits it, and that its lane can carry out. The
//! sizes are the lane's [`Limits`]. The short paths are the first rows of sends and puts, spelled out.

use std::ops::RangeInclusive;

use crate::operation::flag;
use crate::wire::Limits;
use crate::{Kind, Level, Operation, Route, RouteRule, Transport};

/// What decides an operation's route.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub operation: &'a Operation,
    pub transport: Transport,
    /// How many bytes of eager messages the peer has room for.
    pub credit: u64,
    /// Whether data frames wait for the lane.
    pub is_streaming: bool,
}

struct Rule {
    route: Route,
    sizes: fn(&Limits) -> RangeInclusive<usize>,
    holds: fn(&Request) -> bool,
    /// `holds`, in words.
    condition: &'static str,
}

const fn rule(
    route: Route,
    sizes: fn(&Limits) -> RangeInclusive<usize>,
    holds: fn(&Request) -> bool,
    condition: &'static str,
) -> Rule {
    Rule {
        route,
        sizes,
        holds,
        condition,
    }
}

#[rustfmt::skip]
const SENDS: [Rule; 6] = [
    rule(Route::EagerCopy,        |it| 0..=it.short,                has_credit,    "credit"),
    rule(Route::EagerAttached,    |it| it.short + 1..=it.attached,  can_attach,    "ample credit, no stream ahead, below Applied, contiguous, not injected"),
    rule(Route::EagerPipelined,   |it| it.short + 1..=it.pipelined, can_pipeline,  "ample credit, no stream ahead, below Applied, room in the ring"),
    rule(Route::EagerCopy,        |it| it.short + 1..=it.copied,    has_credit,    "credit"),
    rule(Route::RendezvousDirect, direct,                           is_contiguous, "contiguous"),
    rule(Route::RendezvousStream, any,                              always,        ""),
];
#[rustfmt::skip]
const PUTS: [Rule; 5] = [
    rule(Route::Mapped,           any,                              is_mappable,   "an allocated region, no side data"),
    rule(Route::OneSided,         |_| 1..=usize::MAX,               is_on_a_nic,   "a lent region, no side data"),
    rule(Route::PutEager,         |it| 0..=it.copied,               always,        ""),
    rule(Route::PutDirect,        direct,                           always,        ""),
    rule(Route::PutStream,        any,                              always,        ""),
];
#[rustfmt::skip]
const GETS: [Rule; 4] = [
    rule(Route::Mapped,           any,                              is_mappable,   "an allocated region"),
    rule(Route::OneSided,         |_| 1..=usize::MAX,               is_on_a_nic,   "a lent region"),
    rule(Route::GetDirect,        direct,                           always,        ""),
    rule(Route::GetStream,        any,                              always,        ""),
];
const ATOMICS: [Rule; 1] = [rule(
    Route::Atomic,
    |_| 0..=crate::MAX_ATOMIC_BYTES,
    always,
    "",
)];

fn any(_: &Limits) -> RangeInclusive<usize> {
    0..=usize::MAX
}

fn direct(limits: &Limits) -> RangeInclusive<usize> {
    match limits.direct {
        Some(past) => past.max(limits.copied).saturating_add(1)..=usize::MAX,
        None => RangeInclusive::new(1, 0),
    }
}

fn always(_: &Request) -> bool {
    true
}

fn has_credit(it: &Request) -> bool {
    it.operation.memory.len() as u64 <= it.credit
}

fn is_contiguous(it: &Request) -> bool {
    it.operation.memory.contiguous().is_some()
}

/// Half of the credit is left to small messages, which would each need a rendezvous. And
/// rendezvous messages take turns with other transfers, which a flow of eager ones would not.
fn can_pipeline(it: &Request) -> bool {
    let has_ample_credit = it.operation.memory.len() as u64 <= it.credit / 2;
    has_ample_credit && !it.is_streaming && it.operation.level != Level::Applied
}

fn can_attach(it: &Request) -> bool {
    can_pipeline(it) && is_contiguous(it) && !it.operation.has(flag::INJECT)
}

fn is_mappable(it: &Request) -> bool {
    it.transport == Transport::Shm
        && it.operation.flags & (flag::MAPPABLE | flag::DATA) == flag::MAPPABLE
}

fn is_on_a_nic(it: &Request) -> bool {
    it.transport == Transport::Verbs && !it.operation.has(flag::DATA)
}

/// The routes that fit an operation, best first. The last one needs nothing that may be lacking.
#[derive(Clone, Copy)]
pub struct Routes {
    rules: &'static [Rule],
    /// One bit for each rule that fits.
    fitting: u8,
}

impl Routes {
    #[inline(always)]
    pub fn of(request: Request, limits: &Limits) -> Routes {
        match request.operation.kind {
            Kind::Send => Routes::among(&SENDS, request, limits),
            Kind::Put => Routes::among(&PUTS, request, limits),
            Kind::Get => Routes::among(&GETS, request, limits),
            _ => Routes::among(&ATOMICS, request, limits),
        }
    }

    #[inline(always)]
    fn among<const N: usize>(rules: &'static [Rule; N], it: Request, limits: &Limits) -> Routes {
        let (len, mut fitting) = (it.operation.memory.len(), 0);
        for (row, rule) in rules.iter().enumerate() {
            fitting |= u8::from((rule.sizes)(limits).contains(&len) && (rule.holds)(&it)) << row;
        }
        debug_assert!(fitting != 0, "every operation has a route");
        Routes { rules, fitting }
    }
}

impl Iterator for Routes {
    type Item = Route;

    #[inline(always)]
    fn next(&mut self) -> Option<Route> {
        let rule = self.rules.get(self.fitting.trailing_zeros() as usize)?;
        self.fitting &= self.fitting - 1;
        Some(rule.route)
    }
}

/// The rows that a transport can use.
pub fn table(transport: Transport, limits: Limits) -> impl Iterator<Item = RouteRule> {
    let rules = SENDS.iter().chain(&PUTS).chain(&GETS).chain(&ATOMICS);
    let rows = rules.map(move |rule| RouteRule {
        transport,
        route: rule.route,
        sizes: (rule.sizes)(&limits),
        condition: rule.condition,
    });
    rows.filter(move |row| match row.route {
        Route::Mapped => transport == Transport::Shm,
        Route::OneSided => transport == Transport::Verbs,
        _ => !row.sizes.is_empty(),
    })
}

/// Where credit is elastic, a message of up to this length waits for credit rather than for its
/// match, since programs count on such sends to end before a receive is posted. Other MPIs promise
/// less within a host.
pub const fn longest_unmatched(transport: Transport) -> usize {
    match transport {
        Transport::Shm => 8 << 10,
        _ => 64 << 10,
    }
}

#[cfg(test)]
mod tests {
    use Route::*;

    use super::*;
    use crate::{Peer, Pool, RemoteRegion, Tag};

    const LIMITS: Limits = Limits {
        short: 10,
        attached: 100,
        pipelined: 50,
        direct: Some(70),
        ..Limits::copying(20)
    };

    fn routes(operation: Operation, credit: u64) -> Vec<Route> {
        let request = Request {
            operation: &operation,
            transport: Transport::Shm,
            credit,
            is_streaming: false,
        };
        Routes::of(request, &LIMITS).collect()
    }

    fn send(len: usize) -> Operation {
        Operation::send(Peer::EXAMPLE, Tag(0), Pool::default().take(len).unwrap())
    }

    #[test]
    fn size_memory_level_and_credit_give_a_sends_route() {
        let best = |operation, credit| routes(operation, credit)[0];
        let by_size = [0, 10, 11, 100, 101].map(|len| best(send(len), 1000));
        assert_eq!(
            by_size,
            [
                EagerCopy,
                EagerCopy,
                EagerAttached,
                EagerAttached,
                RendezvousDirect
            ]
        );
        assert_eq!(best(send(50).inject(), 1000), EagerPipelined);
        assert_eq!(best(send(51).inject(), 1000), RendezvousStream);
        assert_eq!(best(send(20).level(Level::Applied), 1000), EagerCopy);
        assert_eq!(best(send(71).level(Level::Applied), 1000), RendezvousDirect);
        let by_credit = [40, 39, 20, 19].map(|credit| best(send(20), credit));
        assert_eq!(
            by_credit,
            [EagerAttached, EagerCopy, EagerCopy, RendezvousStream]
        );
    }

    #[test]
    fn an_access_falls_back_from_a_mapping_to_data_frames() {
        let at = RemoteRegion::from_bytes([1; 9]).at(0);
        let put = |len| Operation::put(Peer::EXAMPLE, Pool::default().take(len).unwrap(), at);
        assert_eq!(routes(put(71), 0), [Mapped, PutDirect, PutStream]);
        assert_eq!(routes(put(20).data(1), 0), [PutEager, PutStream]);
    }

    #[test]
    fn a_transport_lists_only_what_it_can_do() {
        let listed = table(Transport::Tcp, Limits::copying(20)).map(|row| row.route);
        let expected = [
            EagerCopy,
            RendezvousStream,
            PutEager,
            PutStream,
            GetStream,
            Atomic,
        ];
        assert_eq!(Vec::from_iter(listed), expected);
    }
}
