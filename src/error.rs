//! The crate's one error type.

use std::fmt::{Debug, Display};
use std::path::PathBuf;

use crate::{DeviceId, Unusable};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Match on the variant: the texts are for people, and may change between
/// releases.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request is wrong on every device.
    #[error("{op}: `{operand}` must {rule}, but got {seen}")]
    #[non_exhaustive]
    Invalid {
        /// The op or function that was called.
        op: &'static str,
        /// The operand or descriptor field at fault.
        operand: String,
        /// What it has to satisfy.
        rule: String,
        /// The value that it had.
        seen: String,
    },
    /// The request is valid, but this device has no kernel for it.
    #[error("{op} is not supported on {device}: {reason}")]
    #[non_exhaustive]
    Unsupported {
        /// The op or function that was called.
        op: &'static str,
        /// The device that was asked.
        device: DeviceId,
        /// The limit that was met, and the alternative if there is one.
        reason: String,
    },
    /// The device that was asked for cannot be used.
    #[error("{device} is not available: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The device that was asked for.
        device: DeviceId,
        /// Why it cannot be used.
        reason: Unusable,
    },
    /// An allocation failed. The device still works.
    #[error("{device} is out of memory: cannot allocate {bytes} bytes")]
    #[non_exhaustive]
    OutOfMemory {
        /// The device that was asked.
        device: DeviceId,
        /// The size of the request.
        bytes: usize,
    },
    /// The vendor's runtime reported a failure.
    #[error("{call} failed with code {code}: {message}")]
    #[non_exhaustive]
    Driver {
        /// The runtime function that failed.
        call: &'static str,
        /// The runtime's own error code.
        code: i32,
        /// The runtime's description of the code.
        message: String,
    },
    /// The check of an [interruptible](crate::Stream::interruptible) stream stopped an op. Its outputs
    /// may be partly written, and nothing is still writing them. The stream and the plan still work.
    #[error("{op} was interrupted")]
    #[non_exhaustive]
    Interrupted {
        /// The op that was running. In a layer, it is one of the layer's parts.
        op: &'static str,
    },
    /// A checkpoint cannot be read or written.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    Checkpoint {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong with it, with the tensor or key and the values.
        problem: String,
    },
}

impl Error {
    /// `rule` completes the sentence "`operand` must ...".
    pub(crate) fn invalid(
        op: &'static str,
        operand: impl Display,
        rule: impl Display,
        seen: impl Debug,
    ) -> Self {
        Self::Invalid {
            op,
            operand: operand.to_string(),
            rule: rule.to_string(),
            seen: format!("{seen:?}"),
        }
    }

    pub(crate) fn unsupported(op: &'static str, device: DeviceId, reason: impl Display) -> Self {
        Self::Unsupported { op, device, reason: reason.to_string() }
    }
}

/// Returns [`Error::Invalid`] unless the condition holds. The rule is a format string.
macro_rules! require {
    ($holds:expr, $op:expr, $operand:expr, $rule:literal, $seen:expr $(,)?) => {
        if !$holds {
            return Err($crate::Error::invalid($op, $operand, format_args!($rule), $seen));
        }
    };
}
pub(crate) use require;
