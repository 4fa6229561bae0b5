name: test
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      # Set these among the repository's variables: where vhca's source is, and which commit to use.
      VHCA_URL: ${{ vars.VHCA_URL }}
      VHCA_COMMIT: ${{ vars.VHCA_COMMIT }}
    steps:
      - uses: actions/checkout@v4

      # The set-up has files of many owners, which survive only in an archive that root makes.
      - id: cache
        uses: actions/cache@v4
        with:
          path: ~/vhca.tar.zst
          key: vhca-ubuntu-24.04-${{ vars.VHCA_COMMIT }}

      - name: Install and set up vhca
        if: steps.cache.outputs.cache-hit != 'true'
        run: |
          cargo install --locked --git "$VHCA_URL" --rev "$VHCA_COMMIT" vhca
          sudo install ~/.cargo/bin/vhca /usr/local/bin
          sudo --set-home vhca setup
          sudo tar --zstd --numeric-owner -cf ~/vhca.tar.zst -C / usr/local/bin/vhca root/.cache/vhca

      - name: Unpack vhca
        if: steps.cache.outputs.cache-hit == 'true'
        run: sudo tar --numeric-owner -xf ~/vhca.tar.zst -C /

      - name: Test
        run: sudo --set-home VHCA_ACCEL=tcg make test
