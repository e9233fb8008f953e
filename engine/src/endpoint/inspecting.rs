//! Answering a look from outside.

use std::sync::Arc;

use crate::config::Settings;
use crate::inspect::{Front, Reach, State, Watch};
use crate::{Address, Endpoint, Group};

pub(super) fn watch(address: &Address, settings: &Settings) -> Watch {
    let reach = settings.inspect.then(|| Reach {
        bind: settings.bind,
        ips: address.sockets().iter().map(|it| it.ip()).collect(),
        may_dial: !settings.no_connect,
        may_listen: !settings.firewalled,
    });
    Watch::new(address.id().unwrap_or_default(), reach)
}

/// # Being looked at
impl Endpoint {
    /// Has [looks](crate::inspect) describe this endpoint in a front end's terms.
    pub fn set_front(&mut self, front: Arc<dyn Front>) {
        self.watch.set_front(front);
    }

    /// Whether the next poll has a look to serve. A caller that leaves out idle polls should make it.
    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.watch.is_wanted()
    }

    /// A full turn that is measured, and that answers any question.
    #[cold]
    #[inline(never)]
    pub(super) fn watched_turn(&mut self) -> bool {
        let awaited = |context| (self.protocol).awaited_peers(context, self.collectives.awaited());
        let asked = self.watch.begin_poll(|| self.protocol.sends(), awaited);
        let moved = self.timed_turn();
        if let Some((ask, awaited)) = asked {
            let state = self.state(ask.peers, awaited);
            self.watch.answer(state);
        }
        self.watch.end_poll(moved);
        moved
    }

    pub(super) fn end_watch(&mut self) {
        let last = (self.watch.owes_farewell()).then(|| self.state(usize::MAX, None));
        self.watch.end(last);
    }

    fn state(&mut self, peers: usize, awaited: Option<u64>) -> State {
        let (stats, state) = (self.stats(), self.protocol.snapshot(peers, awaited));
        let groups = self.collectives.snapshot(&self.protocol);
        let used = stats.collectives.used();
        let steps = groups
            .iter()
            .map(|it| it.started)
            .chain([self.collective_steps]);
        State {
            traffic: stats.traffic,
            collectives: used.map(|it| (it.0.to_string(), it.1)).collect(),
            driver: stats.driver.to_string(),
            steps: steps.fold(state.steps, u64::wrapping_add),
            unexpected: stats.in_use.unexpected_messages,
            groups,
            ..state
        }
    }
}

impl Group {
    /// The number that names it in a [`GroupState`](crate::inspect::GroupState). It is the same on all its ranks.
    pub fn id(self, endpoint: &Endpoint) -> Option<u64> {
        Some(endpoint.collectives.get(self.key).ok()?.id())
    }
}
