//! The record ring's edge cases, stepped from one thread.

use memmap2::{MmapMut, MmapRaw};
use spinwire_rings::record::{Corrupt, Reader, Writer, bytes_needed, max_len};

use crate::payload;

struct Ring {
    writer: Writer,
    reader: Reader,
    memory: MmapRaw,
}

impl Ring {
    fn new(capacity: usize) -> Self {
        let memory = MmapRaw::from(MmapMut::map_anon(bytes_needed(capacity)).unwrap());
        Self {
            // SAFETY: the mapping is fresh, and is dropped after both ends.
            writer: unsafe { Writer::from_raw(memory.as_mut_ptr(), capacity) },
            // SAFETY: as above.
            reader: unsafe { Reader::from_raw(memory.as_mut_ptr(), capacity) },
            memory,
        }
    }

    /// Passes one record through the drained ring.
    fn pass(&mut self, len: usize) {
        assert!(self.writer.has_room(len) && self.writer.write(len, |_| ()));
        assert_eq!(self.reader.read(<[u8]>::len), Ok(Some(len)));
        assert!(!self.reader.is_ready());
    }

    /// The word at `offset` of the whole mapping.
    fn word(&mut self, offset: usize) -> &mut u64 {
        assert!(offset < self.memory.len() && offset.is_multiple_of(8));
        // SAFETY: in bounds and aligned, and neither end runs during the borrow.
        unsafe { &mut *self.memory.as_mut_ptr().add(offset).cast() }
    }

    fn first_word_of_line(&mut self, line: usize) -> &mut u64 {
        self.word(bytes_needed(0) + line * 64)
    }
}

#[test]
fn any_length_fits_a_drained_ring_at_any_position() {
    const CAPACITY: usize = 2048;
    for lines_before in 0..2 * CAPACITY / 64 {
        for len in (0..=max_len(CAPACITY)).step_by(8) {
            let mut ring = Ring::new(CAPACITY);
            (0..lines_before).for_each(|_| ring.pass(0));
            ring.pass(len);
            ring.pass(max_len(CAPACITY));
        }
    }
}

#[test]
fn room_for_several_records_is_room_for_each() {
    const CAPACITY: usize = 4096;
    let mut ring = Ring::new(CAPACITY);
    let mut answers = [0; 2];
    for round in 0..20_000 {
        let lens = Vec::from_iter((1..=1 + round % 4).map(|part| round * part * 37 % 599));
        let fits = ring.writer.has_room_for_all(lens.iter().copied());
        answers[usize::from(fits)] += 1;
        assert!(fits || ring.reader.is_ready() || lens.len() > 3);
        for &len in lens.iter().filter(|_| fits) {
            assert!(ring.writer.write(len, |_| ()));
        }
        (0..round % 5).for_each(|_| _ = ring.reader.read(|_| ()));
    }
    assert!(answers.iter().all(|&count| count > 1000), "{answers:?}");
    assert!(
        !Ring::new(CAPACITY)
            .writer
            .has_room_for_all([max_len(CAPACITY) + 1])
    );
}

#[test]
fn the_reader_says_when_it_has_made_room() {
    let mut ring = Ring::new(4096);
    for _ in 0..200 {
        while ring.writer.write(100, |_| ()) {}
        assert_eq!(ring.reader.read(<[u8]>::len), Ok(Some(100)));
        assert_eq!(ring.reader.take_published(), ring.writer.has_room(100));
    }
}

#[test]
fn an_overlong_record_is_refused() {
    let mut ring = Ring::new(4096);
    for _ in 0..100 {
        for len in [max_len(4096) + 1, 4096, usize::MAX] {
            assert!(!ring.writer.write(len, |_| unreachable!()));
        }
        ring.pass(8);
    }
}

#[test]
fn a_ring_kept_full_overwrites_nothing_unread() {
    let mut ring = Ring::new(8192);
    let (mut written, longest) = (0, max_len(8192));
    for read in 0..30_000 {
        loop {
            let bytes = payload(written, longest);
            if !ring
                .writer
                .write(bytes.len(), |to| to.copy_from_slice(&bytes))
            {
                break;
            }
            written += 1;
        }
        ring.writer.claim(read as usize * 37 % (longest + 100));
        let expected = payload(read, longest);
        assert_eq!(ring.reader.read(|bytes| bytes == expected), Ok(Some(true)));
    }
}

#[test]
fn a_claim_stores_to_each_later_line_of_the_next_record_but_to_no_header() {
    let mut ring = Ring::new(2048);
    let last_word = |line: usize| bytes_needed(0) + line * 64 + 56;
    (0..32).for_each(|line| *ring.word(last_word(line)) = u64::MAX);
    ring.pass(0);
    ring.writer.claim(200);
    let touched = (0..32).filter(|&line| *ring.word(last_word(line)) != u64::MAX);
    assert_eq!(Vec::from_iter(touched), [2, 3, 4]);
    assert!((1..32).all(|line| *ring.first_word_of_line(line) == 0));
    assert!(!ring.reader.is_ready());
}

