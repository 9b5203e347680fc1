# shellcheck shell=bash
need_cargo_tool clippy clippy
failed=""
for features in $(matrix 'lint|test|candle'); do
    cargo_with "$features" clippy --all-targets -- --deny warnings || failed+=" $features"
done
[[ -z $failed ]] || fail "clippy failed with the features:$failed"
