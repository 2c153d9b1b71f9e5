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
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # a test installs the last release from history
      - uses: mamba-org/setup-micromamba@v2 # for MinIO
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      # As root and with the system's Python, since some tests mount file systems and act as other users.
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq python3-dev python3-venv
      - run: sudo git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: sudo .ci/run
