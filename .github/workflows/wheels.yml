name: wheels

on:
  pull_request:
    paths: [src/kernels/gpu/**, cmake/**, Makefile, pyproject.toml]
  push:
    tags: [v*]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    # Its glibc, 2.35, is the oldest that the wheels then run on.
    container: nvidia/cuda:13.0.0-devel-ubuntu22.04
    timeout-minutes: 60
    strategy:
      matrix:
        python: ["3.11", "3.12"] # the second wheel serves every later Python
    env:
      CC: gcc-12
      CXX: g++-12
      CUDAHOSTCXX: g++-12
    steps:
      - run: apt-get update -qq && apt-get install -y -qq ca-certificates g++-12 git make
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist

  install:
    needs: build
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        include:
          - {python: "3.11", wheel: "3.11"}
          - {python: "3.12", wheel: "3.12"}
          - {python: "3.13", wheel: "3.12"}
    container: python:${{ matrix.python }}-slim # no compiler and no CUDA toolkit
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: dist-${{ matrix.wheel }}
          path: dist
      - run: .ci/check_install python "$PWD"/dist/*.whl
