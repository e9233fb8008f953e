//! NA's operation ids, and the records by which they complete.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use crate::abi::{Callback, Context, Kind, Record, Status};
use crate::addresses::Addr;
use crate::libna::Libna;

/// An `na_op_id_t`, which serves one operation after another.
pub struct Op {
    record: MaybeUninit<Record>,
    /// Where its latest operation is, or was, among those pending. The class's guard covers it.
    key: usize,
}

impl Op {
    pub fn new() -> Box<Op> {
        Box::new(Op {
            record: MaybeUninit::uninit(),
            key: usize::MAX,
        })
    }

    /// # Safety
    /// The id must be alive, and the class's guard held.
    pub unsafe fn key(op: *mut Op) -> usize {
        // SAFETY: the caller's promise.
        unsafe { (*op).key }
    }
}

/// How an operation has ended.
pub struct Outcome {
    pub status: Status,
    /// The length and the tag of a message that was received, and the source of an unexpected one.
    pub len: usize,
    pub tag: u32,
    pub source: Option<Arc<Addr>>,
}

impl From<Status> for Outcome {
    #[inline]
    fn from(status: Status) -> Outcome {
        Outcome {
            status,
            len: 0,
            tag: 0,
            source: None,
        }
    }
}

/// The duty to complete one operation, once.
pub struct Posted {
    op: *mut Op,
    queue: *mut Context,
    /// The plugin's key for that context.
    pub context: usize,
    kind: Kind,
    callback: Callback,
    argument: *mut c_void,
}

// SAFETY: NA lets any thread complete an operation.
unsafe impl Send for Posted {}

impl Posted {
    /// # Safety
    /// The id and the context must live until it has completed, and the id serve nothing else.
    #[inline]
    pub unsafe fn new(
        kind: Kind,
        queue: *mut Context,
        callback: Callback,
        argument: *mut c_void,
        op: *mut Op,
    ) -> Posted {
        Posted {
            op,
            queue,
            // SAFETY: the context is alive.
            context: unsafe { (*queue).plugin },
            kind,
            callback,
            argument,
        }
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn has_id(&self, op: *mut Op) -> bool {
        self.op == op
    }

    /// Lets a cancel find it.
    #[inline]
    pub fn set_key(&mut self, key: usize) {
        // SAFETY: the id is alive, and serves this operation alone.
        unsafe { (*self.op).key = key };
    }

    /// Queues its callback. Another thread may at once run that, and reuse or free the id.
    #[inline]
    pub fn complete(self, libna: &Libna, outcome: Outcome) {
        let record = Record {
            len: outcome.len,
            source: outcome.source.map_or(null(), Arc::into_raw),
            tag: outcome.tag,
            piece: null_mut(),
            is_last_piece: false,
            argument: self.argument,
            kind: self.kind,
            status: outcome.status,
            callback: self.callback,
            plugin_callback: None,
            plugin_argument: null_mut(),
            next: null_mut(),
        };
        // SAFETY: the id and the context are alive, and NA is done with the id's last record.
        unsafe {
            let place = (&raw mut (*self.op).record).cast::<Record>();
            place.write(record);
            (libna.completion_add)(self.queue, place);
        }
    }
}
