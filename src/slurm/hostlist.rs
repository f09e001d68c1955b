//! Slurm's notation for a list of names, such as `login,rack[1-2]node[01-04,07]`.

/// The most names that a list may stand for.
const MAX_NAMES: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 255;

/// The names in the order in which they are written. The result is `None` for a list that is
/// malformed or too long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut is_in_brackets = false;
    let is_separator = |c: char| {
        is_in_brackets = c == '[' || is_in_brackets && c != ']';
        !is_in_brackets && (c == ',' || c.is_whitespace())
    };
    let mut names = Vec::new();
    for pattern in list.split(is_separator).filter(|pattern| !pattern.is_empty()) {
        names.extend(expand_pattern(pattern, MAX_NAMES - names.len())?);
    }
    Some(names)
}

/// Expands one item of a list, unless it stands for more names than there is `room` for.
fn expand_pattern(pattern: &str, room: usize) -> Option<Vec<String>> {
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((text, bracketed)) = rest.split_once('[') {
        let (ranges, after) = bracketed.split_once(']')?;
        let numbers = expand_ranges(ranges, room / names.len())?;
        if text.contains(']') || names[0].len() + text.len() > MAX_NAME_BYTES {
            return None;
        }
        let longer = |name| numbers.iter().map(move |number| format!("{name}{text}{number}"));
        names = names.iter().flat_map(longer).collect();
        rest = after;
    }
    let is_valid = room > 0 && !rest.contains(']') && rest.len() <= MAX_NAME_BYTES;
    is_valid.then(|| names.into_iter().map(|name| name + rest).collect())
}

/// Expands what is between brackets. A range's numbers are as wide as its first is written.
fn expand_ranges(ranges: &str, room: usize) -> Option<Vec<String>> {
    let number = |text: &str| text.parse::<u32>().ok().filter(|_| text.len() <= 20);
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) = (first.len(), number(first)?, number(last)?);
        if numbers.len() + last.checked_sub(first)? as usize >= room {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_lists_as_scontrol_show_hostnames_does() {
        for (list, names) in [
            ("", ""),
            ("a,b c", "a b c"),
            ("n[08-10,7],login", "n08 n09 n10 n7 login"),
            ("r[1-2]n[9-10]", "r1n9 r1n10 r2n9 r2n10"),
            ("/dev/nvidia[2-3,0]", "/dev/nvidia2 /dev/nvidia3 /dev/nvidia0"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), names);
        }
    }

    #[test]
    fn refuses_a_list_that_is_malformed_or_too_long() {
        assert_eq!(expand("n[1-65536]").unwrap().len(), MAX_NAMES);
        let too_long = ["n[1-65536],a", "n[0-4294967295]", "[1-999][1-999]", &"[1]".repeat(999)];
        for list in ["n[1", "n1]", "n[]", "n[2-1]", "n[a]", "n[[1]]"].iter().chain(&too_long) {
            assert_eq!(expand(list), None, "{list}");
        }
    }
}
