# A fleet on one host. See docs/operations.md.
#
#   echo "CELLQ_BOOTSTRAP_KEY=$(openssl rand -hex 32)" >> .env
#   docker compose up --detach --wait --scale worker=3
#
# STORE_PASSWORD guards Redis and SeaweedFS. It defaults to the bootstrap key, and goes into a URL as it is.
name: cellq

x-store-password: &store-password ${STORE_PASSWORD:-${CELLQ_BOOTSTRAP_KEY:-}}

# Every cellq service gets all of .env, and these from the shell too. An empty value means the default.
x-dotenv: &dotenv {path: .env, required: false}

x-settings: &settings
  CELLQ_REDIS_URL: redis://:${STORE_PASSWORD:-${CELLQ_BOOTSTRAP_KEY:-}}@redis:6379
  CELLQ_CORS_ORIGINS: ${CELLQ_CORS_ORIGINS:-}
  CELLQ_ERASE_SECONDS: ${CELLQ_ERASE_SECONDS:-}
  CELLQ_EMBEDDING_MODEL: ${CELLQ_EMBEDDING_MODEL:-}
  CELLQ_EMBEDDING_REVISION: ${CELLQ_EMBEDDING_REVISION:-}
  CELLQ_EMBEDDING_POOLING: ${CELLQ_EMBEDDING_POOLING:-}
  CELLQ_EMBEDDING_QUERY_PREFIX: ${CELLQ_EMBEDDING_QUERY_PREFIX:-}
  CELLQ_EMBEDDING_PASSAGE_PREFIX: ${CELLQ_EMBEDDING_PASSAGE_PREFIX:-}
  CELLQ_EMBEDDING_URL: ${CELLQ_EMBEDDING_URL:-}
  CELLQ_EMBEDDING_API_KEY: ${CELLQ_EMBEDDING_API_KEY:-}
  CELLQ_SUMMARY_MODEL: ${CELLQ_SUMMARY_MODEL:-}
  CELLQ_SUMMARY_URL: ${CELLQ_SUMMARY_URL:-}
  CELLQ_SUMMARY_API_KEY: ${CELLQ_SUMMARY_API_KEY:-}

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 60s

x-cellq: &cellq
  build:
    context: .
    dockerfile: ops/Dockerfile
  init: true
  restart: unless-stopped
  # Time to finish requests, or to confirm and hand over shards.
  stop_grace_period: 60s

x-bucket-user: &bucket-user
  <<: *cellq
  env_file:
    - *dotenv
    # With a bucket of your own this names no file, so SeaweedFS's keys never stand in for yours.
    - {path: "ops/seaweedfs.env${CELLQ_BUCKET_URL:+.unused}", required: false}
  environment:
    <<: *settings
    CELLQ_BOOTSTRAP_KEY: ""
    CELLQ_METRICS_HOST: 0.0.0.0
    CELLQ_METRICS_PORT: "9100"
  depends_on:
    redis: {condition: service_healthy}
    seaweedfs: {condition: service_healthy}
  healthcheck:
    <<: *health
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9100/metrics')"]

services:
  redis:
    image: redis:8
    command: [redis-server, /etc/cellq/redis.conf, --dir, /data, --bind, 0.0.0.0, --port, "6379",
              --requirepass, *store-password]
    environment:
      REDISCLI_AUTH: *store-password
    volumes:
      - ./ops/redis.conf:/etc/cellq/redis.conf:ro
      - redis:/data
    restart: unless-stopped
    healthcheck:
      <<: *health
      test: [CMD-SHELL, redis-cli -h 127.0.0.1 -p 6379 ping | grep -q PONG]

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [weed]
    # Only S3 asks for a password, so the master, the volume server and the filer stay on loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.port=9333
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.port=8081
      - -volume.max=0
      - -volume.minFreeSpace=1GiB
      - -volume.preStopSeconds=0
      - -filer.port=8888
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: cellq
      AWS_SECRET_ACCESS_KEY: *store-password
    volumes:
      - bucket:/data
    restart: unless-stopped
    healthcheck:
      <<: *health
      # Healthy means that S3 answers and the bucket is there, with fsync on. The first check makes it so.
      test:
        - CMD-SHELL
        - >-
          wget -q -O /dev/null http://127.0.0.1:8333/healthz && { test -e /data/cellq-bucket-made || {
          printf 's3.bucket.create -name cellq\nfs.configure -locationPrefix=/buckets/cellq/ -fsync -apply\n'
          | weed shell -master=127.0.0.1:9333 | grep -q 'fsync.*true' && touch /data/cellq-bucket-made; }; }

  worker:
    <<: *bucket-user
    command: [worker, --data, /data/worker]
    volumes:
      # A cache, with no name, so that each replica gets its own.
      - /data

  jobs:
    <<: *bucket-user
    command: [jobs]
    volumes:
      - models:/home/cellq/.cache

  gateway:
    <<: *cellq
    command: [gateway, --host, 0.0.0.0, --port, "8080"]
    env_file: [*dotenv]
    environment:
      <<: *settings
      # It faces the network, and never uses the bucket.
      AWS_SECRET_ACCESS_KEY: ""
      AWS_SESSION_TOKEN: ""
      CELLQ_BOOTSTRAP_KEY: ${CELLQ_BOOTSTRAP_KEY:?set it to a long random secret, which becomes the first API key}
    ports:
      - 127.0.0.1:${GATEWAY_PORT:-8080}:8080
    volumes:
      - models:/home/cellq/.cache
    depends_on:
      redis: {condition: service_healthy}
      worker: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/ready')"]

volumes:
  redis:
  bucket:
  models:
