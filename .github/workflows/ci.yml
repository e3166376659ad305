# `checks` is .ci/run, as everywhere else, with kind for its cluster. It leaves out .ci/daytona,
# which checks the fake Daytona against files that are not in this repository, and the tests that
# need root, such as those of .ci/machine. The other jobs need what only a hosted runner has: the
# advisory database and a Docker engine.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  # Advisories appear without a commit.
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  CARGO_TERM_COLOR: always
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # `buf breaking` reads the base branch.
          fetch-depth: 0
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - name: Allow the user namespaces that confine local sandboxes
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
        env:
          LEASEHOLD_TEST_CHECKERS: ${{ runner.temp }}/checkers
          LEASEHOLD_TEST_BASE: ${{ github.event.pull_request.base.sha }}

  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: deny
          create-args: cargo-deny
      - run: cargo deny --locked check advisories
        shell: bash -el {0}

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: docker build --file deploy/Dockerfile --tag leasehold .
      - run: docker run --rm --read-only --cap-drop ALL leasehold --version
