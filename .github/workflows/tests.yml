name: Tests

on:
  push:
    branches: [main]
  pull_request:
  # A new release of JAX can break what has not changed.
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # Both ends of the supported range. Each builds the kernels against the oldest JAX.
  test:
    name: Python ${{ matrix.python }}, ${{ matrix.jax }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", jax: jax==0.10.2 }
          - { python: "3.13", jax: jax }
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m venv .venv && .venv/bin/pip install '${{ matrix.jax }}'
      - run: make test
