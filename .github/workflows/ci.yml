name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        part: [lint, test, installs]
        python: ["3.11"]
        include:
          - {part: test, python: "3.13"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Allow the namespaces that stand for hosts and full disks
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run ${{ matrix.part }}

  container:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        mpi: [mpich, openmpi]
    env:
      BASE: debian:bookworm-slim
      MPI: ${{ matrix.mpi }}
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run container
      - run: scripts/container test
      - name: The device needs no compiler in an image with torch
        if: matrix.mpi == 'mpich'
        run: |
          EXTRAS=torch scripts/container build
          scripts/container exec -- python -c "import torch; torch.ones(1, device='npu')"
