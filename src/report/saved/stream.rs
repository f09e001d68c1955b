//! Reads a JSON document of any size, a value at a time.
//!
//! serde_json is several times faster on a slice than on a reader, so this keeps a window of the
//! input in memory, and walks the outer object and its lists by itself.

use std::io::{self, Read};

use serde::de::{DeserializeOwned, IgnoredAny};

const CHUNK_BYTES: usize = 128 << 10;
const LARGEST_VALUE_BYTES: usize = 16 << 20;

pub struct JsonStream<R> {
    input: R,
    window: Vec<u8>,
    /// Where in the window the unread input begins.
    next: usize,
    /// How much of the input came before the window.
    passed: usize,
    /// It is held back until what came before it has been used.
    read_error: Option<io::Error>,
    chunk_bytes: usize,
}

impl<R: Read> JsonStream<R> {
    pub fn new(input: R) -> Self {
        let (window, chunk_bytes) = (Vec::new(), CHUNK_BYTES);
        Self { input, window, next: 0, passed: 0, read_error: None, chunk_bytes }
    }

    fn error(&self, what: impl std::fmt::Display) -> io::Error {
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!("{what}, after byte {}", self.passed + self.next),
        )
    }

    /// False at the end of the input. The window doubles while a value does not fit into it.
    fn read_more(&mut self) -> io::Result<bool> {
        if let Some(error) = self.read_error.take() {
            return Err(error);
        }
        self.window.drain(..self.next);
        self.passed += std::mem::take(&mut self.next);
        let had = self.window.len();
        if had > LARGEST_VALUE_BYTES {
            return Err(
                self.error(format_args!("a value of over {} MiB", LARGEST_VALUE_BYTES >> 20))
            );
        }
        let wanted = self.chunk_bytes.max(had);
        self.window.reserve(wanted);
        self.read_error = (&mut self.input).take(wanted as u64).read_to_end(&mut self.window).err();
        Ok(self.window.len() > had || self.read_error.is_some())
    }

    /// The next byte that is not white space, which stays unread.
    pub fn peek(&mut self) -> io::Result<Option<u8>> {
        loop {
            let unread = self.window[self.next..].trim_ascii_start();
            self.next = self.window.len() - unread.len();
            match unread.first().copied() {
                Some(byte) => return Ok(Some(byte)),
                None if self.read_more()? => {}
                None => return Ok(None),
            }
        }
    }

    /// Reads this byte if it is the next.
    pub fn accept(&mut self, byte: u8) -> io::Result<bool> {
        let is_next = self.peek()? == Some(byte);
        self.next += usize::from(is_next);
        Ok(is_next)
    }

    pub fn expect(&mut self, byte: u8) -> io::Result<()> {
        match self.accept(byte)? {
            true => Ok(()),
            false if self.peek()?.is_none() => Err(self.error("it is cut short")),
            false => Err(self.error(format_args!("expected {:?}", char::from(byte)))),
        }
    }

    /// The next value, and its text.
    pub fn value<T: DeserializeOwned>(&mut self) -> io::Result<(T, &[u8])> {
        self.peek()?;
        let (value, length) = loop {
            let unread = &self.window[self.next..];
            // A number that the window cuts would be misread. None goes on past one of these.
            let end = unread.iter().rposition(|byte| b",]}".contains(byte)).map_or(0, |at| at + 1);
            let mut values = serde_json::Deserializer::from_slice(&unread[..end]).into_iter();
            match values.next() {
                Some(Ok(value)) => break (value, values.byte_offset()),
                Some(Err(error)) if !error.is_eof() => {
                    // Its line and column count from the start of the value, not of the file.
                    let message = error.to_string();
                    return Err(self.error(message.split(" at line ").next().unwrap_or_default()));
                }
                _ if self.read_more()? => {}
                _ => return Err(self.error("it is cut short")),
            }
        };
        self.next += length;
        Ok((value, &self.window[self.next - length..self.next]))
    }

    /// Calls `item` to read each item of a list.
    pub fn list(&mut self, mut item: impl FnMut(&mut Self) -> io::Result<()>) -> io::Result<()> {
        self.expect(b'[')?;
        if self.accept(b']')? {
            return Ok(());
        }
        loop {
            item(self)?;
            if !self.accept(b',')? {
                return self.expect(b']');
            }
        }
    }

    pub fn skip_value(&mut self) -> io::Result<()> {
        let skip = |stream: &mut Self| stream.value::<IgnoredAny>().map(drop);
        if self.peek()? == Some(b'[') { self.list(skip) } else { skip(self) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const LIST: &str = r#" [ 12345.5e-1 , {"né": ["\"]\u00e9", -7.25e+3, null, true]},"", [] ] "#;

    fn items<T: DeserializeOwned>(text: &[u8], chunk_bytes: usize) -> (Vec<Value>, io::Result<()>) {
        let (mut stream, mut items) = (JsonStream { chunk_bytes, ..JsonStream::new(text) }, vec![]);
        let outcome = stream.list(|stream| {
            let (_, text) = stream.value::<T>()?;
            items.push(serde_json::from_slice(text)?);
            Ok(())
        });
        (items, outcome)
    }

    #[test]
    fn values_are_the_same_wherever_the_window_ends() {
        let expected: Vec<Value> = serde_json::from_str(LIST).unwrap();
        for chunk_bytes in 1..=LIST.len() {
            // serde_json has other code for what it passes over.
            for read in [items::<Value>, items::<IgnoredAny>] {
                let (items, outcome) = read(LIST.as_bytes(), chunk_bytes);
                assert_eq!((&items, outcome.is_ok()), (&expected, true), "{chunk_bytes}");
            }
        }
    }

    #[test]
    fn a_list_that_is_cut_anywhere_gives_whole_values_and_an_error() {
        let expected: Vec<Value> = serde_json::from_str(LIST).unwrap();
        for length in 0..LIST.trim_end().len() {
            let (items, outcome) = items::<IgnoredAny>(&LIST.as_bytes()[..length], 8);
            assert!(expected.starts_with(&items), "{length}");
            assert!(outcome.unwrap_err().to_string().contains("cut short"), "{length}");
        }
    }

    #[test]
    fn a_value_without_an_end_is_refused() {
        let mut stream = JsonStream::new(b"\"".chain(io::repeat(b'x')));
        assert!(stream.value::<String>().unwrap_err().to_string().contains("over 16 MiB"));
    }
}
