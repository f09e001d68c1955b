//! Text that comes from users: decoding it, showing it and suggesting corrections.

use std::borrow::Cow;
use std::cell::Cell;
use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// The size limit of every file that users write.
pub const MAX_FILE_BYTES: u64 = 4 << 20;

/// Reads a file as editors save it: UTF-8 or UTF-16, with or without a BOM, with any line ends.
pub fn read_file(path: &Path) -> io::Result<String> {
    // Without O_NONBLOCK, opening a FIFO would wait for a writer.
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(decode(&bytes))
}

/// UTF-8, unless a BOM says UTF-16.
/// Bytes that are not valid text become U+FFFD, which is harmless in a comment.
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// Escapes whatever could end a line, steer a terminal or reorder the text around it.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_unsafe(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    Cow::Owned(shown)
}

/// Cuts text to `limit` characters, marking the cut.
pub fn shorten(text: &str, limit: usize) -> Cow<'_, str> {
    match text.char_indices().nth(limit) {
        Some((end, _)) => Cow::Owned(format!("{}...", &text[..end])),
        None => Cow::Borrowed(text),
    }
}

/// Such as `a, b and 5 more`.
pub fn first_few(items: &[impl AsRef<str>], most: usize) -> String {
    first_few_of(items.iter(), most)
}

/// As [`first_few`], without visiting the items that are left out.
pub fn first_few_of(items: impl ExactSizeIterator<Item: AsRef<str>>, most: usize) -> String {
    let more = items.len().saturating_sub(most);
    let shown = Vec::from_iter(items.take(most).map(|item| item.as_ref().to_owned())).join(", ");
    if more == 0 { shown } else { format!("{shown} and {more} more") }
}

/// Fills [`printable`] lines of up to `width` characters. A longer word gets a line to itself.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace().map(printable) {
        match lines.last_mut().filter(|line| line.chars().count() + word.chars().count() < width) {
            Some(line) => line.extend([" ", &word]),
            None => lines.push(word.into_owned()),
        }
    }
    lines
}

/// The candidate that `word` is most likely a misspelling of: at most half of it may be wrong.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = shorten(word, 100).to_lowercase();
    candidates
        .into_iter()
        .map(|name| (strsim::osa_distance(&word, &name.to_lowercase()), name))
        .filter(|(edits, name)| 2 * edits <= name.chars().count().max(word.chars().count()))
        .min()
        .map(|(_, name)| name)
}

/// Bounds the calls of [`nearest`] for one file, which may have thousands of unknown names, each
/// with hundreds of candidates.
#[derive(Default)]
pub struct SuggestionLimit {
    asked: Cell<usize>,
}

impl SuggestionLimit {
    const MOST: usize = 50;

    /// Counts a suggestion, and says whether it is still within the limit.
    pub fn admit(&self) -> bool {
        self.asked.replace(self.asked.get() + 1) < Self::MOST
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decodes_what_editors_save() {
        assert_eq!(decode(b"\xef\xbb\xbfa\r\nb\rc"), "a\nb\nc");
        assert_eq!(decode(b"\xff\xfea\0\r\0\n\0"), "a\n");
        assert_eq!(decode(b"\xfe\xff\0a"), "a");
        assert_eq!(decode(b"# caf\xe9"), "# caf\u{fffd}");
    }

    #[test]
    fn escapes_only_what_is_unsafe() {
        assert_eq!(printable("naïve \"job\""), "naïve \"job\"");
        assert_eq!(printable("a\n\x1b[2J\u{202e}"), "a\\n\\u{1b}[2J\\u{202e}");
    }

    #[test]
    fn wraps_by_characters_and_never_splits_a_word() {
        assert_eq!(
            wrap("né  ne\nab abc overlong \x07", 5),
            ["né ne", "ab", "abc", "overlong", "\\u{7}"]
        );
        assert!(wrap(" ", 5).is_empty());
    }

    #[test]
    fn suggests_only_near_words() {
        assert_eq!(nearest("Presest", ["events", "presets"]), Some("presets"));
        assert_eq!(nearest("zzz", ["events", "presets"]), None);
        assert_eq!(nearest("ааааааа", ["events", "presets"]), None);
    }

    #[test]
    fn only_the_first_suggestions_are_admitted() {
        let limit = SuggestionLimit::default();
        assert!((0..SuggestionLimit::MOST).all(|_| limit.admit()));
        assert!(!limit.admit());
    }
}
