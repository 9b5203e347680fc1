//! Printing, shared by the subcommands.

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::{Table, presets};

/// Like `println!`, but a closed or full stdout is an error and not a panic.
pub fn print(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// An empty table that prints as Markdown.
pub fn table(header: &[&str]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header);
    table
}
