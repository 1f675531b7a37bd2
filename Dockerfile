FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p holdline-broker -p holdline-cli

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /var/lib/holdline holdline \
    && install -d -o holdline -g holdline -m 700 /var/lib/holdline
COPY --from=build /source/target/release/holdline-broker /source/target/release/holdline /usr/local/bin/
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/holdline/
COPY broker/dashboard/uplot/LICENSE /usr/share/doc/holdline/LICENSE-uPlot

# The config, the certificates and the log all live here.
USER 10001
WORKDIR /var/lib/holdline
VOLUME /var/lib/holdline

# These need the certificate and the users that `init` makes.
ENV HOLDLINE_LISTEN=tls://0.0.0.0:7420,https://0.0.0.0:7421
ENV HEALTH_URL=https://127.0.0.1:7421/healthz
EXPOSE 7420 7421
HEALTHCHECK --interval=5s --retries=2 --start-period=1m CMD curl --fail --silent --insecure "$HEALTH_URL"
ENTRYPOINT ["holdline-broker"]
