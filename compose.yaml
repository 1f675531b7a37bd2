# docker compose up --detach
# docker compose cp broker:/var/lib/holdline/ca.pem .
# docker compose cp broker:/var/lib/holdline/admin.token .
#
# It serves this machine only. For others, set HOLDLINE_HOST to the name that they will dial before
# the first start, and HOLDLINE_BIND to 0.0.0.0.
name: holdline

services:
  # Makes the config, the certificates and the first token, once.
  init:
    build: .
    entrypoint: [sh, -c, 'test -e holdline.toml || holdline-broker init --host "$$HOLDLINE_HOST"']
    environment:
      HOLDLINE_HOST: ${HOLDLINE_HOST:-localhost}
    volumes: [state:/var/lib/holdline]

  broker:
    build: .
    depends_on:
      init: { condition: service_completed_successfully }
    restart: unless-stopped
    ports:
      - ${HOLDLINE_BIND:-127.0.0.1}:7420:7420
      - ${HOLDLINE_BIND:-127.0.0.1}:7421:7421
    volumes: [state:/var/lib/holdline]
    ulimits:
      nofile: 131072

volumes:
  state:
