//! The thread that answers for a process, for as long as that has an open endpoint.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use data_encoding::{BASE64URL_NOPAD, HEXLOWER};

use super::channel::{Key, ask_all, encode};
use super::door::{Door, Member, Notice, Question, Staff};
use super::muster::Invitation;
use super::watch::Mailbox;
use super::{Card, EndpointSnapshot, Farewell, Snapshot, locked, name_peer, threads};
use crate::Address;
use crate::process::Global;

/// How long an endpoint has for its next poll, and a muster for its answer.
const POLL_PATIENCE: Duration = Duration::from_millis(250);
const MUSTER_PATIENCE: Duration = Duration::from_secs(5);
/// Each caller takes one of the program's descriptors.
const MOST_CALLERS: usize = 8;

static CURRENT: Global<Weak<Lookout>> = Global::new();

/// What an endpoint's settings allow on the network.
#[derive(Clone, Debug)]
pub(crate) struct Reach {
    pub bind: Option<IpAddr>,
    pub ips: Vec<IpAddr>,
    pub may_dial: bool,
    pub may_listen: bool,
}

#[derive(Default)]
struct Lists {
    endpoints: Vec<Arc<Mailbox>>,
    /// The ranks of a job that has no muster, each with what [`Lookout::introduction`] gave there.
    ranks: Vec<(Address, String)>,
}

pub(crate) struct Lookout {
    staff: Staff,
    lists: Arc<Mutex<Lists>>,
    reach: Reach,
    invitation: Option<Arc<Invitation>>,
    pid: u32,
}

impl Lookout {
    pub fn current() -> Option<Arc<Lookout>> {
        CURRENT.lock().upgrade()
    }

    /// Adds an endpoint to the process's lookout, which it starts if need be. An endpoint works without.
    pub(super) fn enrol(mailbox: &Arc<Mailbox>, reach: &Reach) -> Option<Arc<Lookout>> {
        let mut current = CURRENT.lock();
        let lookout = (current.upgrade()).map_or_else(|| Lookout::start(mailbox.id, reach), Ok);
        let lookout = lookout
            .inspect_err(|error| crate::log::info!("spinwire why cannot look here: {error}"))
            .ok()?;
        *current = Arc::downgrade(&lookout);
        lookout.change_endpoints(|all| all.push(mailbox.clone()));
        Some(lookout)
    }

    pub(super) fn strike_off(&self, endpoint: u64) {
        self.change_endpoints(|all| all.retain(|it| it.id != endpoint));
    }

    fn change_endpoints(&self, change: impl FnOnce(&mut Vec<Arc<Mailbox>>)) {
        let endpoints = &mut locked(&self.lists).endpoints;
        change(endpoints);
        let ids = endpoints.iter().map(|it| it.id).collect();
        self.staff.door.post(|notice| notice.card.endpoints = ids);
    }

    fn start(endpoint: u64, reach: &Reach) -> io::Result<Arc<Lookout>> {
        let invitation = Invitation::from_env().map(Arc::new);
        let mut notice = Notice {
            card: Card::own(getrandom::u64()?),
            ..Notice::default()
        };
        getrandom::fill(&mut notice.key)?;
        if let Some(it) = &invitation {
            (notice.key, notice.card.muster) = (it.key, Some(it.contact.id));
            notice.muster = Some(it.contact.clone());
        }
        let mut member = Box::new(Member {
            card: notice.card.clone(),
            sockets: Vec::new(),
        });
        let door = Arc::new(Door::new(notice)?);
        if invitation.is_some() && reach.may_listen {
            member.sockets = door.listen(reach.bind, &reach.ips)?;
        }
        member.card.endpoints.push(endpoint);
        let muster = invitation.clone().filter(|_| reach.may_dial);
        let (own, question) = (door.clone(), Question::Join(member));
        // A muster that cannot be reached must not keep a short program from ending.
        let patience = move || {
            if own.is_shut() {
                POLL_PATIENCE
            } else {
                MUSTER_PATIENCE
            }
        };
        let join = move || muster.iter().for_each(|it| tell(it, &question, &patience));

        let (lists, began) = (Arc::<Mutex<Lists>>::default(), Instant::now());
        let (shared, card) = (lists.clone(), door.notice().card);
        let answer = move |question| match question {
            Question::Look(ask) => {
                let endpoints = locked(&shared).endpoints.clone();
                // First, since the question wakes a thread that sleeps on its endpoint.
                let (threads, uptime) = (threads::list(), began.elapsed());
                endpoints.iter().for_each(|it| it.ask(ask));
                encode(&Snapshot {
                    uptime,
                    threads,
                    endpoints: Vec::from_iter(endpoints.iter().map(|it| it.collect(POLL_PATIENCE))),
                })
            }
            _ => encode(&roster(&locked(&shared).ranks, &card)),
        };
        Ok(Arc::new(Lookout {
            staff: door.staff(MOST_CALLERS, join, answer)?,
            lists,
            reach: reach.clone(),
            invitation,
            pid: std::process::id(),
        }))
    }

