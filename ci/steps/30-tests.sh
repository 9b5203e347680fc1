# shellcheck shell=bash
for features in $(matrix test); do
    # The target `rocm` compiles every kernel for the wave model, so that step runs it instead.
    elsewhere=()
    if [[ $features == *rocm* ]]; then
        listed=$(cargo_with "$features" test --test rocm -- --list)
        mapfile -t elsewhere < <(sed -n 's/^\(.*\): test$/--skip=\1/p' <<<"$listed")
    fi
    cargo_with "$features" test --no-fail-fast -- --exact "${elsewhere[@]}"
done
