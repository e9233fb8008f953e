//! The list of a job's processes, kept beside its launcher.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};

use data_encoding::BASE64URL_NOPAD;
use serde::{Deserialize, Serialize};

use super::channel::{Key, decode, encode};
use super::door::{Contact, Door, Member, Notice, Question, Staff};
use super::{Card, EndpointSnapshot, locked};

/// All ranks call at about the same time.
const MOST_CALLERS: usize = 512;

/// What a muster tells the processes of its job. Whoever has it can look at them.
#[derive(Serialize, Deserialize)]
pub(super) struct Invitation {
    pub contact: Contact,
    pub key: Key,
    pub wants_farewells: bool,
}

impl Invitation {
    pub fn from_env() -> Option<Invitation> {
        let text = std::env::var(Muster::VARIABLE).ok()?;
        decode(&BASE64URL_NOPAD.decode(text.as_bytes()).ok()?).ok()
    }
}

/// The last state of an endpoint that has closed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Farewell {
    /// Its process.
    pub card: Card,
    /// The endpoint, with all its peers.
    pub endpoint: EndpointSnapshot,
}

#[derive(Default)]
struct Lists {
    /// By launcher's job and rank, or else by process, so that a later one takes an earlier's place.
    members: BTreeMap<(String, u32, String), Member>,
    farewells: Vec<Farewell>,
}

/// Lists the processes of a job, wherever they run, so that a look from one host reaches all.
///
/// Start the launcher with [`Muster::VARIABLE`] set to the [`invitation`](Muster::invitation). Each
/// process calls once as it opens its first endpoint, and then answers whoever has the same key.
pub struct Muster {
    staff: Staff,
    lists: Arc<Mutex<Lists>>,
    invitation: String,
}

impl Muster {
    /// The variable in which processes look for an invitation.
    pub const VARIABLE: &str = "SPINWIRE_EXEC_MUSTER";

    /// Listens on every interface. If it `wants_farewells`, each endpoint is
    /// [watched](super::Ask::watch) for all its life, and calls again as it closes.
    pub fn open(wants_farewells: bool) -> io::Result<Muster> {
        let (id, mut notice) = (getrandom::u64()?, Notice::default());
        getrandom::fill(&mut notice.key)?;
        notice.card = Card::own(id);
        (notice.card.muster, notice.card.is_muster) = (Some(id), true);
        let (key, host) = (notice.key, notice.card.host.clone());
        let door = Arc::new(Door::new(notice)?);
        let sockets = door.listen(None, &addresses()?)?;
        let invitation = encode(&Invitation {
            contact: Contact { id, host, sockets },
            key,
            wants_farewells,
        });

        let lists = Arc::<Mutex<Lists>>::default();
        let shared = lists.clone();
        let answer = move |question| {
            let mut lists = locked(&shared);
            match question {
                Question::Roster => {
                    return encode(&Vec::from_iter(lists.members.values()));
                }
                Question::Join(member) => {
                    let card = &member.card;
                    // A rank's child inherits the rank, and must not push its parent out.
                    let is_parent =
                        |it: &Member| (it.card.pid, &it.card.realm) == (card.parent, &card.realm);
                    let place = (card
                        .rank
                        .map(|rank| (card.job.clone(), rank, String::new())))
                    .filter(|place| !lists.members.get(place).is_some_and(is_parent))
                    .unwrap_or_else(|| (card.job.clone(), card.pid, card.realm.clone()));
                    lists.members.insert(place, *member);
                }
                Question::Leave(farewell) => lists.farewells.push(*farewell),
                Question::Look(_) => {}
            }
            encode(&())
        };
        let staff = door.staff(MOST_CALLERS, || {}, answer)?;
        door.post(|_| {});
        Ok(Muster {
            staff,
            lists,
            invitation: BASE64URL_NOPAD.encode(&invitation),
        })
    }

    /// What its processes have as their [`Card::muster`].
    pub fn id(&self) -> u64 {
        self.staff.door.notice().card.id
    }

    /// The value for [`Muster::VARIABLE`]. It is a secret.
    pub fn invitation(&self) -> &str {
        &self.invitation
    }

    /// The processes that have called.
    pub fn cards(&self) -> Vec<Card> {
        let lists = locked(&self.lists);
        lists.members.values().map(|it| it.card.clone()).collect()
    }

    /// The endpoints that have closed.
    pub fn farewells(&self) -> Vec<Farewell> {
        locked(&self.lists).farewells.clone()
    }
}

impl std::fmt::Debug for Muster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Muster").finish_non_exhaustive()
    }
}

/// This host's addresses, IPv4 first.
fn addresses() -> io::Result<Vec<IpAddr>> {
    let mut interfaces = if_addrs::get_if_addrs()?;
    interfaces.retain(|it| !it.is_loopback() && !it.is_link_local());
    interfaces.sort_by_key(|it| (!it.is_oper_up(), it.ip().is_ipv6()));
    let ips = Vec::from_iter(interfaces.iter().map(if_addrs::Interface::ip));
    Ok(match ips.is_empty() {
        true => vec![Ipv4Addr::LOCALHOST.into()],
        false => ips,
    })
}
