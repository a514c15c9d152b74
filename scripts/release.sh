# shellcheck shell=bash
# The last release, which scripts/semver compares today's code with.
#
# A clone may lack history, so the source of the release's libraries is kept here. After a release:
#   git archive -9 -o scripts/api-$release.tar.gz $release Cargo.toml Cargo.lock '*/Cargo.toml' \
#       'crates/*/src/*' ':!crates/pgretry-cli/src' ':!bench'

release=14e7a67
mkdir -p "${CARGO_TARGET_DIR:-target}"
target=$(cd "${CARGO_TARGET_DIR:-target}" && pwd)
release_source=$target/release-$release

# Shares today's compiled dependencies. Cargo would take the release's own crates for today's, whose
# names and versions they have; a workspace wrapper makes it keep the two apart.
cargo_in_release() (
    cd "$release_source" || exit
    CARGO_TARGET_DIR=$target RUSTC_WORKSPACE_WRAPPER=$(command -v env) cargo "$@"
)

# Unpacks the gzipped archive on standard input.
unpack_release() {
    mkdir -p "$release_source"
    tar -xz -C "$release_source"
}
