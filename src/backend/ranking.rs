//! The candidates for running a problem, and the grounds for preferring one.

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
    /// It ranks after every estimate, in the order in which it was offered.
    Rule(&'static str),
}

impl Grounds {
    fn clocks(&self) -> f64 {
        match self {
            Self::Estimate(estimate) => estimate.clocks,
            Self::Rule(_) => f64::INFINITY,
        }
    }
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

/// One way to run a problem: its name, the grounds for its rank, and what it is built from.
pub(crate) type Candidate<T> = (String, Grounds, T);

/// The names of the candidates, the preferred one first, and the one that a plan took.
pub(crate) struct Ranking {
    kernels: Vec<(String, Grounds)>,
    chosen: usize,
    forced: bool,
}

impl Ranking {
    /// Takes the candidate that the options force, or else the fastest. There is at least one.
    pub fn pick<T>(
        candidates: impl IntoIterator<Item = Candidate<T>>,
        planning: &Planning<'_>,
    ) -> (Self, T) {
        let (mut candidates, wanted) = (Vec::from_iter(candidates), &planning.options.kernel);
        candidates.sort_by(|(_, a, _), (_, b, _)| a.clocks().total_cmp(&b.clocks()));
        let forced = candidates.iter().position(|(name, ..)| Some(name) == wanted.as_ref());
        let (kernels, mut values): (_, Vec<_>) =
            candidates.into_iter().map(|(name, grounds, value)| ((name, grounds), value)).unzip();
        let chosen = forced.unwrap_or(0);
        (Self { kernels, chosen, forced: forced.is_some() }, values.swap_remove(chosen))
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
