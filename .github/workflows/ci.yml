name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      image: debian:12  # for its Slurm, and its torch without FBGEMM
      options: --init --privileged  # some tests mount a small disk in a namespace of their own
    steps:
      - name: Install what a login node has
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends ca-certificates g++ git make python3-dev python3-venv
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run
