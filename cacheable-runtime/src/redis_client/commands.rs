//! Commands in the form in which they travel.

use redis::Cmd;

/// One command, or several in one slot that stay together.
///
/// Of several, the first decides: its error is the request's, and its redirection sends all of them again. Otherwise the answer
/// lists all their answers, with any errors. A key of the wrong type is such an answer in the first place too.
#[derive(Clone, Default)]
pub(crate) struct Commands {
    pub(super) bytes: Vec<u8>,
    pub(super) count: usize,
    /// The Cluster slot of their keys, on any kind of server. `None` if it is not known.
    pub(super) slot: Option<u16>,
    pub(super) is_reading: bool,
    pub(super) expected_bytes: usize,
}

impl Commands {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), ..Self::default() }
    }

    /// Their answer would be wrong if the server had lost writes, and has about this size.
    pub fn reading(self, expected_bytes: usize) -> Self {
        Self { is_reading: true, expected_bytes, ..self }
    }

    pub fn and(mut self, words: &[&[u8]]) -> Self {
        self.push(words);
        self
    }

    pub fn push(&mut self, words: &[&[u8]]) {
        self.begin(words.len());
        words.iter().for_each(|word| self.word(word));
    }

    /// Starts a command. Exactly this many calls of [`word`](Self::word) must follow.
    pub fn begin(&mut self, words: usize) {
        self.count += 1;
        self.line(b'*', words);
    }

    pub fn word(&mut self, word: &[u8]) {
        self.line(b'$', word.len());
        self.bytes.extend_from_slice(word);
        self.bytes.extend_from_slice(b"\r\n");
    }

    pub fn number(&mut self, number: usize) {
        self.word(itoa::Buffer::new().format(number).as_bytes());
    }

    pub(super) fn append(&mut self, others: &Self) {
        self.bytes.extend_from_slice(&others.bytes);
        self.count += others.count;
    }

    #[inline]
    fn line(&mut self, kind: u8, length: usize) {
        let digit = |number: usize| b'0' + number as u8;
        match length {
            0..10 => self.bytes.extend_from_slice(&[kind, digit(length), b'\r', b'\n']),
            10..100 => self.bytes.extend_from_slice(&[kind, digit(length / 10), digit(length % 10), b'\r', b'\n']),
            _ => {
                self.bytes.push(kind);
                self.bytes.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
                self.bytes.extend_from_slice(b"\r\n");
            }
        }
    }
}

impl From<Cmd> for Commands {
    fn from(command: Cmd) -> Self {
        Self { bytes: command.get_packed_command(), count: 1, ..Self::default() }
    }
}
