# shellcheck shell=bash
need_cargo_tool clippy clippy
failed=""
for features in $(matrix 'lint|test|candle'); do
    read -ra targets < <(awk -v row="$features" '!/^#/ && $2 == row { $1 = $2 = ""; print }' ci/matrix)
    cargo_with "$features" clippy "${targets[@]:---all-targets}" -- --deny warnings || failed+=" $features"
done
[[ -z $failed ]] || fail "clippy failed with the features:$failed"
