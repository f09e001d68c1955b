//! The codes that libpfm 4.13 gives wrongly for Intel's cores, as perf's tables show.

use super::super::Encoding;

/// An event, its unit mask, and another event's code.
const WRONG_CODES: [(&str, &str, u16); 4] = [
    ("MEM_LOAD_MISC_RETIRED", "UC", 0x04c4),
    ("MEM_TRANS_RETIRED", "STORE_SAMPLE", 0x03cd),
    ("INT_MISC", "UNKNOWN_BRANCH_CYCLES", 0x07ad),
    ("UOPS_RETIRED", "MS", 0x08c2),
];

/// Refuses the encoding that libpfm gives to `name`, if it would count something else.
pub fn check(name: &str, encoding: &Encoding) -> Result<(), String> {
    let has = |word: &str| name.split([':', '.', ',']).any(|own| own.eq_ignore_ascii_case(word));
    let code = encoding.config[0] as u16;
    // Event 0 stands for a fixed counter, and the mask says which. libpfm gives it to other events
    // too, and Linux has long taken only these.
    let is_right = match code.to_le_bytes() {
        [0, 0x01] => has("INST_RETIRED"),
        [0, 0x03 | 0x80..=0x87] => true,
        [0, 0x04] => has("SLOTS"),
        [0, _] => false,
        _ => !WRONG_CODES
            .iter()
            .any(|&(event, mask, wrong)| code == wrong && has(event) && has(mask)),
    };
    if is_right {
        Ok(())
    } else {
        Err(format!("libpfm's code, {code:#x}, is another event's: perf knows the right one"))
    }
}
