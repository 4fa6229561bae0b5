# Set VHCA_RELEASE among the project's variables: the URL of the folder with one release's files.
test:
  # Any image with curl and make will do.
  image: buildpack-deps:stable
  timeout: 20 minutes
  cache:
    key: vhca
    paths: [.vhca]
    when: always
  script:
    - |
      release=$PWD/.vhca/$(echo "$VHCA_RELEASE" | sha256sum | cut -c-16)
      if [ ! -x "$release/vhca" ]; then
        rm -rf .vhca
        curl --fail --location --create-dirs --output-dir "$release" --remote-name-all "$VHCA_RELEASE/{vhca-setup.tar.zst,vhca}"
        chmod +x "$release/vhca"
      fi
      export PATH="$release:$PATH"
      vhca setup --import "$release/vhca-setup.tar.zst"
      make test
