//! Turns the TOML parser's errors into one line that names file, line and cause.

use std::path::Path;

use crate::text::{nearest, printable, shorten};

pub fn describe(error: &toml::de::Error, text: &str, file: &Path) -> String {
    let offset = error.span().map_or(0, |span| span.start).min(text.len());
    let line_index = text.as_bytes()[..offset].iter().filter(|&&byte| byte == b'\n').count();
    let message = error.message().trim();
    let cause = unknown_word(message).unwrap_or_else(|| {
        let line = text.lines().nth(line_index).unwrap_or_default().trim();
        format!("{} (in `{}`)", shorten(message, 400), shorten(line, 80))
    });
    printable(&format!("{}:{}: {cause}", file.display(), line_index + 1)).into_owned()
}

/// Rewords serde's "unknown field `x`, expected one of `a`, `b`" around the likeliest spelling.
fn unknown_word(message: &str) -> Option<String> {
    let (kind, rest) = [("key", "unknown field `"), ("value", "unknown variant `")]
        .into_iter()
        .find_map(|(kind, prefix)| Some((kind, message.strip_prefix(prefix)?)))?;
    let (word, expected) = rest.rsplit_once("`, expected ")?;
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let advice = match nearest(word, known.iter().copied()) {
        Some(spelling) => format!("did you mean `{spelling}`?"),
        None => format!("expected {expected}"),
    };
    Some(format!("unknown {kind} `{}`; {advice}", shorten(word, 80)))
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    fn error_of(text: &str) -> String {
        Config::parse(text, "a.toml".as_ref()).unwrap_err()
    }

    #[test]
    fn names_the_line_and_the_nearest_key() {
        let error = error_of("# é\n[lock]\npaht = '/x'\n");
        assert_eq!(error, "a.toml:3: unknown key `paht`; did you mean `path`?");
        assert_eq!(error_of("[lokc]"), "a.toml:1: unknown key `lokc`; did you mean `lock`?");
    }

    #[test]
    fn lists_the_keys_when_none_is_near() {
        assert!(error_of("[lock]\nzzz = 1").contains("expected one of `path`, `also`"));
    }

    #[test]
    fn quotes_the_line_of_a_bad_value() {
        let error = error_of("[lock]\n\npath = 'here'");
        assert!(error.starts_with("a.toml:3: expected the absolute path of a file"), "{error}");
        assert!(error.ends_with("(in `path = 'here'`)"), "{error}");
    }
}
