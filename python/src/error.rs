//! The library's errors as Python's built-in exceptions.

use std::fmt::{Debug, Display};

use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyNotImplementedError, PyRuntimeError, PyValueError};

use crate::arguments::source_of;

pub type Result<T = ()> = std::result::Result<T, Error>;

/// A `PyErr` that `?` can also make from a [`moekit::Error`].
pub struct Error(PyErr);

impl Error {
    /// Reads like [`moekit::Error::Invalid`].
    pub fn invalid(op: &str, operand: &str, rule: impl Display, seen: impl Debug) -> Self {
        Self(PyValueError::new_err(format!("{op}: `{operand}` must {rule}, but got {seen:?}")))
    }

    /// For a case of one of the library's enums that this crate has no arm for.
    pub fn not_bound(op: &str, value: impl Debug) -> Self {
        let message = format!("{op}: the Python package cannot hold {value:?}");
        Self(PyNotImplementedError::new_err(message))
    }
}

impl From<moekit::Error> for Error {
    fn from(error: moekit::Error) -> Self {
        let mut message = error.to_string();
        if let moekit::Error::Invalid { op, operand, .. } = &error
            && let Some(source) = source_of(op, operand)
        {
            message = format!("{message} (`{operand}` is {source})");
        }
        Self(match error {
            moekit::Error::Invalid { .. } | moekit::Error::Checkpoint { .. } => {
                PyValueError::new_err(message)
            }
            moekit::Error::Unsupported { .. } => PyNotImplementedError::new_err(message),
            moekit::Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}
