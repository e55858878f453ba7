//! Takes a line apart, ignoring letter case and the amount of white space.

use std::ops::RangeInclusive;

use crate::file::error::quoted;

/// What is left of a line.
#[derive(Clone, Copy)]
pub(super) struct Words<'a>(&'a str);

/// Numbers as they are written, such as `6-7,0`.
pub(super) struct List(Vec<RangeInclusive<u32>>);

impl List {
    pub fn count(&self) -> u64 {
        self.0.iter().map(|run| u64::from(run.end() - run.start()) + 1).sum()
    }

    pub fn highest(&self) -> Option<u32> {
        self.0.iter().map(|run| *run.end()).max()
    }

    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        self.0.iter().cloned().flatten()
    }
}

impl<'a> Words<'a> {
    /// Drops the line's comment.
    pub fn new(line: &'a str) -> Self {
        Self(line.split_once('#').map_or(line, |(text, _)| text).trim())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn skip(&mut self, bytes: usize) {
        self.0 = self.0[bytes..].trim_start();
    }

    /// The length of the first characters that are all of a kind.
    fn leading(&self, is_of_kind: fn(&u8) -> bool) -> usize {
        self.0.bytes().take_while(is_of_kind).count()
    }

    /// Takes `word` if that comes next.
    pub fn word(&mut self, word: &str) -> bool {
        let len = self.leading(u8::is_ascii_alphabetic);
        let is_next = self.0[..len].eq_ignore_ascii_case(word);
        if is_next {
            self.skip(len);
        }
        is_next
    }

    /// Takes one of `signs` if it comes next.
    pub fn sign(&mut self, signs: &[&str]) -> bool {
        let found = signs.iter().find(|&sign| self.0.starts_with(sign));
        found.inspect(|sign| self.skip(sign.len())).is_some()
    }

    /// Takes a comma or a semicolon if it comes next.
    pub fn separator(&mut self) -> bool {
        self.sign(&[",", ";"])
    }

    pub fn has_number(&self) -> bool {
        self.0.starts_with(|first: char| first.is_ascii_digit())
    }

    pub fn number(&mut self) -> Result<u32, String> {
        let digits = &self.0[..self.leading(u8::is_ascii_digit)];
        if digits.is_empty() {
            return Err(self.expected("a whole number"));
        }
        let number = digits.parse().map_err(|_| format!("the number {} is too large", quoted(digits)))?;
        self.skip(digits.len());
        Ok(number)
    }

    /// Takes one of `signs` only if a number follows it.
    fn sign_before_number(&mut self, signs: &[&str]) -> bool {
        let mut ahead = *self;
        let is_next = ahead.sign(signs) && ahead.has_number();
        if is_next {
            *self = ahead;
        }
        is_next
    }

    pub fn list(&mut self) -> Result<List, String> {
        let mut runs = Vec::new();
        loop {
            let first = self.number()?;
            let last = if self.sign_before_number(&["-", "\u{2013}"]) { self.number()? } else { first };
            if last < first {
                return Err(format!("the range {first}-{last} falls; list such numbers one by one"));
            }
            runs.push(first..=last);
            if !self.sign_before_number(&[",", ";"]) && !self.has_number() {
                return Ok(List(runs));
            }
        }
    }

    /// Takes all that is left.
    pub fn rest(&mut self) -> &'a str {
        std::mem::take(&mut self.0)
    }

    /// Checks that nothing is left but punctuation.
    pub fn finish(mut self) -> Result<(), String> {
        self.sign(&[",", ";", ":"]);
        if self.is_empty() { Ok(()) } else { Err(self.expected("the end of the line")) }
    }

    /// The message for a line that does not go on with `what`.
    pub fn expected(&self, what: &str) -> String {
        if self.is_empty() {
            format!("expected {what}, but the line ends")
        } else {
            format!("expected {what}, but found {}", quoted(self.0))
        }
    }
}
