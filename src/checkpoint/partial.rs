//! Hidden folders for files that are not yet whole. The command line shares this module, so that
//! it can remove them all when it has to stop. It is not part of the stable API.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, io, thread};

/// Every folder that exists. It is locked while one is made, published or removed.
static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn folders() -> MutexGuard<'static, Vec<PathBuf>> {
    FOLDERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A folder that is removed when this is dropped.
pub struct Partial(PathBuf);

impl Partial {
    pub fn new_in(place: &Path) -> io::Result<Self> {
        let mut folders = folders();
        let path = tempfile::Builder::new().prefix(".partial-").tempdir_in(place)?.keep();
        folders.push(path.clone());
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Lets `move_out` rename the folder or its files, with no [`remove_all`] in between.
    pub fn publish(self, move_out: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let _folders = folders();
        move_out(&self.0)
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let mut folders = folders();
        let _ = fs::remove_dir_all(&self.0);
        folders.retain(|path| *path != self.0);
    }
}

/// For a process that is about to end: from now on, whoever uses a [`Partial`] waits for ever.
pub fn remove_all() {
    // The caller itself may hold the lock, if it ran out of memory there, so the wait is bounded.
    for _ in 0..200 {
        // A removal fails if a file appears during it.
        if let Ok(folders) = FOLDERS.try_lock()
            && folders.iter().all(|path| fs::remove_dir_all(path).is_ok() || !path.exists())
        {
            return std::mem::forget(folders);
        }
        thread::sleep(Duration::from_millis(10));
    }
}
