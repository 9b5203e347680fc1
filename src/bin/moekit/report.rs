//! Printing, shared by the subcommands.

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::{Table, presets};

/// Like `println!`, but it never panics, and the work goes on when a reader such as `head` leaves.
pub fn print(text: impl Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// An empty table that prints as Markdown.
pub fn table(header: &[&str]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header);
    table
}

/// A positive number with at least this many significant digits, which suits CPUs and GPUs alike.
pub fn significant(number: f64, digits: u8) -> String {
    format!("{number:.*}", (f64::from(digits) - 1.0 - number.log10().floor()).max(0.0) as usize)
}
