name: Set up vhca
description: Puts the command vhca on the PATH, with the set-up of its release.
inputs:
  release:
    description: The URL of the folder with one release's files.
    required: true
runs:
  using: composite
  steps:
    - id: cache
      uses: actions/cache/restore@v4
      with:
        path: ~/vhca
        key: vhca-${{ inputs.release }}
    - if: steps.cache.outputs.cache-hit != 'true'
      shell: bash
      env:
        VHCA_RELEASE: ${{ inputs.release }}
      run: |
        curl --fail --location --create-dirs --output-dir ~/vhca --remote-name-all "$VHCA_RELEASE/{vhca,vhca-setup.tar.zst}"
        chmod +x ~/vhca/vhca
    # The cache is saved before the tests, so a job that fails keeps it too.
    - if: steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ~/vhca
        key: ${{ steps.cache.outputs.cache-primary-key }}
    - shell: bash
      run: |
        echo ~/vhca >>"$GITHUB_PATH"
        ~/vhca/vhca setup --import ~/vhca/vhca-setup.tar.zst
        [ ! -e /dev/kvm ] || [ -w /dev/kvm ] || sudo chown "$USER" /dev/kvm
