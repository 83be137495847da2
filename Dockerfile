# Both stages must be on the same Debian release, or the binary needs a newer C library than it finds.
ARG BUILD_IMAGE=rust:1.100-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

# The workspace with empty sources. It changes only with a manifest, so the dependencies stay cached.
FROM ${BUILD_IMAGE} AS skeleton
WORKDIR /src
COPY . .
RUN find . -type f ! -name Cargo.toml ! -name Cargo.lock ! -name config.toml ! -name lib.rs ! -name main.rs -delete \
 && find . -name lib.rs -exec truncate --size=0 {} + \
 && find . -name main.rs -exec sh -c 'echo "fn main() { }" > "$1"' _ {} \; \
 && find . -type d -empty -delete

FROM ${BUILD_IMAGE} AS build
ARG BUILD_PROFILE=dist
WORKDIR /src
COPY --from=skeleton /src .
COPY deploy/static-openssl /
RUN . /static-openssl && cargo build --profile "$BUILD_PROFILE" --features jemalloc,kafka --locked
COPY . .
RUN find . -path ./target -prune -o -name '*.rs' -exec touch {} + \
 && . /static-openssl && cargo build --profile "$BUILD_PROFILE" --features jemalloc,kafka --locked \
 && strip -o txshop "target/$BUILD_PROFILE/txshop"

FROM ${RUNTIME_IMAGE}
# For TLS to a managed Postgres.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/txshop /usr/local/bin/
USER 65532:65532
HEALTHCHECK --interval=2s --timeout=3s --start-period=60s --retries=5 CMD ["txshop", "probe"]
ENTRYPOINT ["txshop"]
CMD ["--help"]
