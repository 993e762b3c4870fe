name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  archives:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Pack the sources that the easyconfigs name
        run: |
          make dist
          test -f "easyconfigs/f/fp8ext/fp8ext-${GITHUB_REF_NAME#v}.tar" ||
            { echo "::error::The easyconfigs are not for $GITHUB_REF_NAME."; exit 1; }
      - name: Attach them to the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1 ||
            gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md
          gh release upload "$GITHUB_REF_NAME" easyconfigs/f/*/*.tar easyconfigs/p/PyTorch/*.patch
