//! When an allocation fails, Rust aborts. This allocator ends the program with an error instead,
//! which says what did not fit.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{self, Write};
use std::process;
use std::sync::Mutex;

use moekit::checkpoint::partial;

/// A request this large fails as usual. Only fallible calls make one, and `check` does on purpose.
const ABSURD_BYTES: usize = 1 << 47;

static PURPOSE: Mutex<String> = Mutex::new(String::new());

/// Names what memory is needed for from now on.
pub fn needed_for(purpose: impl ToString) {
    let purpose = purpose.to_string();
    // Nothing is allocated under the lock, which a failure takes.
    if let Ok(mut current) = PURPOSE.lock() {
        *current = purpose;
    }
}

struct Reporting;

#[global_allocator]
static ALLOCATOR: Reporting = Reporting;

// SAFETY: `System` does all of the work, and `checked` does not unwind.
unsafe impl GlobalAlloc for Reporting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn checked(memory: *mut u8, bytes: usize) -> *mut u8 {
    if memory.is_null() && bytes < ABSURD_BYTES {
        give_up(bytes);
    }
    memory
}

#[cold]
fn give_up(bytes: usize) -> ! {
    thread_local!(static GIVING_UP: Cell<bool> = const { Cell::new(false) });
    // Removing the files takes a little memory too, and so may lead here again.
    if GIVING_UP.replace(true) {
        process::exit(1);
    }
    // Other threads that fail meanwhile wait here for the end.
    let purpose = PURPOSE.lock();
    let purpose =
        purpose.as_deref().ok().filter(|it| !it.is_empty()).map_or("the program", |it| it);
    let _ = writeln!(
        io::stderr(),
        "error: the host is out of memory: cannot allocate {bytes} bytes for {purpose}"
    );
    partial::remove_all();
    process::exit(1)
}
