name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ${{ runner.temp }}/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      # As root, since the tests make network namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" "CCACHE_DIR=$RUNNER_TEMP/ccache" .ci/run
