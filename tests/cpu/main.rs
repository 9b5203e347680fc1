//! What only the CPU backend has: its threads, forks and interruptions.

#[cfg(unix)]
mod fork;
mod interruption;
mod layer;
mod threads;
