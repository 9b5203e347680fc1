# shellcheck shell=bash
# The step `wave-model`, with the slow cases that it leaves out.
export WAVE_MODEL_ALL=1
# shellcheck source=/dev/null
. ci/steps/35-wave-model.sh
