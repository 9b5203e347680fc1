# shellcheck shell=bash
# candle changes the features of most dependencies, so they are built again. Its cases are small.
export CARGO_PROFILE_DEV_OPT_LEVEL=0
features=$(matrix candle)
cargo_with "$features" test --test candle
cargo_with "$features" test --doc candle
cargo_with "$features" run --example candle
