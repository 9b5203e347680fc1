//! Timing the steps of a run, and counting their work.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;

use super::parts::Buffer;
use crate::ops::Stage;
use crate::stream::Event;
use crate::tensor::Operand;
use crate::{DType, Result, Stream, View};

/// The rows and the experts that one routing used.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub rows: usize,
    pub experts: usize,
}

/// A step's work, as a function of its [`Load`].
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

struct Mark {
    name: &'static str,
    /// Set for the shared expert, whose load does not depend on the routing.
    shared: Option<Load>,
    cost: Cost,
    at: Event,
}

/// It records nothing until it is started.
pub(crate) struct Timeline<'a> {
    stream: &'a Stream,
    marks: RefCell<Vec<Mark>>,
}

impl<'a> Timeline<'a> {
    pub(super) fn new(stream: &'a Stream) -> Self {
        Self { stream, marks: RefCell::default() }
    }

    pub(super) fn start(&self) -> Result<()> {
        let at = Event::record(self.stream)?;
        self.marks.replace(vec![Mark { name: "", shared: None, cost: Cost::default(), at }]);
        Ok(())
    }

    /// Ends a step.
    pub fn end(&self, name: &'static str, shared: Option<Load>, cost: Cost) -> Result<()> {
        let mut marks = self.marks.borrow_mut();
        if !marks.is_empty() {
            marks.push(Mark { name, shared, cost, at: Event::record(self.stream)? });
        }
        Ok(())
    }

    /// The run routed by `ids`, and dropped the slots of experts that are not `held`.
    pub(super) fn finish(self, ids: Operand, held: Range<usize>) -> Result<Vec<Stage>> {
        let view = View { operand: ids, device: self.stream.device(), allocation: None };
        let mut ids: Vec<i64> = match ids.dtype {
            DType::I64 => self.stream.download(view)?,
            _ => self.stream.download::<i32>(view)?.into_iter().map(i64::from).collect(),
        };
        ids.retain(|&id| usize::try_from(id).is_ok_and(|id| held.contains(&id)));
        let routed = Load { rows: ids.len(), experts: ids.iter().collect::<HashSet<_>>().len() };
        let measure = |(before, Mark { name, shared, cost, at }): (&Mark, &Mark)| {
            let Load { rows, experts } = shared.unwrap_or(routed);
            Ok(Stage {
                name: format!("{}{name}", shared.map_or("", |_| "shared ")),
                time: at.since(&before.at)?,
                flops: (cost.flops + rows * cost.row_flops) as u64,
                bytes: (cost.bytes + rows * cost.row_bytes + experts * cost.expert_bytes) as u64,
            })
        };
        let marks = self.marks.take();
        marks.iter().zip(marks.iter().skip(1)).map(measure).collect()
    }
}
