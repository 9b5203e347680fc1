//! `config.json`, whose keys have several spellings and may be nested.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::json::read_object;
use super::problem;
use crate::{Error, Result};

pub(super) const CONFIG_FILE: &str = "config.json";
/// Far above any model's, and small enough that a product of three sizes cannot overflow.
const MAX_COUNT: usize = 1 << 20;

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
    fn given(&self, key: &str) -> impl Iterator<Item = &Value> {
        let scopes = [self.root.get("text_config").and_then(Value::as_object), Some(&self.root)];
        scopes.into_iter().flatten().filter_map(move |scope| {
            let mut path = key.split('.');
            let outer = scope.get(path.next()?)?;
            path.try_fold(outer, |value, key| value.get(key))
        })
    }

    fn raw(&self, key: &str) -> Option<&Value> {
        self.given(key).find(|value| !value.is_null())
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

    /// Here a null is false, as it is in transformers.
    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        let flag = self.get(&[key], "true or false", Value::as_bool)?;
        Ok(flag.or(self.given(key).next().map(|_| false)))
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
