//! Properties of CPU lists and masks.

use proptest::collection::{btree_set, vec};
use proptest::prelude::*;

use crate::runtime::placement::cpu_list::{self, CpuSet};
use crate::runtime::placement::slurm;
pub(super) use crate::testing::seeded;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_set_survives_being_written_as_a_list(cpus in btree_set(0..300usize, 1..200)) {
        let clean = cpu_list::show(&cpus);
        let spaced = format!(" {} ,\r\n", clean.replace(',', " , ").replace('-', "\t- "));
        for text in [clean, spaced] {
            prop_assert_eq!(&CpuSet::from_iter(cpu_list::parse(&text).unwrap()), &cpus);
        }
    }

    #[test]
    fn a_stride_takes_every_nth(first in 0..500usize, length in 0..500usize, stride in 1..9usize) {
        let listed = cpu_list::parse(&format!("{first}-{}:{stride}", first + length)).unwrap();
        let expected = (0..=length).filter(|offset| offset % stride == 0).map(|n| first + n);
        prop_assert_eq!(listed, Vec::from_iter(expected));
    }

    #[test]
    fn a_mask_has_the_cpus_of_its_bits(mask in 1..u128::MAX) {
        let expected = CpuSet::from_iter((0..128).filter(|bit| mask >> bit & 1 == 1));
        let words = [96, 64, 32, 0].map(|shift| format!("{:#x}", (mask >> shift) as u32));
        for text in [format!("{mask:#x}"), format!("{mask:X}"), words.join(",")] {
            prop_assert_eq!(&cpu_list::parse_mask(&text).unwrap(), &expected);
        }
    }

    #[test]
    fn any_text_gives_an_error_or_real_cpu_numbers(pieces in vec(prop::sample::select(
        &["0", "7", "8191", "99999999999999999999", "-", ",", ":", "*", " ", "0x", "f", "é"][..]
    ), 0..9)) {
        let text = pieces.concat();
        let tasks = slurm::parse(&format!("map_cpu:{text}")).unwrap_or_default();
        let mut cpus = CpuSet::from_iter(tasks.iter().flat_map(|task| task.iter().copied()));
        cpus.extend(cpu_list::parse(&text).unwrap_or_default());
        cpus.extend(cpu_list::parse_mask(&text).unwrap_or_default());
        prop_assert!(cpus.iter().all(|cpu| *cpu < cpu_list::MAX_CPUS));
    }
}
