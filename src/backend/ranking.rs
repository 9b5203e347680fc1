//! The kernels that can run a problem, and the grounds for preferring one.

use std::fmt;

use super::Planning;

/// What a cost model expects of one kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub clocks: f64,
    pub tiles: usize,
    /// The turns in which the device works through the tiles.
    pub waves: usize,
    /// What takes the longest.
    pub limit: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Grounds {
    #[cfg_attr(not(any(feature = "cuda", feature = "rocm")), expect(dead_code))]
    Estimate(Estimate),
    Rule(&'static str),
}

impl fmt::Display for Grounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Estimate(Estimate { clocks, tiles, waves, limit }) => {
                write!(f, "{clocks:.0} clocks, tiles {tiles}, waves {waves}, limited by {limit}")
            }
            Self::Rule(rule) => f.write_str(rule),
        }
    }
}

/// A kernel's name, and the grounds for its place.
pub(crate) type Ranked = (String, Grounds);

/// The kernels that can run one problem, the preferred one first, and the one that a plan takes.
pub(crate) struct Ranking {
    kernels: Vec<Ranked>,
    chosen: usize,
    forced: bool,
}

impl Ranking {
    /// Takes the kernel that the options force, or else the first. There is at least one.
    pub fn new(kernels: impl IntoIterator<Item = Ranked>, planning: &Planning<'_>) -> Self {
        let (kernels, wanted): (Vec<_>, _) = (Vec::from_iter(kernels), &planning.options.kernel);
        let forced = kernels.iter().position(|(name, _)| Some(name) == wanted.as_ref());
        Self { kernels, chosen: forced.unwrap_or(0), forced: forced.is_some() }
    }

    pub fn chosen(&self) -> usize {
        self.chosen
    }

    pub fn name(&self) -> &str {
        &self.kernels[self.chosen].0
    }

    pub fn names(&self) -> Vec<String> {
        self.kernels.iter().map(|(name, _)| name.clone()).collect()
    }
}

impl fmt::Display for Ranking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = if self.forced { "was forced" } else { "ranks first" };
        write!(f, "{} {why}:", self.name())?;
        let width = self.kernels.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        self.kernels.iter().enumerate().try_for_each(|(index, (name, grounds))| {
            let mark = if index == self.chosen { '*' } else { ' ' };
            write!(f, "\n{mark} {name:width$}  {grounds}")
        })
    }
}
