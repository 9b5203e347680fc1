# shellcheck shell=bash
need_cargo_tool clippy clippy
for features in $(matrix 'lint|test'); do
    cargo_with "$features" clippy --all-targets -- --deny warnings
done
