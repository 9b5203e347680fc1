//! Holding the storage locks of several tensors at once.

use candle_core::{Storage, StorageMutRef, StorageRef, Tensor};

/// A tensor, and whether it will be written.
#[derive(Clone, Copy)]
pub(super) struct Access<'a> {
    pub tensor: &'a Tensor,
    pub writes: bool,
}

pub(super) enum Guard<'a> {
    Read(StorageRef<'a>),
    Write(StorageMutRef<'a>),
}

impl Guard<'_> {
    pub fn storage(&self) -> &Storage {
        match self {
            Self::Read(storage) => storage,
            Self::Write(storage) => storage,
        }
    }
}

/// The indices of two tensors that share their storage. The second is written.
pub(super) struct Aliased(pub usize, pub usize);

/// Returns a guard for each access, in order.
///
/// candle's ops take their locks in any order, so no order of ours could rule out a deadlock. This
/// waits only while it holds nothing.
pub(super) fn lock_all<'a>(accesses: &[Access<'a>]) -> Result<Vec<Guard<'a>>, Aliased> {
    let lock_of = |access: &Access<'a>| StorageRef::rwlock(&access.tensor.storage_and_layout().0);
    let locks: Vec<_> = accesses.iter().map(lock_of).collect();
    for written in (0..locks.len()).rev().filter(|&index| accesses[index].writes) {
        let shares =
            |&other: &usize| other != written && std::ptr::eq(locks[other], locks[written]);
        if let Some(other) = (0..locks.len()).find(shares) {
            return Err(Aliased(other, written));
        }
    }

    // Recursive reads, since inputs may share their storage.
    let wait_for = |index: usize| match accesses[index].writes {
        true => Guard::Write(locks[index].write()),
        false => Guard::Read(locks[index].read_recursive()),
    };
    let try_for = |index: usize| match accesses[index].writes {
        true => locks[index].try_write().map(Guard::Write),
        false => locks[index].try_read_recursive().map(Guard::Read),
    };
    let mut awaited = None;
    loop {
        let take = |index| match awaited.take_if(|(busy, _)| *busy == index) {
            Some((_, guard)) => Ok(guard),
            None => try_for(index).ok_or(index),
        };
        match (0..locks.len()).map(take).collect() {
            Ok(guards) => return Ok(guards),
            Err(busy) => {
                drop(awaited);
                awaited = Some((busy, wait_for(busy)));
            }
        }
    }
}
