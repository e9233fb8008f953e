//! A protocol that faces a peer who sends anything at all. The input is read as a script, so that
//! most of it reaches past the first check.

mod frames;
mod hello;
mod stub;
#[cfg(test)]
mod tests;

pub use frames::frames;
pub use hello::hello;

/// The rest of the input. Past its end it reads as zeros.
struct Script<'a>(&'a [u8]);

impl<'a> Script<'a> {
    fn next(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn byte(&mut self) -> u8 {
        self.next().unwrap_or(0)
    }

    fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }
}
