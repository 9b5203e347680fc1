# shellcheck shell=bash
for features in $(matrix test); do
    cargo_with "$features" test --no-fail-fast
done
