//! Recording work once and replaying it.

use std::fmt;
use std::sync::Arc;

use crate::backend::RawGraph;
use crate::error::require;
use crate::stream::Handle;
use crate::tensor::Allocation;
use crate::{Result, Stream};

/// Work recorded by [`Stream::capture`]. It keeps every tensor that it uses alive, and each replay
/// sees their contents at that time, so routing may change between replays.
pub struct Graph {
    raw: RawGraph,
    stream: Arc<Handle>,
    _memory: Vec<Arc<Allocation>>,
}

impl Stream {
    /// Records the runs, copies and fills that `queue` puts on this stream, without running them.
    /// Calls that allocate or wait fail inside it. The CPU backend has no graphs.
    pub fn capture(&self, queue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.refuse_capture("capture")?;
        let capture = Capture::begin(self)?;
        queue()?;
        capture.end()
    }
}

impl Graph {
    /// Queues the recorded work on the stream that captured it.
    pub fn replay(&self, stream: &Stream) -> Result<()> {
        const OP: &str = "replay";
        let same = Arc::ptr_eq(&stream.handle, &self.stream);
        require!(same, OP, "stream", "be the one that captured the graph", stream);
        stream.refuse_capture(OP)?;
        // SAFETY: `_memory` holds all that the graph uses, which belongs to this stream or is frozen.
        unsafe { stream.device().backend().launch_graph(stream.raw(), self.raw) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: `end_capture` made it, and nothing else holds it.
        unsafe { self.stream.device.backend().destroy_graph(self.raw) }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph(on {})", self.stream.device.id())
    }
}

/// Leaves the stream usable if the caller's closure fails or panics.
struct Capture<'a>(&'a Stream);

impl<'a> Capture<'a> {
    fn begin(stream: &'a Stream) -> Result<Self> {
        stream.device().releases().pause();
        let capture = Self(stream);
        stream.device().backend().begin_capture(stream.raw())?;
        stream.captured.replace(Some(Vec::new()));
        Ok(capture)
    }

    fn end(&self) -> Result<Graph> {
        let memory = self.0.captured.take().unwrap_or_default();
        let raw = self.0.device().backend().end_capture(self.0.raw())?;
        Ok(Graph { raw, stream: Arc::clone(&self.0.handle), _memory: memory })
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if self.0.captured.borrow().is_some() {
            drop(self.end());
        }
        let device = self.0.device();
        device.releases().resume(device);
    }
}
