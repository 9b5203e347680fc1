//! Each thread's cache of plans, and the settings that planning depends on.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use moekit::{Device, DeviceId, Op, Plan, PlanOptions};
use pyo3::prelude::*;

/// Per op. A server sees a new token count with most batches, so the cache has to have a limit.
const CAPACITY: usize = 4096;

/// 0 means no limit.
static MAX_COMPUTE_UNITS: AtomicUsize = AtomicUsize::new(0);
static BATCH_INVARIANT: AtomicBool = AtomicBool::new(false);
static PDL: AtomicBool = AtomicBool::new(true);

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

#[derive(Default)]
struct State {
    caches: HashMap<TypeId, Box<dyn Any>>,
    forced_kernel: Option<String>,
    last: Option<Arc<dyn Described>>,
}

type Cache<O> = HashMap<(DeviceId, O, PlanOptions), Arc<Plan<O>>>;

/// The fields of `moekit.PlanInfo`.
type Description = (&'static str, String, Vec<String>, usize, String);

trait Described {
    fn describe(&self) -> Description;
}

impl<O: Op> Described for Plan<O> {
    fn describe(&self) -> Description {
        let kernel = self.kernel().to_owned();
        (O::NAME, kernel, self.alternatives(), self.workspace_bytes(), self.explanation())
    }
}

pub fn find<O: Op + Eq + Hash>(device: Device, op: O) -> moekit::Result<Arc<Plan<O>>> {
    STATE.with_borrow_mut(|state| {
        let mut options = PlanOptions::new().batch_invariant(batch_invariant()).pdl(pdl());
        if let Some(units) = max_compute_units() {
            options = options.max_compute_units(units);
        }
        if let Some(name) = &state.forced_kernel {
            options = options.kernel(name);
        }
        let cache = state.caches.entry(TypeId::of::<O>());
        let cache = cache.or_insert_with(|| Box::new(Cache::<O>::new()));
        let cache: &mut Cache<O> = cache.downcast_mut().expect("keyed by its own type");
        let key = (device.id(), op, options);
        let plan = match cache.get(&key) {
            Some(plan) => Arc::clone(plan),
            None => {
                let plan = Arc::new(device.plan_with(key.1.clone(), &key.2)?);
                if cache.len() == CAPACITY {
                    cache.clear();
                }
                cache.insert(key, Arc::clone(&plan));
                plan
            }
        };
        state.last = Some(plan.clone());
        Ok(plan)
    })
}

#[pyfunction]
pub fn last_plan() -> Option<Description> {
    STATE.with_borrow(|state| state.last.as_ref().map(|plan| plan.describe()))
}

#[pyfunction]
pub fn swap_forced_kernel(name: Option<String>) -> Option<String> {
    STATE.with_borrow_mut(|state| std::mem::replace(&mut state.forced_kernel, name))
}

#[pyfunction]
pub fn max_compute_units() -> Option<usize> {
    Some(MAX_COMPUTE_UNITS.load(Ordering::Relaxed)).filter(|&units| units > 0)
}

#[pyfunction]
pub fn set_max_compute_units(units: usize) {
    MAX_COMPUTE_UNITS.store(units, Ordering::Relaxed);
}

#[pyfunction]
pub fn batch_invariant() -> bool {
    BATCH_INVARIANT.load(Ordering::Relaxed)
}

#[pyfunction]
pub fn set_batch_invariant(invariant: bool) {
    BATCH_INVARIANT.store(invariant, Ordering::Relaxed);
}

#[pyfunction]
pub fn pdl() -> bool {
    PDL.load(Ordering::Relaxed)
}

#[pyfunction]
pub fn set_pdl(allowed: bool) {
    PDL.store(allowed, Ordering::Relaxed);
}
