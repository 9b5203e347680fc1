# shellcheck shell=bash
command -v shellcheck >/dev/null || apt_install shellcheck
shellcheck --external-sources .ci/run ci/{pack,start,test,tools.sh} ci/{steps,extra}/*.sh

if ! command -v actionlint >/dev/null; then
    if ! command -v micromamba >/dev/null && [[ -z ${CI:-} ]]; then
        echo "skipped the workflow: that needs actionlint, or micromamba to install it"
        exit
    fi
    need_conda actionlint-1.7.12 actionlint=1.7.12
    PATH=$CONDA/bin:$PATH
fi
actionlint -config-file .github/actionlint.yaml .github/workflows/*.yml
