# `docker compose up` serves the directory named in TILESEEK_IMAGERY, or the demo. .env.example lists the settings.

name: tileseek

x-container: &container
  pull_policy: build
  init: true
  restart: unless-stopped
  user: ${TILESEEK_USER:-10001}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local} # This driver rotates its log files.

x-environment: &environment
  # The demo uses a separate index, so that its tiles are never mixed with yours.
  TILESEEK_INDEX: /indexes/index${TILESEEK_IMAGERY:+-of-imagery}
  TILESEEK_DEVICE: ${TILESEEK_DEVICE:-auto}

x-imagery: &imagery
  type: bind
  source: ${TILESEEK_IMAGERY:-./docker} # The demo does not read it, but the mount needs a source.
  target: /imagery
  read_only: true
  bind: {create_host_path: false}

services:
  indexer:
    <<: *container
    image: tileseek-indexer:cpu
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: indexer
      args:
        TORCH: ${TORCH:-}
    environment:
      <<: *environment
      TILESEEK_SOURCE: ${TILESEEK_IMAGERY:+/imagery}
      TILESEEK_INDEX_OPTIONS: ${TILESEEK_INDEX_OPTIONS:-}
    volumes:
      - *imagery
      - indexes:/indexes
      - cache:/cache

  server:
    <<: *container
    image: tileseek-server:cpu
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: server
    depends_on: [indexer]
    ports:
      - ${TILESEEK_BIND:-127.0.0.1}:${TILESEEK_PORT:-8000}:8000
    environment:
      <<: *environment
      TILESEEK_API_KEY: ${TILESEEK_API_KEY:-}
      TILESEEK_ALLOWED_HOSTS: server,${TILESEEK_ALLOWED_HOSTS:-}
      TILESEEK_CORS_ORIGINS: ${TILESEEK_CORS_ORIGINS:-}
      TILESEEK_MAX_UPLOAD_MB: ${TILESEEK_MAX_UPLOAD_MB:-}
      TILESEEK_MAX_QUEUE: ${TILESEEK_MAX_QUEUE:-}
      TILESEEK_EXAMPLES: ${TILESEEK_EXAMPLES:-}
      TILESEEK_BASEMAP_URL: ${TILESEEK_BASEMAP_URL:-}
      TILESEEK_BASEMAP_ATTRIBUTION: ${TILESEEK_BASEMAP_ATTRIBUTION:-}
      TILESEEK_LOG_FORMAT: ${TILESEEK_LOG_FORMAT:-}
      TILESEEK_ACCESS_LOG: ${TILESEEK_ACCESS_LOG:-}
    volumes:
      - *imagery
      - indexes:/indexes:ro
      - cache:/cache:ro # Contains the demo's image.
    read_only: true
    tmpfs: [/tmp]
    stop_grace_period: 30s

volumes:
  indexes:
  cache:
