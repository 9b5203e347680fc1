//! `config.json`, whose keys have several spellings and may be nested.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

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
    pub root: Arc<Map<String, Value>>,
    layer: Option<usize>,
}

impl Config {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        Ok(Self { root: read_object(&path)?.into(), path, layer: None })
    }

    /// The same keys, where a number may also be a list with one for each layer.
    pub fn at(&self, layer: usize) -> Self {
        Self { layer: Some(layer), ..self.clone() }
    }

    pub fn problem(&self, text: impl Display) -> Error {
        problem(&self.path, text)
    }

    pub fn unsupported(&self, key: &str, value: impl Display, feature: impl Display) -> Error {
        self.problem(format!("`{key}` is {value}, and moekit does not support {feature}"))
    }

    pub fn missing(&self, keys: &[&str]) -> Error {
        self.problem(format!("`{}` is missing", keys.join("` or `")))
    }

    /// A multimodal model keeps its language model's keys under `text_config`. A dotted key looks
    /// into an object.
    fn given(&self, key: &str) -> impl Iterator<Item = &Value> {
        let scopes = [self.root.get("text_config").and_then(Value::as_object), Some(&*self.root)];
        scopes.into_iter().flatten().filter_map(move |scope| {
            let mut path = key.split('.');
            let outer = scope.get(path.next()?)?;
            path.try_fold(outer, |value, key| value.get(key))
        })
    }

    pub fn raw(&self, key: &str) -> Option<&Value> {
        self.given(key).find(|value| !value.is_null())
    }

    /// See [`Config::at`].
    pub fn scalar(&self, key: &str) -> Result<Option<&Value>> {
        match (self.raw(key), self.layer) {
            (Some(Value::Array(list)), Some(layer)) => match list.get(layer) {
                Some(value) => Ok(Some(value).filter(|value| !value.is_null())),
                None => Err(self.problem(format!("`{key}` has no entry for layer {layer}"))),
            },
            (value, _) => Ok(value),
        }
    }

    fn list<'a, T>(
        &'a self,
        key: &str,
        kind: &str,
        convert: impl Fn(&'a Value) -> Option<Vec<T>>,
    ) -> Result<Option<Vec<T>>> {
        self.raw(key).map(|raw| convert(raw).ok_or_else(|| self.wrong(key, kind, raw))).transpose()
    }

    fn wrong(&self, key: &str, kind: &str, raw: &Value) -> Error {
        self.problem(format!("`{key}` must be {kind}, but is {raw}"))
    }

    fn get<'a, T: PartialEq>(
        &'a self,
        keys: &[&str],
        kind: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut found: Option<(&str, &Value, T)> = None;
        for &key in keys {
            let Some(raw) = self.scalar(key)? else { continue };
            let value = convert(raw).ok_or_else(|| self.wrong(key, kind, raw))?;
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

    /// The list may also be a string, with commas between the numbers.
    pub fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.list(key, "a list of whole numbers", |value| match value {
            Value::String(text) => {
                text.split_terminator(',').map(|item| item.trim().parse().ok()).collect()
            }
            _ => value.as_array()?.iter().map(as_count).collect(),
        })
    }

    pub fn positive(&self, keys: &[&str]) -> Result<Option<f32>> {
        let convert = |value: &Value| Some(value.as_f64()? as f32);
        self.get(keys, "a positive number", |value| {
            convert(value).filter(|number| number.is_finite() && *number > 0.0)
        })
    }

    /// Here a null is false, as it is in transformers.
    pub fn flag(&self, keys: &[&str]) -> Result<Option<bool>> {
        let flag = self.get(keys, "true or false", Value::as_bool)?;
        Ok(flag.or(keys.iter().find_map(|key| self.given(key).next()).map(|_| false)))
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(&[key], "a string", Value::as_str)
    }

    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.list(key, "a list of strings", |value| {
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
