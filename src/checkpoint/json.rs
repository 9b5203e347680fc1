//! The JSON files of a model folder, as Python writes them.

use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};

use super::file::open_regular;
use super::{InFile, problem};
use crate::Result;

/// The index of a trillion-parameter model has about 20 MB.
const MAX_BYTES: u64 = 100_000_000;
/// Python's `json` writes and reads these, though JSON has no such numbers.
const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

pub(super) fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let (mut file, size) = open_regular(path)?;
    if size > MAX_BYTES {
        return Err(problem(path, format!("it has {size} bytes; the limit is {MAX_BYTES}")));
    }
    let mut text = String::new();
    file.read_to_string(&mut text).in_file(path)?;
    let text = tag_non_finite(text.trim_start_matches('\u{feff}'));
    serde_json::from_str(&text).map_err(|error| {
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
        let start = error.column().saturating_sub(30);
        let around = line.char_indices().skip_while(|&(at, _)| at < start).take(50);
        let around: String = around.map(|(_, character)| character).collect();
        problem(path, format!("this is not a JSON object: {error}, near {:?}", around.trim()))
    })
}

/// Spells each of [`NOT_FINITE`] as transformers 5 does. A key that is read refuses that by name, and
/// any other survives a save.
fn tag_non_finite(text: &str) -> String {
    let (mut tagged, mut copied) = (String::with_capacity(text.len()), 0);
    let (mut in_string, mut escaped) = (false, false);
    for (at, character) in text.char_indices() {
        if in_string {
            in_string = escaped || character != '"';
            escaped = !escaped && character == '\\';
        } else if character == '"' {
            in_string = true;
        } else if at >= copied
            && let Some(word) = NOT_FINITE.iter().find(|word| text[at..].starts_with(*word))
        {
            tagged += &text[copied..at];
            tagged += &format!(r#"{{"__float__": "{word}"}}"#);
            copied = at + word.len();
        }
    }
    tagged + &text[copied..]
}
