//! A signal that ends the program first removes the files that it has not finished.

use std::{io, mem, ptr, thread};

use moekit::checkpoint::partial;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

pub fn watch() -> io::Result<()> {
    let heeded = [SIGINT, SIGTERM, SIGHUP].into_iter().filter(|&signal| !is_ignored(signal));
    let mut signals = Signals::new(heeded)?;
    let end_on_signal = move || {
        for signal in &mut signals {
            partial::remove_all();
            // Dying of the signal tells a shell to stop its script too.
            let _ = emulate_default_handler(signal);
        }
    };
    thread::Builder::new().spawn(end_on_signal).map(drop)
}

/// As it is under `nohup`, or in a script's background job.
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
