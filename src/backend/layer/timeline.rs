//! Timing the stages of a run, and counting their work.

use super::buffers::Buffer;
use crate::ops::Stage;
use crate::stream::Event;
use crate::{Result, Stream};

/// The sorted rows and the experts that one routing used.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub rows: usize,
    pub experts: usize,
}

impl Load {
    /// `row_experts` has -1 for the rows that are not in use.
    pub fn of(row_experts: &[i32]) -> Self {
        let mut used: Vec<_> = row_experts.iter().filter(|&&expert| expert >= 0).collect();
        used.sort_unstable();
        Self { rows: used.len(), experts: used.chunk_by(|a, b| a == b).count() }
    }
}

/// A stage's work, as a function of its [`Load`].
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub flops: usize,
    pub bytes: usize,
    pub row_flops: usize,
    pub row_bytes: usize,
    pub expert_bytes: usize,
}

impl Cost {
    pub fn moving_rows(buffer: &Buffer) -> Self {
        Self { row_bytes: buffer.row_bytes(), ..Self::default() }
    }

    pub fn plus_bytes(self, bytes: usize) -> Self {
        Self { bytes: self.bytes + bytes, ..self }
    }

    pub fn plus_row_bytes(self, bytes: usize) -> Self {
        Self { row_bytes: self.row_bytes + bytes, ..self }
    }
}

pub(crate) struct Ended {
    name: &'static str,
    /// Set for the shared expert, whose load does not depend on the routing.
    shared: Option<Load>,
    cost: Cost,
    at: Event,
}

pub(crate) enum Timeline<'a> {
    Off,
    On { stream: &'a Stream, start: Event, stages: Vec<Ended> },
}

impl<'a> Timeline<'a> {
    pub fn start(stream: &'a Stream) -> Result<Self> {
        Ok(Self::On { stream, start: Event::record(stream)?, stages: Vec::new() })
    }

    pub fn end_stage(
        &mut self,
        name: &'static str,
        shared: Option<Load>,
        cost: Cost,
    ) -> Result<()> {
        if let Self::On { stream, stages, .. } = self {
            stages.push(Ended { name, shared, cost, at: Event::record(stream)? });
        }
        Ok(())
    }

    pub fn finish(self, routed: Load) -> Result<Vec<Stage>> {
        let Self::On { start, stages, .. } = self else { return Ok(Vec::new()) };
        let starts = [&start].into_iter().chain(stages.iter().map(|stage| &stage.at));
        let measure = |(Ended { name, shared, cost, at }, start): (&Ended, &Event)| {
            let Load { rows, experts } = shared.unwrap_or(routed);
            Ok(Stage {
                name: format!("{}{name}", shared.map_or("", |_| "shared ")),
                time: at.since(start)?,
                flops: (cost.flops + rows * cost.row_flops) as u64,
                bytes: (cost.bytes + rows * cost.row_bytes + experts * cost.expert_bytes) as u64,
            })
        };
        stages.iter().zip(starts).map(measure).collect()
    }
}
