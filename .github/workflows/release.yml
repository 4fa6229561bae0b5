name: release
on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

jobs:
  release:
    # The C library in the .deb needs a glibc as new as this one.
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    env:
      URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
      IMAGE: vhca:${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v4

      - name: Build the command, the set-up and the packages
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends bubblewrap debootstrap rpm
          scripts/release dist "$URL"

      - name: Build the image, and run the demo in it with no privilege and no network
        run: |
          docker build --tag "$IMAGE" --file dist/Containerfile dist
          docker run --rm --network none --cap-drop ALL --user 4242 "$IMAGE"
          docker save "$IMAGE" | gzip >dist/vhca-image.tar.gz
          cd dist && sha256sum vhca-image.tar.gz >>SHA256SUMS

      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --notes-file CHANGELOG.md dist/*

      # The repository's variable CONTAINER_REGISTRY names a registry that takes GitHub's token.
      - name: Publish the image
        if: vars.CONTAINER_REGISTRY != ''
        env:
          REGISTRY: ${{ vars.CONTAINER_REGISTRY }}
          TOKEN: ${{ github.token }}
        run: |
          name=$REGISTRY/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker tag "$IMAGE" "$name"
          docker push "$name"
