//! Which scheme the config files give to each module.

use std::cell::Cell;
use std::path::Path;

use serde_json::Value;

use super::patterns::{Patterns, Syntax, is_class};
use super::scheme::Scheme;
use crate::checkpoint::config::Config;
use crate::checkpoint::json::read_object;
use crate::checkpoint::problem;
use crate::checkpoint::quantization::Declared;
use crate::checkpoint::storage::Scales;
use crate::{DType, Result};

const MODELOPT_FILE: &str = "hf_quant_config.json";

struct Rule {
    targets: Patterns,
    /// An index into [`Rules::exceptions`].
    exceptions: usize,
    scheme: Scheme,
    /// A target that speaks of experts, until a module has matched one.
    unmatched: Cell<Option<String>>,
}

/// The first rule that covers a module decides. With none, it is in floats.
#[derive(Default)]
pub(super) struct Rules {
    rules: Vec<Rule>,
    exceptions: Vec<Patterns>,
    /// Every pattern, without escapes. They show how this checkpoint names its modules.
    pub texts: Vec<String>,
}

/// What is wrong with a config, before the file's name is added.
type Reading = Result<(), String>;

impl Rules {
    pub fn read(folder: &Path, config: &Config) -> Result<Self> {
        let mut rules = Self::default();
        let settings = config.raw("quantization_config").unwrap_or(&Value::Null);
        let path = folder.join(MODELOPT_FILE);
        if path.symlink_metadata().is_ok() {
            let file = Value::from(read_object(&path)?);
            let own = file.get("quantization").unwrap_or(&file);
            let (here, there) = (own.get("quant_algo"), &settings["quant_algo"]);
            let here = here.ok_or_else(|| problem(&path, "`quant_algo` is missing"))?;
            if !there.is_null() && here != there {
                let text = format!("`quant_algo` is {here}, but in config.json it is {there}");
                return Err(problem(&path, text));
            }
            rules.modelopt(own).map_err(|text| problem(&path, text))?;
        }
        if let Some(key) =
            ["compression_config", "quantization"].into_iter().find(|key| config.raw(key).is_some())
        {
            return Err(config.problem(format!("`{key}` names a format that is not supported")));
        }
        let declared = Declared::read(config)?.block;
        let expert_dtype = match config.text("expert_dtype")? {
            None => config.text("quantization_config.expert_dtype")?,
            given => given,
        };
        if !settings.is_null() {
            rules.any_method(settings, declared, expert_dtype).map_err(|it| config.problem(it))?;
        }
        Ok(rules)
    }

    fn any_method(
        &mut self,
        settings: &Value,
        declared: Option<[usize; 2]>,
        expert_dtype: Option<&str>,
    ) -> Reading {
        // ModelOpt may have converted some layers of a checkpoint that has another method.
        self.modelopt(settings)?;
        match settings["quant_method"].as_str() {
            Some("modelopt") | None if settings.get("quant_algo").is_some() => Ok(()),
            Some("modelopt" | "compressed-tensors") => self.compressed_tensors(settings),
            Some("quark") => self.quark(settings),
            Some("awq" | "gptq") => self.awq_or_gptq(settings),
            Some(method) => {
                let keys = ["modules_to_not_convert", "ignored_layers"];
                self.except(settings, &keys, Syntax::Glob)?;
                match (method, expert_dtype) {
                    ("fp8", Some("fp4")) => {
                        self.add(&["*.experts"], Syntax::Glob, Scheme::MXFP4)?
                    }
                    (_, None | Some("fp8")) => (),
                    (_, Some(other)) => return Err(format!("`expert_dtype` {other:?} is unknown")),
                }
                // Before DeepSeek-V4, powers of two were stored as floats.
                let exponents = expert_dtype.is_some() && settings["scale_fmt"] == "ue8m0";
                let dtype = if exponents { DType::E8M0 } else { DType::F32 };
                self.add_default(match (method, declared) {
                    ("mxfp4", _) => Scheme::MXFP4,
                    ("mxfp8", _) => Scheme::MXFP8,
                    _ if settings["fmt"].as_str().is_some_and(|fmt| !fmt.contains("e4m3")) => {
                        Scheme::Unsupported(format!("FP8 of the kind {}", settings["fmt"]))
                    }
                    (_, Some(block)) => Scheme::Scaled(DType::E4M3, Scales::new(block, dtype)),
                    (_, None) => Scheme::FP8_BY_TENSOR,
                });
                Ok(())
            }
            None => Err("`quantization_config.quant_method` is missing".into()),
        }
    }

