//! The record ring between two processes.

use std::fs::File;
use std::process::{Child, Command, Stdio};

use memmap2::MmapRaw;
use spinwire_rings::record::{Reader, Writer, bytes_needed, max_len};

use crate::{payload, wait_for};

const CAPACITY: usize = 64 << 10;
const RING_FILE: &str = "SPINWIRE_TEST_RING_FILE";

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Writes until it is killed, or the ring has been full for a minute.
fn write_forever(file: &File) -> ! {
    let memory = MmapRaw::map_raw(file).unwrap();
    // SAFETY: the parent made the file, and only reads from it.
    let mut writer = unsafe { Writer::from_raw(memory.as_mut_ptr(), CAPACITY) };
    for index in 0.. {
        let bytes = payload(index, max_len(CAPACITY));
        wait_for(|| {
            writer
                .write(bytes.len(), |to| to.copy_from_slice(&bytes))
                .then_some(())
        });
    }
    unreachable!()
}

#[test]
fn records_arrive_whole_from_a_writer_killed_at_any_point() {
    if let Some(path) = std::env::var_os(RING_FILE) {
        write_forever(&File::options().read(true).write(true).open(path).unwrap());
    }
    for records_before_kill in [1, 10, 100, 1_000, 3_000, 30_000] {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file()
            .set_len(bytes_needed(CAPACITY) as u64)
            .unwrap();
        let memory = MmapRaw::map_raw(file.as_file()).unwrap();
        // SAFETY: the file is fresh, and the child only writes to it.
        let mut reader = unsafe { Reader::from_raw(memory.as_mut_ptr(), CAPACITY) };
        let child = Command::new(std::env::current_exe().unwrap())
            .arg("records_arrive_whole_from_a_writer_killed_at_any_point")
            .env(RING_FILE, file.path())
            .stdout(Stdio::null())
            .spawn();
        let child = KillOnDrop(child.unwrap());

        let mut index = 0;
        let mut read = || {
            let check = |bytes: &[u8]| assert!(bytes == payload(index, max_len(CAPACITY)));
            reader.read(check).unwrap().map(|()| index += 1)
        };
        (0..records_before_kill).for_each(|_| wait_for(&mut read));
        drop(child);
        while read().is_some() {}
        assert!(!reader.is_ready());
    }
}
