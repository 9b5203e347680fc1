//! The lists by which a `quantization_config` picks modules.

use std::collections::HashSet;

use regex_lite::Regex;

/// Each tool reads its lists in its own way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Syntax {
    /// compressed-tensors: a whole name, a class, or a regular expression after `re:`.
    Regex,
    /// The others: a name with wildcards, which may be that of a parent or only an ending.
    Glob,
}

#[derive(Default)]
pub(super) struct Patterns {
    everything: bool,
    names: HashSet<String>,
    /// Whether a name may be only the start or the end of a module's.
    partial: bool,
    /// Each with the text that a match must start with, which rules most out at once.
    expressions: Vec<(String, Regex)>,
}

impl Patterns {
    pub fn everything() -> Self {
        Self { everything: true, ..Self::default() }
    }

    /// An error is the pattern that cannot be read.
    pub fn new<'a>(list: &[&'a str], syntax: Syntax) -> Result<Self, &'a str> {
        let mut patterns = Self { partial: syntax == Syntax::Glob, ..Self::default() };
        for &text in list {
            let (start, expression) = match (text.strip_prefix("re:"), text.split_once('*')) {
                (Some(expression), _) => ("", format!("^(?:{expression})")),
                (None, Some((start, _))) if syntax == Syntax::Glob => {
                    let parts: Vec<_> = text.split('*').map(regex_lite::escape).collect();
                    (start, format!(r"^{}(?:\.|$)", parts.join(".*")))
                }
                _ if syntax == Syntax::Glob && text.contains(['?', '[']) => return Err(text),
                _ => {
                    patterns.everything |= is_class_of_experts(text);
                    patterns.names.insert(text.to_owned());
                    continue;
                }
            };
            patterns.expressions.push((start.to_owned(), Regex::new(&expression).or(Err(text))?));
        }
        Ok(patterns)
    }

    pub fn matches(&self, name: &str) -> bool {
        let mut parts = name.match_indices('.').flat_map(|(at, _)| [&name[..at], &name[at + 1..]]);
        self.everything
            || self.names.contains(name)
            || (self.partial && !self.names.is_empty() && parts.any(|it| self.names.contains(it)))
            || self
                .expressions
                .iter()
                .any(|(start, it)| name.starts_with(start) && it.is_match(name))
    }
}

pub(super) fn is_class(text: &str) -> bool {
    text.starts_with(char::is_uppercase)
}

fn is_class_of_experts(text: &str) -> bool {
    text == "Linear" || (is_class(text) && text.ends_with("Experts"))
}