    pub(super) fn is_of_this_process(&self) -> bool {
        self.pid == std::process::id()
    }

    pub(super) fn owes_farewells(&self) -> bool {
        self.reach.may_dial && (self.invitation.as_ref()).is_some_and(|it| it.wants_farewells)
    }

    pub(super) fn say_farewell(&self, endpoint: EndpointSnapshot) {
        let card = self.staff.door.notice().card;
        let question = Question::Leave(Box::new(Farewell { card, endpoint }));
        (self.invitation.iter()).for_each(|it| tell(it, &question, || MUSTER_PATIENCE));
    }
}

fn tell(muster: &Invitation, question: &Question, patience: impl Fn() -> Duration) {
    let target = muster.contact.target(muster.key);
    if ask_all::<()>(&[target], question, patience)[0].is_err() {
        let host = muster.contact.host.escape_debug();
        crate::log::info!(
            "cannot reach spinwire exec on {host}, so it will not know of this process"
        );
    }
}

/// The ranks of a [`Job`](crate::Job) tell each other where they listen, through their launcher.
impl Lookout {
    /// What a rank publishes beside its address: `HOST,ID,PID,PORT,KEY`, in letters that PMI carries.
    /// With a muster, or with no lookout, it is only the host. Only the key of rank 0 is used.
    pub fn introduction(is_first: bool) -> String {
        let host = BASE64URL_NOPAD.encode(crate::process::host().as_bytes());
        let Some(lookout) = Lookout::current().filter(|it| it.invitation.is_none()) else {
            return host;
        };
        let (door, reach) = (&lookout.staff.door, &lookout.reach);
        let sockets = reach
            .may_listen
            .then(|| door.listen(reach.bind, &reach.ips));
        let port = sockets.and_then(|it| Some(it.ok()?.first()?.port()));
        let Notice { card, key, .. } = door.notice();
        let key = HEXLOWER.encode(if is_first { &key } else { &[] });
        format!(
            "{host},{},{},{},{key}",
            card.id,
            card.pid,
            port.unwrap_or(0)
        )
    }

    /// Takes each rank's address and introduction, in order.
    pub fn meet(ranks: Vec<(Address, String)>) {
        for (rank, (address, text)) in (0..).zip(&ranks) {
            name_peer(address, rank, &Introduction::read(text).host);
        }
        let first = ranks.first().map(|it| Introduction::read(&it.1));
        if let Some(Introduction {
            id, key: Some(key), ..
        }) = first
            && let Some(lookout) = Lookout::current().filter(|it| it.invitation.is_none())
        {
            locked(&lookout.lists).ranks = ranks;
            (lookout.staff.door).post(|notice| (notice.key, notice.card.muster) = (key, Some(id)));
        }
    }
}

struct Introduction {
    host: String,
    id: u64,
    pid: u32,
    port: u16,
    key: Option<Key>,
}

impl Introduction {
    fn read(text: &str) -> Introduction {
        let mut parts = text.split(',');
        let mut next = || parts.next().unwrap_or_default();
        let host = BASE64URL_NOPAD
            .decode(next().as_bytes())
            .unwrap_or_default();
        Introduction {
            host: String::from_utf8_lossy(&host).into(),
            id: next().parse().unwrap_or(0),
            pid: next().parse().unwrap_or(0),
            port: next().parse().unwrap_or(0),
            key: (HEXLOWER.decode(next().as_bytes()).ok()).and_then(|it| it.try_into().ok()),
        }
    }
}

fn roster(ranks: &[(Address, String)], own: &Card) -> Vec<Member> {
    let muster = ranks.first().map(|it| Introduction::read(&it.1).id);
    let members = (0..).zip(ranks).map(|(rank, (address, text))| {
        let it = Introduction::read(text);
        let sockets = address.sockets().iter().filter(|_| it.port != 0);
        Member {
            sockets: sockets
                .map(|at| SocketAddr::new(at.ip(), it.port))
                .collect(),
            card: Card {
                id: it.id,
                muster,
                job: own.job.clone(),
                rank: Some(rank),
                ranks: Some(ranks.len() as u32),
                realm: if it.host == own.host { &own.realm } else { "" }.into(),
                host: it.host,
                pid: it.pid,
                endpoints: Vec::from_iter(address.id()),
                ..Card::default()
            },
        }
    });
    members.filter(|it| it.card.id != 0).collect()
}
