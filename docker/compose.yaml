# EINFOLD_TOKENS=owner:secret docker compose -f docker/compose.yaml --profile cpu up
name: einfold

# A name with no value is passed on if it is set where Compose runs, or in docker/.env.
x-settings: &settings
  EINFOLD_TOKENS: ${EINFOLD_TOKENS:?set it to owner:secret,owner:secret}
  EINFOLD_CHECKPOINT_SECONDS:
  EINFOLD_CLUSTER:
  EINFOLD_JOB_EXPIRY_SECONDS:
  EINFOLD_LOG_LEVEL:
  EINFOLD_MAX_BODY_BYTES:
  EINFOLD_MAX_CACHE_BYTES:
  EINFOLD_MAX_EQUATION_LENGTH:
  EINFOLD_MAX_EXHAUSTIVE_OPERANDS:
  EINFOLD_MAX_HEADER_BYTES:
  EINFOLD_MAX_JOB_ATTEMPTS:
  EINFOLD_MAX_JOB_MULTIPLY_ADDS:
  EINFOLD_MAX_JSON_BYTES:
  EINFOLD_MAX_MEMORY_BYTES:
  EINFOLD_MAX_MULTIPLY_ADDS:
  EINFOLD_MAX_NESTING:
  EINFOLD_MAX_OPERANDS:
  EINFOLD_MAX_PROGRAM_STEPS:
  EINFOLD_MAX_QUEUED_JOBS:
  EINFOLD_MAX_REQUESTS:
  EINFOLD_MAX_RUNNING:
  EINFOLD_MAX_RUNNING_JOBS:
  EINFOLD_MAX_SEARCH_SECONDS:
  EINFOLD_MAX_STALL_SECONDS:
  EINFOLD_MAX_STORAGE_BYTES:
  EINFOLD_MAX_STORED_FILES:
  EINFOLD_MAX_WAIT_SECONDS:
  EINFOLD_NUM_THREADS:
  EINFOLD_SHUTDOWN_SECONDS:
  EINFOLD_TLS_CERTIFICATE:
  EINFOLD_TLS_KEY:

x-server: &server
  ports:
    - "${EINFOLD_PUBLISH:-127.0.0.1:8000}:8000"
  volumes:
    - data:/data
  init: true
  read_only: true
  tmpfs:
    - /tmp
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges:true
  restart: unless-stopped
  # shutdown_seconds and 10 more, so that open requests finish and running jobs are put back.
  stop_grace_period: ${EINFOLD_SHUTDOWN_SECONDS:-30}s10s

# The health check is in the images.
services:
  cpu:
    <<: *server
    profiles: [cpu]
    environment:
      <<: *settings
      EINFOLD_BACKEND: ${EINFOLD_BACKEND:-cpu}
    build:
      context: ..
      dockerfile: docker/cpu.Dockerfile
  cuda:
    <<: *server
    profiles: [cuda]
    environment:
      <<: *settings
      EINFOLD_BACKEND: ${EINFOLD_BACKEND:-cuda}
    build:
      context: ..
      dockerfile: docker/cuda.Dockerfile
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  data:
