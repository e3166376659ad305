# One image for the core and every worker. From the repository's root:
#
#   docker build --file deploy/Dockerfile --tag leasehold .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin leasehold \
    && install --strip target/release/leasehold /usr/local/bin/leasehold

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /usr/local/bin/leasehold /usr/local/bin/leasehold
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["leasehold"]
CMD ["--help"]
