name: test
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    env:
      # Set this among the repository's variables: the URL of the folder with one release's files.
      VHCA_RELEASE: ${{ vars.VHCA_RELEASE }}
    steps:
      - uses: actions/checkout@v4

      - id: cache
        uses: actions/cache/restore@v4
        with:
          path: ~/vhca
          key: vhca-${{ vars.VHCA_RELEASE }}

      - name: Fetch vhca
        if: steps.cache.outputs.cache-hit != 'true'
        run: |
          curl --fail --location --create-dirs --output-dir ~/vhca --remote-name-all \
            "$VHCA_RELEASE/{vhca,vhca-setup.tar.zst}"
          chmod +x ~/vhca/vhca

      # The cache is saved before the tests, so a job that fails keeps it too.
      - if: steps.cache.outputs.cache-hit != 'true'
        uses: actions/cache/save@v4
        with:
          path: ~/vhca
          key: ${{ steps.cache.outputs.cache-primary-key }}

      - name: Set up vhca
        run: |
          echo ~/vhca >>"$GITHUB_PATH"
          ~/vhca/vhca setup --import ~/vhca/vhca-setup.tar.zst
          [ ! -e /dev/kvm ] || sudo chown "$USER" /dev/kvm

      - name: Test
        run: make test
