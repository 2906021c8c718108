name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # tests/released runs the last release's code
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # PyTorch's default build brings gigabytes of CUDA.
      - run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: make test
      - run: make test-trainers
  quick:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        python: ["3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make run quick  # with NumPy 2, since MindSpore is not installed
  beams:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make quick-beams
