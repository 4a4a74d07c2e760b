//! A stream's start and end, in bounded memory however much it carries.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};

use memchr::memmem;

use crate::text::printable;

const BYTES_AT_EACH_END: usize = 32 << 10;

/// What a program wrote to one stream.
#[derive(Default)]
pub struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    dropped: u64,
    /// The watched texts that have not come yet.
    unseen: Vec<String>,
    /// The latest bytes, in which one of those may have begun.
    window: Vec<u8>,
    /// Gets the whole stream.
    copy: Option<File>,
}

impl Capture {
    /// A capture that looks for `texts` in the whole stream, also in the part that it drops.
    pub fn watching(texts: &[String]) -> Self {
        Self { unseen: texts.to_vec(), ..Self::default() }
    }

    /// A capture that also writes the whole stream to a file.
    pub fn copying_to(file: File) -> Self {
        Self { copy: Some(file), ..Self::default() }
    }

    /// Takes the next bytes of the stream.
    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Some(longest) = self.unseen.iter().map(String::len).max() {
            self.window.extend(bytes);
            self.unseen.retain(|text| memmem::find(&self.window, text.as_bytes()).is_none());
            self.window.drain(..self.window.len().saturating_sub(longest));
        }
        let (head, tail) = bytes.split_at(bytes.len().min(BYTES_AT_EACH_END - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        let excess = self.tail.len().saturating_sub(BYTES_AT_EACH_END);
        self.tail.drain(..excess);
        self.dropped += excess as u64;
        self.copy.as_mut().map_or(Ok(()), |file| file.write_all(bytes))
    }

    /// Whether a watched text came.
    pub fn saw(&self, watched: &str) -> bool {
        !self.unseen.iter().any(|text| text == watched)
    }

    /// What was kept, safe for a terminal and for XML.
    pub fn text(&self) -> String {
        let mut bytes = self.head.clone();
        if self.dropped > 0 {
            bytes.extend(format!("\n[{} bytes left out]\n", self.dropped).bytes());
        }
        bytes.extend(&self.tail);
        printable(&String::from_utf8_lossy(&bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watched_text_is_seen_across_reads_in_the_dropped_middle() {
        let mut capture = Capture::watching(&["needle".into(), "absent".into()]);
        let filler = vec![b'.'; 2 * BYTES_AT_EACH_END];
        for bytes in [&b"first"[..], &filler, b"ne", b"e", b"dle", &filler, b"last"] {
            capture.push(bytes).unwrap();
        }
        assert!(capture.saw("needle") && !capture.saw("absent"));
        let text = capture.text();
        assert!(text.starts_with("first") && text.ends_with("last") && !text.contains("needle"));
        assert!(text.contains(&format!("[{} bytes left out]", filler.len() + 15)));
    }
}
