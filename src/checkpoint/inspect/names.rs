//! The names of a block's modules, with no tensor to show them. A pattern can only tell spellings
//! apart by mentioning one, so the patterns of a config show which it means.

use crate::checkpoint::layout::{
    BLOCKS, NUMBERED_PROJECTIONS, PROJECTIONS, ROOTS, SHARED, SHARED_SIBLING,
};

pub(super) struct Names {
    root: &'static str,
    /// With its dot, unless the block is bare.
    block: String,
    /// Within the decoder layer.
    shared: String,
    routed: [&'static str; 3],
    /// For gate, up and down, the modules that may hold that projection of every expert.
    stacks: [Vec<&'static str>; 3],
}

impl Names {
    pub fn new(patterns: &[String], bare: bool) -> Self {
        let mentioned = |part: &str| patterns.iter().any(|text| text.contains(part));
        let starts = |root: &&str| {
            let start = format!("{root}layers.");
            patterns.iter().any(|text| text.trim_start_matches("re:").starts_with(&start))
        };
        // Dense layers have an `mlp` in most families, so any other name says more.
        let block = BLOCKS.into_iter().rfind(|name| match *name {
            "moe" => mentioned(".moe"),
            "mixer" => mentioned(".mixer."),
            name => ["experts", "gate", "router", "shared"]
                .iter()
                .any(|it| mentioned(&format!("{name}.{it}"))),
        });
        let block = block.unwrap_or(BLOCKS[0]);
        let shared = match SHARED.into_iter().find(|name| mentioned(name)) {
            None if mentioned(SHARED_SIBLING) => SHARED_SIBLING.to_owned(),
            name => format!("{block}.{}", name.unwrap_or(SHARED[0])),
        };
        let numbered = NUMBERED_PROJECTIONS.into_iter().any(mentioned) || mentioned("w[");
        let stacks = [
            ["experts.gate_up_proj", "input_linear", "gate_proj"],
            ["experts.gate_up_proj", "input_linear", "up_proj"],
            ["experts.down_proj", "output_linear", "down_proj"],
        ];
        let present = [mentioned("gate_up_proj"), mentioned("put_linear"), block == "moe"];
        let keep = |names: [_; 3]| names.into_iter().zip(present).filter(|it| it.1).map(|it| it.0);
        Self {
            root: ROOTS.into_iter().find(starts).unwrap_or(ROOTS[0]),
            block: if bare { String::new() } else { format!("{block}.") },
            shared,
            routed: if numbered { NUMBERED_PROJECTIONS } else { PROJECTIONS },
            stacks: stacks.map(|names| keep(names).collect()),
        }
    }

    /// `which` counts gate, up and down.
    pub fn routed(&self, layer: usize, expert: usize, which: usize) -> String {
        let Self { root, block, routed, .. } = self;
        format!("{root}layers.{layer}.{block}experts.{expert}.{}", routed[which])
    }

    /// The other modules that stand for projection `which` of every routed expert.
    pub fn parents(&self, layer: usize, which: usize) -> Vec<String> {
        let Self { root, block, .. } = self;
        let names = self.stacks[which].iter().chain(&["experts"]);
        names.map(|name| format!("{root}layers.{layer}.{block}{name}")).collect()
    }

    pub fn shared(&self, layer: usize, which: usize) -> String {
        // Only DeepSeek-V4 numbers the projections of its shared expert.
        let names = if self.block == "ffn." { self.routed } else { PROJECTIONS };
        format!("{}layers.{layer}.{}.{}", self.root, self.shared, names[which])
    }
}
