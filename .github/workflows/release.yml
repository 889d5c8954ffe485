name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Install the tools
        run: |
          sudo apt-get update
          sudo apt-get install -y gcc-aarch64-linux-gnu libc6-dev-arm64-cross squashfs-tools qemu-user
          rustup toolchain install 1.94.0 --profile minimal --target aarch64-unknown-linux-gnu
          rustup override set 1.94.0

      - name: Build
        run: packaging/build

      - name: Check that both binaries run, and are the tagged version
        run: |
          test "$(dist/nodegate-amd64 --version)" = "nodegate ${GITHUB_REF_NAME#v}"
          test "$(qemu-aarch64 dist/nodegate-arm64 --version)" = "nodegate ${GITHUB_REF_NAME#v}"

      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file CHANGELOG.md dist/*