    fn modelopt(&mut self, settings: &Value) -> Reading {
        if settings["quant_algo"].is_null() {
            return Ok(());
        }
        self.except(settings, &["exclude_modules", "ignore"], Syntax::Glob)?;
        if settings["quant_algo"] != "MIXED_PRECISION" {
            self.add_default(Scheme::of_modelopt(settings));
            return Ok(());
        }
        let layers = settings["quantized_layers"].as_object();
        let mut groups: Vec<(Scheme, Vec<&str>)> = Vec::new();
        for (name, layer) in layers.ok_or("`quantized_layers` is missing")? {
            let scheme = Scheme::of_modelopt(layer);
            match groups.iter_mut().find(|group| group.0 == scheme) {
                Some(group) => group.1.push(name),
                None => groups.push((scheme, vec![name])),
            }
        }
        groups.into_iter().try_for_each(|(scheme, names)| self.add(&names, Syntax::Glob, scheme))
    }

    fn compressed_tensors(&mut self, settings: &Value) -> Reading {
        let is_unset =
            |value: &Value| value.is_null() || value.as_object().is_some_and(|it| it.is_empty());
        let allowed = |value: &Value, usual: &str| value.is_null() || value == usual;
        let (status, format) = (&settings["quantization_status"], &settings["format"]);
        if !allowed(status, "compressed") || format == "dense" {
            return Err(format!(
                "`quantization_status` is {status} and `format` is {format}: the weights were not \
                 compressed"
            ));
        }
        if !allowed(&settings["sparsity_config"]["format"], "dense") {
            return Err("`sparsity_config` packs sparse weights, which is not supported".into());
        }
        if !is_unset(&settings["transform_config"]) {
            return Err("`transform_config` rotates weights, which is not supported".into());
        }
        self.except(settings, &["ignore"], Syntax::Regex)?;
        let Some(groups) = settings["config_groups"].as_object() else {
            self.add_default(match format.as_str() {
                Some("mxfp4-pack-quantized") => Scheme::MXFP4,
                Some("nvfp4-pack-quantized") => Scheme::NVFP4,
                _ => return Err("`quantization_config.config_groups` is missing".into()),
            });
            return Ok(());
        };
        // A name wins over a regular expression, and that over a class.
        let rank = |text: &str| if is_class(text) { 2 } else { u8::from(text.starts_with("re:")) };
        for wanted in 0..3 {
            for group in groups.values() {
                group.get("targets").ok_or_else(|| format!("{group} has no `targets`"))?;
                let mut targets = texts(group, "targets")?;
                targets.retain(|text| rank(text) == wanted);
                let scheme = Scheme::of_compressed_tensors(&group["weights"]);
                self.add(&targets, Syntax::Regex, scheme)?;
            }
        }
        Ok(())
    }

    fn awq_or_gptq(&mut self, settings: &Value) -> Reading {
        if !settings["modules_in_block_to_quantize"].is_null() {
            return Err("`modules_in_block_to_quantize` leaves the format in doubt".into());
        }
        // AWQ passes over any module whose name holds one of these.
        let parts = texts(settings, "modules_to_not_convert")?.into_iter();
        let mut skipped: Vec<_> =
            parts.map(|it| format!("re:.*{}", regex_lite::escape(it))).collect();
        for (rule, _) in settings["dynamic"].as_object().into_iter().flatten() {
            let doubt = || format!("the `dynamic` rule {rule:?} leaves the format in doubt");
            skipped.push(format!("re:{}", rule.strip_prefix("-:").ok_or_else(doubt)?));
        }
        let skipped: Vec<_> = skipped.iter().map(String::as_str).collect();
        let patterns = self.patterns(&skipped, Syntax::Regex)?;
        self.exceptions.push(patterns);
        self.add_default(Scheme::of_awq_or_gptq(settings));
        Ok(())
    }

