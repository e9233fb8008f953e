//! Tells the options of `srun` and `sbatch` from the program's own.

use std::ffi::OsString;

/// The options that never take the next word as their value, but for sbatch's `-W`.
const SHORT_FLAGS: &str = "EHIKOQVXZhklsuv";
const LONG_FLAGS: &str = "bcast compress contiguous disable-status exact exclusive get-user-env \
    hold ignore-pbs immediate kill-on-bad-exit label multi-prog nice no-allocate no-kill \
    no-requeue overcommit overlap oversubscribe parsable preserve-env propagate pty quiet \
    quit-on-interrupt reboot requeue send-libs spread-job test-only unbuffered use-min-nodes \
    verbose x11";

/// The places of the options in `command`, and the place of the program or script.
pub fn split(command: &[OsString], is_sbatch: bool) -> (Vec<usize>, usize) {
    let is_short_flag = |letter| SHORT_FLAGS.contains(letter) || is_sbatch && letter == 'W';
    let (mut options, mut at) = (Vec::new(), 1);
    while let Some(word) = command.get(at).map(|word| word.to_string_lossy()) {
        let takes_next = match (word.strip_prefix("--"), word.strip_prefix('-')) {
            (Some(""), _) => return (options, at + 1),
            (Some("wait"), _) => !is_sbatch,
            (Some(name), _) => {
                !name.contains('=') && LONG_FLAGS.split(' ').all(|flag| flag != name)
            }
            (_, Some(letters)) => {
                let rest = letters.trim_start_matches(is_short_flag);
                rest.len() == 1 && rest.starts_with(char::is_alphabetic)
            }
            // It parts the components of a heterogeneous job.
            _ if word == ":" => false,
            _ => break,
        };
        options.push(at);
        at += 1 + usize::from(takes_next);
    }
    (options, at)
}
