//! `config.json`, whose keys have several spellings and may be nested.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::file::open_regular;
use super::{InFile, problem};
use crate::{Error, Result};

pub(super) const CONFIG_FILE: &str = "config.json";
/// The index of a trillion-parameter model has about 20 MB.
const MAX_JSON_BYTES: u64 = 100_000_000;
/// Far above any model's, and small enough that a product of three sizes cannot overflow.
const MAX_COUNT: usize = 1 << 20;

pub(super) fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let (mut file, size) = open_regular(path)?;
    if size > MAX_JSON_BYTES {
        return Err(problem(path, format!("it has {size} bytes; the limit is {MAX_JSON_BYTES}")));
    }
    let mut text = String::new();
    file.read_to_string(&mut text).in_file(path)?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| problem(path, format!("this is not a JSON object: {error}")))
}

/// Getters take the spellings of one key. A key that is absent or null gives `None`.
#[derive(Clone, Debug)]
pub(super) struct Config {
    path: PathBuf,
    pub root: Map<String, Value>,
}

impl Config {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        Ok(Self { root: read_object(&path)?, path })
    }

    pub fn problem(&self, text: impl std::fmt::Display) -> Error {
        problem(&self.path, text)
    }

    pub fn missing(&self, keys: &[&str]) -> Error {
        self.problem(format!("`{}` is missing", keys.join("` or `")))
    }

    /// A multimodal model keeps its language model's keys under `text_config`. A dotted key looks
    /// into an object.
    fn raw(&self, key: &str) -> Option<&Value> {
        let scopes = [self.root.get("text_config").and_then(Value::as_object), Some(&self.root)];
        scopes.into_iter().flatten().find_map(|scope| {
            let mut path = key.split('.');
            let outer = scope.get(path.next()?)?;
            path.try_fold(outer, |value, key| value.get(key)).filter(|value| !value.is_null())
        })
    }

    fn get<'a, T: PartialEq>(
        &'a self,
        keys: &[&str],
        kind: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut found: Option<(&str, &Value, T)> = None;
        for (key, raw) in keys.iter().filter_map(|&key| Some((key, self.raw(key)?))) {
            let value = convert(raw)
                .ok_or_else(|| self.problem(format!("`{key}` must be {kind}, but is {raw}")))?;
            if let Some((other, seen, _)) = found.filter(|(.., first)| *first != value) {
                return Err(self.problem(format!("`{other}` is {seen}, but `{key}` is {raw}")));
            }
            found = Some((key, raw, value));
        }
        Ok(found.map(|(.., value)| value))
    }

    /// A count that must be present, and above zero.
    pub fn size(&self, keys: &[&str]) -> Result<usize> {
        let kind = format!("a whole number from 1 to {MAX_COUNT}");
        self.get(keys, &kind, |value| as_count(value).filter(|&size| size > 0))?
            .ok_or_else(|| self.missing(keys))
    }

    pub fn count(&self, keys: &[&str]) -> Result<Option<usize>> {
        self.get(keys, &format!("a whole number up to {MAX_COUNT}"), as_count)
    }

    pub fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        let convert = |value: &Value| value.as_array()?.iter().map(as_count).collect();
        self.get(&[key], "a list of whole numbers", convert)
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        let convert = |value: &Value| Some(value.as_f64()? as f32);
        self.get(&[key], "a positive number", |value| {
            convert(value).filter(|number| number.is_finite() && *number > 0.0)
        })
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(&[key], "true or false", Value::as_bool)
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(&[key], "a string", Value::as_str)
    }

    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.get(&[key], "a list of strings", |value| {
            value.as_array()?.iter().map(Value::as_str).collect()
        })
    }

    /// Refuses any other value, since the layer would compute something else.
    pub fn expect_one_of(&self, key: &str, known: &[&str]) -> Result<()> {
        let kind = format!("one of {known:?}");
        self.get(&[key], &kind, |value| value.as_str().filter(|text| known.contains(text)))?;
        Ok(())
    }
}

/// Some JSON writers turn 8 into 8.0.
fn as_count(value: &Value) -> Option<usize> {
    let whole = |number: &f64| number.fract() == 0.0 && (0.0..=MAX_COUNT as f64).contains(number);
    value.as_f64().filter(whole).map(|number| number as usize)
}
