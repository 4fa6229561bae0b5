name: test
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/vhca
        with:
          release: ${{ vars.VHCA_RELEASE }}
      - run: make test
