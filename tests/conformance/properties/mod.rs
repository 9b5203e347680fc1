//! Seeded property tests: random shapes and routing, through the same checks as the fixed cases.

mod gemm;
mod layer;
mod mx;
mod write_slice;

use moekit::conformance::{Case, Outcome, Rig};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngAlgorithm, TestCaseError, TestRng, TestRunner};

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    cases.extend(gemm::cases());
    cases.extend(layer::cases());
    cases.extend(mx::cases());
    cases.extend(write_slice::cases());
    cases
}

/// A case that checks `count` draws from `strategy`, the same on every run, and shrinks a failure.
fn property<S: Strategy>(
    name: &str,
    count: u32,
    strategy: impl Fn() -> S + Send + Sync + 'static,
    check: impl Fn(&Rig, S::Value) -> Outcome + Send + Sync + 'static,
) -> Case {
    Case::small(format!("property::{name}"), move |rig| {
        let config = Config {
            cases: count,
            max_shrink_iters: 64,
            failure_persistence: None,
            ..Config::default()
        };
        let mut runner =
            TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
        let test =
            |value| check(rig, value).map_err(|error| TestCaseError::fail(error.to_string()));
        runner.run(&strategy(), test).map_err(|error| error.to_string().into())
    })
}
