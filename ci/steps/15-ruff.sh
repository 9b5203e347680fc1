# shellcheck shell=bash
need_python ruff
ruff check .
ruff format --check .