    fn quark(&mut self, settings: &Value) -> Reading {
        let format = &settings["export"]["weight_format"];
        if !format.is_null() && format != "real_quantized" {
            return Err(format!("`weight_format` is {format}: the weights were not compressed"));
        }
        self.except(settings, &["exclude"], Syntax::Glob)?;
        for key in ["layer_quant_config", "layer_type_quant_config"] {
            for (target, layer) in settings[key].as_object().into_iter().flatten() {
                self.add(&[target], Syntax::Glob, Scheme::of_quark(&layer["weight"]))?;
            }
        }
        self.add_default(Scheme::of_quark(&settings["global_quant_config"]["weight"]));
        Ok(())
    }

    /// Sets the exceptions to the rules that follow.
    fn except(&mut self, settings: &Value, keys: &[&str], syntax: Syntax) -> Reading {
        let lists: Result<Vec<_>, _> = keys.iter().map(|key| texts(settings, key)).collect();
        let patterns = self.patterns(&lists?.concat(), syntax)?;
        self.exceptions.push(patterns);
        Ok(())
    }

    fn patterns(&mut self, list: &[&str], syntax: Syntax) -> Result<Patterns, String> {
        self.texts.extend(list.iter().map(|text| text.replace('\\', "")));
        Patterns::new(list, syntax).map_err(|text| format!("the pattern {text:?} cannot be read"))
    }

    fn add(&mut self, list: &[&str], syntax: Syntax, scheme: Scheme) -> Reading {
        let targets = self.patterns(list, syntax)?;
        let of_experts = list.iter().find(|text| text.to_lowercase().contains("experts"));
        self.push(targets, scheme, of_experts.map(|text| text.to_string()));
        Ok(())
    }

    fn add_default(&mut self, scheme: Scheme) {
        self.push(Patterns::everything(), scheme, None);
    }

    fn push(&mut self, targets: Patterns, scheme: Scheme, unmatched: Option<String>) {
        let exceptions = self.exceptions.len() - 1;
        self.rules.push(Rule { targets, exceptions, scheme, unmatched: unmatched.into() });
    }

    /// `name` is a projection's, and `parents` are those of the stacks that may hold it.
    pub fn scheme(&self, name: &str, parents: &[String]) -> &Scheme {
        let matches =
            |it: &Patterns| it.matches(name) || parents.iter().any(|name| it.matches(name));
        // A rule has found its target even if an earlier one decides, as when two files agree.
        for rule in &self.rules {
            rule.unmatched.set(rule.unmatched.take().filter(|_| !matches(&rule.targets)));
        }
        let applies =
            |it: &&Rule| matches(&it.targets) && !matches(&self.exceptions[it.exceptions]);
        let rule = self.rules.iter().find(applies);
        rule.map_or(&Scheme::Floats, |rule| &rule.scheme)
    }

    /// A target that speaks of experts, of a rule that [`Rules::scheme`] has found no use for.
    pub fn unmatched(&self) -> Option<String> {
        self.rules.iter().find_map(|rule| rule.unmatched.take())
    }

    /// The name of a format that is not supported, whichever modules have it.
    pub fn unsupported(&self) -> Option<&str> {
        self.rules.iter().find_map(|rule| match &rule.scheme {
            Scheme::Unsupported(name) => Some(name.as_str()),
            Scheme::Floats | Scheme::Scaled(..) => None,
        })
    }
}

fn texts<'a>(settings: &'a Value, key: &str) -> Result<Vec<&'a str>, String> {
    let list = match &settings[key] {
        Value::Null => Some(Vec::new()),
        value => value.as_array().and_then(|list| list.iter().map(Value::as_str).collect()),
    };
    list.ok_or_else(|| format!("`{key}` must be a list of strings, but is {}", settings[key]))
}