#[test]
fn payload_that_imitates_the_next_laps_headers_is_not_read() {
    let mut ring = Ring::new(4096);
    assert!(ring.writer.write(1900, |bytes| {
        for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
            *word = (4096 + 8 + 8 * index as u64 + 1).to_ne_bytes();
        }
    }));
    assert_eq!(ring.reader.read(<[u8]>::len), Ok(Some(1900)));
    (0..200).for_each(|_| ring.pass(8));
}

#[test]
fn a_header_skipped_until_its_stamp_comes_round_is_not_read() {
    const CAPACITY: usize = 1 << 20;
    let mut ring = Ring::new(CAPACITY);
    (0..CAPACITY / 64).for_each(|_| ring.pass(0));
    // Three of these fill a lap, and the rest of it is skipped.
    for _ in 0..3 * ((1 << 32) / CAPACITY - 1) {
        ring.pass(CAPACITY * 3 / 10);
    }
    ring.pass(CAPACITY * 3 / 10);
    (0..CAPACITY / 64).for_each(|_| ring.pass(0));
}

#[test]
fn small_records_leave_the_next_line_and_the_readers_line_alone() {
    let mut ring = Ring::new(4096);
    (0..64).for_each(|_| ring.pass(56));
    let (next_line, published) = (*ring.first_word_of_line(1), *ring.word(0));
    ring.pass(56);
    assert_ne!(next_line, 0);
    assert_eq!(*ring.first_word_of_line(1), next_line);
    assert_eq!(*ring.word(0), published);
    ring.reader.publish();
    assert_ne!(*ring.word(0), published);
}

#[test]
fn a_length_that_leaves_the_ring_is_corrupt() {
    for len in [4096 - 64 - 7, 1 << 31, u64::from(u32::MAX)] {
        let mut ring = Ring::new(4096);
        ring.pass(0);
        *ring.first_word_of_line(1) = len << 32 | 65;
        assert!(ring.reader.is_ready());
        assert_eq!(ring.reader.read(|_| ()), Err(Corrupt));
    }
}

#[test]
fn an_impossible_reader_position_frees_nothing() {
    let mut ring = Ring::new(4096);
    while ring.writer.write(8, |_| ()) {}
    for position in [100, 4096, 1 << 31, u32::MAX - 63] {
        *ring.word(0) = u64::from(position) << 32 | u64::from(position);
        assert!(!ring.writer.has_room(8), "{position}");
    }
}

#[test]
fn a_record_can_be_read_a_part_at_a_time() {
    let mut ring = Ring::new(4096);
    for index in 0..2000 {
        let sent = payload(index, 1000);
        assert!((ring.writer).write(sent.len(), |to| to.copy_from_slice(&sent)));
        let mut at = 0;
        // Using none is a look, and the last read takes the rest.
        for step in [0, 8, 0, 3, 64] {
            let used = step.min(sent.len().saturating_sub(at + 1));
            let seen = ring.reader.read_some(|bytes| (bytes.to_vec(), used));
            assert_eq!(seen.unwrap().unwrap(), sent[at..]);
            assert!(ring.reader.is_ready());
            at += used;
        }
        let rest = match index % 2 {
            0 => ring.reader.read(<[u8]>::to_vec),
            _ => (ring.reader).read_some(|bytes| (bytes.to_vec(), bytes.len().max(1))),
        };
        assert_eq!(rest.unwrap().unwrap(), sent[at..]);
        assert!(!ring.reader.is_ready());
    }
}

#[test]
fn a_full_ring_can_be_finished_at_any_position() {
    for lines_before in 0..32 {
        for len in [8, 100, max_len(1024)] {
            let mut ring = Ring::new(1024);
            (0..lines_before).for_each(|_| ring.pass(8));
            let mut lens = Vec::new();
            for len in [len, 8] {
                while ring.writer.write(len, |bytes| bytes.fill(0xff)) {
                    lens.push(len);
                }
            }
            ring.writer.finish();
            for len in lens.into_iter().chain([0]) {
                assert_eq!(ring.reader.read(<[u8]>::to_vec), Ok(Some(vec![0xff; len])));
            }
        }
    }
}

#[test]
fn a_ring_that_does_not_wrap_is_full_after_a_lap() {
    let mut ring = Ring::new(1024);
    ring.writer.set_wraps(false);
    (0..15).for_each(|_| ring.pass(8));
    assert_eq!(
        (ring.writer.has_room(8), ring.writer.position()),
        (false, 960)
    );
    ring.writer.set_wraps(true);
    (0..32).for_each(|_| ring.pass(8));
}
