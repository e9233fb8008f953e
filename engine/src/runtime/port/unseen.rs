//! Completions that nobody will see, because their future or their port has been dropped.

use crate::{Completion, Kind, PutBack};

#[derive(Default)]
pub(super) struct Unseen {
    /// Each with its port. Pieces stay until their buffer comes, since their bytes are in it.
    completions: Vec<(u64, Completion)>,
    is_news: bool,
}

impl Unseen {
    pub fn add(&mut self, port: u64, done: Completion) {
        use Kind::{Peek, Piece, Receive, ReceiveMany};
        if matches!(done.kind, Receive | ReceiveMany | Piece | Peek) {
            self.completions.push((port, done));
            self.is_news = true;
        }
    }

    /// Returns their messages to the endpoint's queue. Says whether there were any to look at.
    #[inline]
    pub fn give_back(&mut self, put_back: &mut PutBack) -> bool {
        let any = std::mem::take(&mut self.is_news);
        if any {
            self.give_all_back(put_back);
        }
        any
    }

    #[cold]
    fn give_all_back(&mut self, put_back: &mut PutBack) {
        let all = std::mem::take(&mut self.completions).into_iter();
        let (mut pieces, others): (Vec<_>, Vec<_>) = all.partition(|it| it.1.kind == Kind::Piece);
        for (port, done) in others {
            let buffer = done.buffer.as_deref();
            put_back.undo(&done, buffer);
            if done.kind == Kind::ReceiveMany {
                for (_, piece) in pieces.extract_if(.., |it| (it.0, it.1.op) == (port, done.op)) {
                    put_back.undo(&piece, buffer);
                }
            }
        }
        self.completions = pieces;
    }
}
