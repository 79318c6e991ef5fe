# From the repository's root: docker build -f deploy/Dockerfile -t weir:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cp "$(scripts/build-dist --features temporal)" /weir

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates nftables \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /weir /usr/local/bin/weir
COPY deploy/capture.nft /usr/share/weir/capture.nft
USER 1337:1337
ENTRYPOINT ["weir"]
