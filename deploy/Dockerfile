# From the repository's root: docker build -f deploy/Dockerfile -t pgretry .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock README.md ./
COPY crates crates
COPY examples examples
RUN cargo build --release --locked -p pgretry-cli

# It has the C library and the root certificates, and no shell.
FROM gcr.io/distroless/cc-debian12
COPY --from=build /src/target/release/pgretry /usr/local/bin/pgretry
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/pgretry"]
CMD ["proxy"]
